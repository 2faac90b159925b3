"""Measure what `trimul run` tells and costs a job, and a job short of memory. Fail if a target is missed."""

import argparse
import copy
import importlib
import json
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.blocks import BLOCKS, MOST_DRIFT, with_random_weights
from benchmarks.measuring import Figure, describe_machine, report_figures, require_kernels
from trimul import TriangleMultiplication, patch
from trimul.dispatch import frugal
from trimul.dispatch.arguments import weights_by_name
from trimul.dispatch.cache import PLANS
from trimul.dispatch.eager import LATEST
from trimul.harness.measure import relative_error, time_once
from trimul.problem.sizes import Variant

STACK_LAYERS = 4
STACK_LENGTH = 768
STACK_PASSES = 8
CAPPED_LENGTH = 4096
WIDTH = 128
CAP_STEP = 1.01
SAMPLED_ROWS = slice(None, None, 257)
COUNTED_CALLS = 100_000


@torch.no_grad()
def time_stack() -> float:
    """The job: seconds for one pass through some of Boltz-2's Pairformer layers, after a first."""
    block = BLOCKS["boltz"]
    layers = [with_random_weights(block.build(WIDTH).cuda()) for _ in range(STACK_LAYERS)]
    z = torch.randn(1, STACK_LENGTH, STACK_LENGTH, WIDTH, device="cuda")
    mask = torch.ones(z.shape[:-1], device="cuda")

    def run(passes: int) -> None:
        for layer in layers * passes:
            block.call(layer, z, mask)

    run(1)
    return time_once(run, STACK_PASSES) / 1e6 / STACK_PASSES


def measure_estimate() -> Iterator[Figure | str]:
    job = [sys.executable, "-c", "from benchmarks import jobs; print(jobs.time_stack())"]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        compared = [sys.executable, "-m", "trimul", "run", "--compare", "--report", str(report), *job]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        theirs, ours = (
            float(subprocess.check_output(line, env=environment).split()[-1]) for line in (job, compared)
        )
        (process,) = json.loads(report.read_text("utf-8"))["processes"]
    estimate = process["comparison"]["saved_seconds"] / (1 + STACK_PASSES)
    yield Figure("--compare's estimate, off the timed saving by", abs(estimate / (theirs - ours) - 1), 0.2)
    yield (
        f"{STACK_LAYERS} Boltz-2 layers at N = {STACK_LENGTH} take {1e3 * theirs:.1f} ms, "
        f"and {1e3 * ours:.1f} under trimul run. --compare estimates a saving of {1e3 * estimate:.1f} ms."
    )


@torch.no_grad()
def measure_counting() -> Iterator[Figure]:
    """The call itself is replaced by what it tells the counter, since its own time would hide the rest."""
    from trimul.run.ledger import LEDGER
    from trimul.run.serving import serve

    layer = TriangleMultiplication(WIDTH)
    weights = weights_by_name({name.replace(".", "_"): value for name, value in layer.named_parameters()})

    class PlannedCall(frugal.Call):
        def run(self) -> Tensor:
            LATEST.plan = layer
            return self.x

    call = PlannedCall(torch.zeros(4, 4, WIDTH), None, weights, Variant(gate_last=True))
    counted, alone = (
        min(timeit.repeat(work, number=COUNTED_CALLS))
        for work in (lambda: serve(type(layer), call), lambda: frugal.run_or_retry(call))
    )
    LEDGER.finished = True  # This process is no job, and owes no exit line.
    yield Figure("Microseconds to count a call", 1e6 * (counted - alone) / COUNTED_CALLS, 2)


def cap_memory(size: float) -> None:
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties().total_memory)


def update_in_place(layer: nn.Module, z: Tensor, mask: Tensor) -> Tensor:
    """As Protenix's block calls it, on the same z each time. It returns some rows of the change."""
    z.normal_(generator=torch.Generator(z.device).manual_seed(0))
    before = z[SAMPLED_ROWS].float()
    with torch.autocast("cuda", torch.bfloat16):
        return layer(z, mask, inplace_safe=True, _add_with_inplace=True)[SAMPLED_ROWS].float() - before


@torch.no_grad()
def measure_capped() -> Iterator[Figure | str]:
    os.environ["LAYERNORM_TYPE"] = "torch"  # Otherwise importing Protenix builds a CUDA extension.
    layers = importlib.import_module("protenix.model.triangular.triangular")
    own = with_random_weights(layers.TriangleMultiplicationOutgoing(WIDTH, WIDTH).cuda())
    z = torch.empty(CAPPED_LENGTH, CAPPED_LENGTH, WIDTH, device="cuda", dtype=torch.bfloat16)
    mask = z.new_ones(z.shape[:-1])
    torch.cuda.reset_peak_memory_stats()
    expected = update_in_place(own, z, mask)
    cap = float(torch.cuda.max_memory_allocated())
    while True:  # The allocator needs a little more than it hands out.
        try:
            cap_memory(cap)
            update_in_place(own, z, mask)
            break
        except torch.OutOfMemoryError:
            cap *= CAP_STEP
    yield f"Protenix's own layer at N = {CAPPED_LENGTH} fits from {cap / z.nbytes:.2f} times z, z included."

    for kernels in "", "portable":
        PLANS.clear()
        frugal.CEILINGS.clear()
        patched = copy.deepcopy(own)
        patch(patched)
        cap_memory(cap)
        torch.cuda.reset_peak_memory_stats()
        with mock.patch.dict(os.environ, TRIMUL_KERNELS=kernels):
            drift = relative_error(update_in_place(patched, z, mask), expected)
        name = f"Under that cap, on the {kernels or 'fastest'} kernels"
        yield Figure(f"{name}: difference from Protenix's update", drift, MOST_DRIFT)
        peak = torch.cuda.max_memory_allocated() / z.nbytes
        yield f"{name}, the patched layer peaks at {peak:.2f} times z."


MEASUREMENTS = {"estimate": measure_estimate, "counting": measure_counting, "capped": measure_capped}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/jobs.py", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    names = parser.parse_args(argv).only
    require_kernels()
    figures = (figure for name in MEASUREMENTS if name in names for figure in MEASUREMENTS[name]())
    return 0 if report_figures(describe_machine(), figures) else 1


if __name__ == "__main__":
    sys.exit(main())
