"""What each rank runs for test_distributed.py: `ranks.py FOLDER BACKEND RANKS RANK`.

Every rank draws the whole of each input and keeps its own rows, so that only trimul communicates. It writes
each case's failure, or "", to FOLDER/RANK.json.
"""

import contextlib
import datetime
import functools
import json
import os
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import contracting_by_bmm
from inputs import (
    CUBLAS_N,
    GPU_FORMS,
    HOPPER_N,
    ODD,
    RESIDENT,
    TILED,
    normal,
    random_dropout,
    random_mask,
    random_weights,
    strided,
)
from model_helpers import BOUNDS, DIRECTIONS, IEEE_BOUND, formula, relative_error
from paths import GPUS, Outline, assert_path
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import trimul
from trimul.dispatch import dtensor
from trimul.dispatch.cache import PLANS
from trimul.dispatch.decision import allowed_support
from trimul.problem.constants import TILE
from trimul.problem.sizes import round_up
from trimul.runtime.launch import Launch
from trimul.runtime.release import interpreting

ON_GPU = torch.cuda.is_available() and not interpreting()
USUAL = RESIDENT if ON_GPU else ODD
N = CUBLAS_N if ON_GPU else 5  # Neither 2 nor 3 divides these.


def shard(mesh, whole, axis):
    pieces, rank = whole.chunk(mesh.size(), axis), mesh.get_local_rank()
    local = pieces[rank] if rank < len(pieces) else whole.narrow(axis, 0, 0)
    placements = [Shard(axis % whole.dim())]
    return DTensor.from_local(local.clone(), mesh, placements, shape=whole.shape, stride=whole.stride())


def replicate(mesh, whole):
    return DTensor.from_local(whole, mesh, [Replicate()])


class Call:
    """`x`, `mask` and `weights` are whole. `arguments` are this rank's."""

    def __init__(self, mesh, direction="outgoing", form=USUAL, n=N, batch=(), mask=lambda mask: mask):
        dim, hidden, dtype, bias = form
        device = mesh.device_type
        self.mesh, self.direction = mesh, direction
        self.x = normal(*batch, n, n, dim, device=device).to(dtype)
        self.mask = mask(random_mask(*batch, n, n, device=device, dtype=torch.bool))
        self.weights = random_weights(dim, hidden, bias=bias, device=device, dtype=dtype)
        self.arguments = {"x": shard(mesh, self.x, -3), "direction": direction, **self.weights}
        self.arguments["mask"] = None if self.mask is None else shard(mesh, self.mask, -2)

    def __call__(self, **changes):
        return trimul.triangle_multiplicative_update(**self.arguments | changes)

    def verify(self, y, add=False, tolerance=None):
        x = self.arguments["x"]
        assert isinstance(y, DTensor) and (y is x) == add
        assert (y.device_mesh, y.placements, y.shape) == (x.device_mesh, x.placements, x.shape)
        expected = formula(self.x, self.direction, self.mask, **self.weights) + add * self.x.double()
        got, expected = y.to_local(), shard(self.mesh, expected, -3).to_local()
        assert got.shape == expected.shape and got.dtype == y.dtype
        error = (got.double() - expected).norm().item()
        tolerance = tolerance or 2 * BOUNDS[y.dtype]  # A norm over few channels magnifies rounding.
        assert error <= tolerance * expected.norm().item(), f"relative error {error / expected.norm()}"
        assert add or torch.equal(x.to_local(), shard(self.mesh, self.x, -3).to_local())

    def check(self, tolerance=None, **changes):
        y = self(**changes)
        self.verify(y, changes.get("add_to_input", False), tolerance)
        return y


def uneven_rows(mesh):
    for direction in DIRECTIONS:
        for form in GPU_FORMS if ON_GPU else (ODD._replace(hidden=7),):
            for n in (HOPPER_N, CUBLAS_N) if ON_GPU else (N,):
                Call(mesh, direction, form, n, batch=(2,)).check()
    Call(mesh, "incoming", TILED, n=2).check()  # One of three ranks has no rows.


def like_one_process(mesh):
    gpu_n = 102  # Every rank has as many rows, and each family takes its own contraction.
    for family in GPUS:
        assert_path(Outline(*RESIDENT, n=gpu_n), family, contract=family)
    call = Call(mesh, "incoming", n=gpu_n if ON_GPU else 6)
    y, whole = call.check(), call(x=call.x, mask=call.mask)
    got, expected = y.to_local().double(), shard(mesh, whole, -3).to_local().double()
    assert (got - expected).norm() <= BOUNDS[y.dtype] / 2 * expected.norm()


