"""Compile, with no GPU, exactly the kernels that a call would launch on one.

The real plan runs on CPU tensors. Triton gets a stand-in driver that names the target, and each launch
stops once it has compiled. That cannot be undone, nor share a process with the interpreter, so it all happens
in the process that `start_compiler` returns.
"""

import functools
import importlib
import multiprocessing
import os
import re
import subprocess
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from inputs import Source, draw_fields

from trimul.dispatch import decision, plans
from trimul.dispatch.autograd import SAVED, plan_gradients
from trimul.dispatch.dropout import describe_dropout
from trimul.forward.passes import pass_buffers
from trimul.problem.sizes import Problem, Variant
from trimul.problem.weights import Weights
from trimul.runtime.release import HOPPER_RELEASES, triton_release
from trimul.runtime.support import Support

KIB = 1024
HAS_HOPPER = triton_release() in HOPPER_RELEASES
NO_HOPPER = "the Hopper kernels are not used on this Triton release"


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int
    shared_memory: int  # bytes that one program may have
    family: str = "portable"

    @property
    def support(self):
        abilities = {"tf32": self.backend == "cuda", "wgmma": self.arch == 90}
        return Support(self.family, num_sms=132, smem_bytes=self.shared_memory, **abilities)


TARGETS = {
    "hopper": Target("cuda", 90, 32, 227 * KIB, family="hopper"),
    "sm_90": Target("cuda", 90, 32, 227 * KIB),
    "sm_80": Target("cuda", 80, 32, 163 * KIB),
    "sm_89": Target("cuda", 89, 32, 99 * KIB),
    "sm_100": Target("cuda", 100, 32, 227 * KIB),
    "sm_120": Target("cuda", 120, 32, 99 * KIB),
    "gfx942": Target("hip", "gfx942", 64, 64 * KIB),
}


class Call(NamedTuple):
    """The signature of a call. The defaults are the leaderboard's."""

    dim: int = 128
    hidden: int = 128
    n: int = 64
    dtype: torch.dtype = torch.float32
    model: bool = False  # The gate comes last, and left and right share their weights' tensors.
    incoming: bool = False
    ieee: bool = False
    biases: bool = False
    mask: torch.dtype | None = torch.float32
    cublas: bool = True  # Without it, our contraction serves long rows too.
    add: bool = False
    autocast: bool = False  # to bfloat16
    backward: bool = False  # Compile the backward pass instead.
    residual: bool = False
    dropout: torch.dtype | None = None  # the mask's
    by_channel: bool = False  # The dropout mask is [1, 1, N, C], and not [1, N, 1, 1].

    def x(self):
        return torch.empty(1, self.n, self.n, self.dim, dtype=self.dtype)

    def dropout_mask(self):
        shape = (1, 1, self.n, self.dim) if self.by_channel else (1, self.n, 1, 1)
        return self.dropout and torch.empty(shape, dtype=self.dropout)

    @property
    def problem(self):
        update = torch.bfloat16 if self.autocast else self.dtype
        output = torch.promote_types(update, self.dropout or update)
        output = torch.promote_types(output, self.dtype) if self.residual else output
        variant = Variant(
            self.incoming,
            gate_last=self.model,
            ieee=self.ieee,
            output=output,
            residual=self.add or self.residual,
            in_place=self.add,
            update=None if update == output else update,
            dropout=self.dropout and describe_dropout(self.dropout_mask(), self.x()),
        )
        return Problem(1, self.n, self.dim, self.hidden, self.dtype, variant)

    def tensors(self):
        """(x, mask, weights), with values that nothing will read."""
        widths = self.dim, self.hidden, self.problem.gates
        fields = draw_fields(Source(), *widths, biases=self.biases, joined=self.model, dtype=self.dtype)
        mask = None if self.mask is None else torch.empty(1, self.n, self.n, dtype=self.mask)
        return self.x(), mask, Weights(**fields)


class Binary(NamedTuple):
    name: str
    arch: int | str
    shared_memory: int
    tensor_memory: int  # columns, on Blackwell
    spill_bytes: int  # of stack for each thread, which is where registers spill to
    dependent_launch: tuple[str, ...]  # its griddepcontrol instructions, in order
    narrow_accesses: int  # instructions that load or store a single 16-bit value in global memory
    wgmma: bool
    identity: int  # the same for two launches only if Triton gave them the same specialisation key


class Driver(NamedTuple):
    target: Target

    def get_current_device(self):
        return self.target.arch  # Triton keeps a cache, and a backend, for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget(self.target.backend, self.target.arch, self.target.warp_size)


@functools.cache
def spill_bytes(binary):
    import triton

    if "cubin" not in binary.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", binary.asm["amdgcn"])[1])
    cuobjdump = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([cuobjdump, "-res-usage", cubin], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))


def describe_binary(binary):
    ptx = binary.asm.get("ptx", "")
    return Binary(
        name=binary.name,
        arch=binary.metadata.target.arch,
        shared_memory=binary.metadata.shared,
        tensor_memory=getattr(binary.metadata, "tmem_size", 0) or 0,
        spill_bytes=spill_bytes(binary),
        dependent_launch=tuple(re.findall(r"griddepcontrol\.(\w+)", ptx)),
        narrow_accesses=len(re.findall(r"\b(?:ld|st)\.global\.b16\b", ptx)),
        wgmma="wgmma" in ptx,
        identity=id(binary),
    )


def compile_call(target_name, call, bundle=None):
    """The binaries of a call, in the order of their launches: from the package, or the module `bundle`."""
    import triton

    decider, planner = [importlib.import_module(bundle)] * 2 if bundle else (decision, plans)
    target, binaries = TARGETS[target_name], []
    launch = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        try:
            binary = launch(kernel, *args, warmup=True, **options)
        except Exception:  # Not all of Triton's errors survive the way back to the test's process.
            raise RuntimeError(traceback.format_exc()) from None
        binaries.append(describe_binary(binary))

    triton.runtime.driver.set_active(Driver(target))
    torch.backends.cuda.matmul.allow_fp16_accumulation = not call.cublas
    x, mask, weights = call.tensors()
    dropout = call.dropout_mask()
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(decider, "find_support", return_value=target.support),
        mock.patch.object(torch, "bmm"),
        mock.patch.object(torch, "mm"),
    ):
        decided = decider.decide_forward(x, mask, weights, call.problem.variant)
        if call.backward:
            wanted = [tensor is not None for tensor in (x, *weights)]
            buffers = pass_buffers(decided.problem)
            saved = [torch.empty(buffers[name].shape, dtype=buffers[name].dtype) for name in SAVED]
            plan_gradients(decision.with_backward(decided, of_x=True), x, weights, dropout, wanted)(
                x.to(decided.problem.variant.output), x, *saved, weights, dropout
            )
        else:
            last = () if dropout is None else (dropout,)
            planner.plan_forward(decided, x, mask, weights)(x, mask, (*weights, *last))
    return binaries


def start_compiler():
    """A process to which `compile_call` can be submitted."""
    compiler = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        os.environ.pop("TRITON_INTERPRET", None)
        compiler.submit(os.getpid).result()  # It starts with its first job.
    return compiler