def adds_in_place(mesh):
    for direction, layout in zip(DIRECTIONS, (torch.clone, strided), strict=True):
        call = Call(mesh, direction)
        x = call.arguments["x"]
        x = DTensor.from_local(layout(x.to_local()), mesh, x.placements, shape=x.shape, stride=x.stride())
        call.arguments["x"], version = x, x._version
        call.check(add_to_input=True)
        assert x._version > version


def dropout_and_residual(mesh):
    def by_rows(mesh, whole):
        return shard(mesh, whole, -3)

    def plain(mesh, whole):
        return whole

    cases = [
        ((2, N, 1, 1), by_rows, False),
        ((2, N, 1, 1), plain, True),
        ((1, N, USUAL.dim), replicate, False),
    ]
    for shape, spread, add in cases:
        call = Call(mesh, "incoming", batch=(2,))
        dropout = random_dropout(*shape, device=mesh.device_type, dtype=USUAL.dtype)
        y = call(residual=True, dropout_mask=spread(mesh, dropout), add_to_input=add)
        assert (y is call.arguments["x"]) == add
        expected = call.x + dropout * formula(call.x, "incoming", call.mask, **call.weights)
        assert relative_error(y.to_local(), by_rows(mesh, expected).to_local()) <= 2 * BOUNDS[y.dtype]


def ranks_without_rows(mesh):
    Call(mesh, "outgoing", n=1).check()
    Call(mesh, "incoming", n=4).check(add_to_input=True)  # Three ranks get 2, 2 and 0.


def ranks_without_channels(mesh):
    if mesh.size() == 3:  # They get 2, 2 and 0. Two would need a single channel, which the norm erases.
        Call(mesh, form=(21, 4, torch.float32, True)).check(tolerance=5e-3)


def mask_peaks_differ(mesh):
    def growing(mask):
        return mask * torch.logspace(-1, 1.5, N, device=mask.device)[:, None]

    for direction in DIRECTIONS:
        Call(mesh, direction, mask=growing).check()


def other_masks(mesh):
    changes = {(): lambda mask: None, (2,): lambda mask: mask[0], (2, 2): lambda mask: mask[:, :1, :, :1]}
    for batch, change in changes.items():
        Call(mesh, "incoming", n=N if ON_GPU else 3, batch=batch, mask=change).check()


def replicated_weights(mesh):
    call = Call(mesh)
    weights = {
        name: replicate(mesh, weight.clone().requires_grad_()) for name, weight in call.weights.items()
    }
    with torch.no_grad():
        call.check(**weights)


def precisions(mesh):
    with torch.autocast(mesh.device_type, torch.float16):
        assert Call(mesh, form=ODD).check().dtype == torch.float16
    Call(mesh, form=ODD).check(IEEE_BOUND, precision="ieee")
    Call(mesh, form=(21, 6, torch.float64, True)).check(1e-12)


def inference_mode(mesh):
    with torch.inference_mode():
        Call(mesh, n=N if ON_GPU else 3).check(add_to_input=True)


def empty_batch(mesh):
    Call(mesh, batch=(0,)).check()


class Largest(TorchDispatchMode):
    """The size of the largest storage that an operator returns, and the names of the collectives."""

    def __init__(self):
        super().__init__()
        self.nbytes, self.collectives = 0, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if "c10d" in str(operator):
            self.collectives.add(str(operator).split(".")[1])
        elif type(result) is torch.Tensor and not result.is_meta:
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


def holds_and_sends_only_its_share(mesh):
    kernels = allowed_support(torch.device(mesh.device_type)).family != "pytorch"
    n, form = (384, RESIDENT) if ON_GPU else (48, (TILE, TILE, torch.float16, False))
    call = Call(mesh, form=form, n=n)
    # Values do not matter here, and the interpreter would take a minute over them.
    launches = (
        mock.patch.object(Launch, "run", return_value=None) if interpreting() else contextlib.nullcontext()
    )
    with launches, mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        call()
        exchange.reset_mock()
        with Largest() as largest:
            call()
    pair_bytes = n * form[1] * (2 * round_up(n, TILE) if kernels else 4 * n)
    # Plain PyTorch projects left and right together, and a stored output gate lies with right.
    assert pair_bytes / mesh.size() <= largest.nbytes <= 2 * pair_bytes / mesh.size()
    assert largest.collectives <= {"alltoall_base_", "allreduce_"}
    assert sum(call.args[1].nbytes for call in exchange.call_args_list) <= 3.05 * pair_bytes / mesh.size()


def by_torch_bmm(mesh):
    family = allowed_support(torch.device(mesh.device_type)).family
    with contracting_by_bmm():
        assert_path(Outline(*USUAL, n=N), family, contract="cublas")
        for direction in DIRECTIONS:
            Call(mesh, direction, batch=(2,)).check()


def compiled_caller(mesh):
    call = Call(mesh)
    call.verify(torch.compile(trimul.triangle_multiplicative_update, backend="eager")(**call.arguments))


def refusals(mesh):
    call = Call(mesh, n=6, batch=(6,))
    x, mask, weight = call.x, call.mask, call.weights["p_in_weight"]
    rows = r"expected a DTensor with placements \(Shard\(dim=1\),\)"
    short = DTensor.from_local(x[:, :1], mesh, [Shard(1)], shape=x.shape, stride=x.stride())
    cases = [
        *[({"x": shard(mesh, x, axis)}, ValueError, f"^x has placements.*{rows}") for axis in (0, 2, 3)],
        ({"x": replicate(mesh, x)}, ValueError, f"^x has placements.*{rows}"),
        ({"x": DTensor.from_local(x, mesh, [Partial()])}, ValueError, f"^x has placements.*{rows}"),
        ({"x": short}, ValueError, "^x has 1 rows on this rank"),
        ({"x": x}, TypeError, "^mask is a DTensor, and x is not"),
        ({"mask": mask}, TypeError, f"^mask is a plain tensor; {rows}"),
        ({"mask": shard(mesh, mask, 2)}, ValueError, f"^mask has placements.*{rows}"),
        ({"mask": replicate(mesh, mask)}, ValueError, f"^mask has placements.*{rows}"),
        ({"mask": shard(mesh, mask[:, :1], 1)}, ValueError, "^mask has shape.*expected 6 rows"),
        ({"p_in_weight": shard(mesh, weight, 0)}, ValueError, r"^p_in_weight has placements.*Replicate"),
        ({"p_in_weight": weight.clone().requires_grad_()}, ValueError, "no backward pass"),
        ({"x": shard(mesh, x, 1).requires_grad_()}, ValueError, "no backward pass"),
        ({"max_workspace_bytes": 2**40}, ValueError, "^max_workspace_bytes is given, and x is a DTensor"),
    ]
    if not ON_GPU:  # There, PyTorch would give a new mesh NCCL, which refuses ranks that share a card.
        square = DeviceMesh("cpu", [list(range(mesh.size()))])
        flat = DTensor.from_local(x, square, [Shard(1), Replicate()])
        cases.append(({"x": flat, "mask": None}, ValueError, "one-dimensional mesh"))
    for changes, error, message in cases:
        with pytest.raises(error, match=message):
            call(**changes)


def in_plain_pytorch(case, mesh):
    with mock.patch.dict(os.environ, TRIMUL_KERNELS="pytorch"):
        case(mesh)


def on_the_kernels(case, mesh):
    shards = dtensor.in_pytorch_shards

    def only_if_needed(variant, exchange, x, *arguments):
        assert x.dtype == torch.float64 or not x.shape[:-3].numel(), "it took plain PyTorch"
        return shards(variant, exchange, x, *arguments)

    with mock.patch.object(dtensor, "in_pytorch_shards", only_if_needed):
        case(mesh)


BOTH = (
    *(uneven_rows, like_one_process, adds_in_place, mask_peaks_differ, other_masks, replicated_weights),
    *(dropout_and_residual, precisions, inference_mode, holds_and_sends_only_its_share),
    *(ranks_without_rows, ranks_without_channels, empty_batch),
)
CASES = {
    f"{path.__name__}-{case.__name__}": functools.partial(path, case)
    for path, cases in ((on_the_kernels, (*BOTH, by_torch_bmm)), (in_plain_pytorch, (*BOTH, compiled_caller)))
    for case in cases
} | {"refusals": refusals}


def why_no_exchange(device, ranks):
    try:
        dist.all_to_all_single(
            *torch.ones(2, ranks, dtype=torch.float16, device=device), [1] * ranks, [1] * ranks
        )
    except RuntimeError as error:
        return str(error)
    return ""


def main(folder, backend, ranks, rank):
    warnings.filterwarnings("ignore", "trimul is using|.* encountered in ")
    device, store = "cuda" if ON_GPU else "cpu", dist.FileStore(str(folder / "store"), ranks)
    if ON_GPU:
        torch.cuda.set_device(0)
    patience = datetime.timedelta(seconds=90)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=patience)
    mesh, results = DeviceMesh.from_group(dist.group.WORLD, device), {}
    report = folder / f"{rank}.json"
    if backend == "gloo" and ON_GPU and (reason := why_no_exchange(device, ranks)):
        report.write_text(json.dumps({"skip": f"gloo's all-to-all takes no CUDA tensors: {reason}"}))
    else:
        for name, case in CASES.items():
            PLANS.clear()
            try:
                case(mesh)
                results[name] = ""
            except (Exception, pytest.fail.Exception):
                results[name] = traceback.format_exc()
            report.write_text(json.dumps(results))
            if results[name] and ranks > 1:
                return  # The others may be waiting for this rank, and learn that it has gone.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
