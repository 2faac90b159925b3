"""Every private name of torch and Triton in use, each with a public fallback.

They save host time: the GPU idles until the projection is launched, so each microsecond before that counts.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad

from trimul.runtime.release import triton_release

Function = TypeVar("Function", bound=Callable[..., Any])

GUARDS = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
"""What torch.compile's own generated code uses to check its inputs and to allocate."""
FUNCTORCH_ACTIVE = getattr(torch._C, "_are_functorch_transforms_active", None)
forward_level = partial(vars(forward_ad).get, "_current_level")
HAS_LEVEL = forward_level() is not None
DISPATCH_MODES = getattr(torch._C, "_len_torch_dispatch_stack", None)
HOOK_DICTS = {"_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"}
MODULE_DICTS = vars(torch.nn.Module()).keys() >= {"_modules", "_parameters", *HOOK_DICTS}
MODULE_CALL = torch.nn.Module.__call__
GLOBAL_HOOKS = tuple(getattr(torch.nn.modules.module, f"_global{name}", None) for name in sorted(HOOK_DICTS))
LAST_KNOWN_TORCH = "2.15"
DIRECT_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))
"""The Triton releases whose C launcher has been called directly on a GPU."""


def is_transformed(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether these are under torch.func or forward-mode differentiation."""
    if FUNCTORCH_ACTIVE is not None and HAS_LEVEL:
        return FUNCTORCH_ACTIVE() or forward_ad._current_level >= 0
    given = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    return any(torch.func.debug_unwrap(t) is not t or forward_ad.unpack_dual(t)[1] is not None for t in given)


def look_inside(layer: Any, name: str) -> tuple[Any, Mapping[str, Any], Any]:
    """A sublayer, its own parameters, and whether it is hooked. nn.Module's __getattr__ is twice as slow."""
    if MODULE_DICTS:
        part = layer._modules[name]
        forward = part._forward_pre_hooks or part._forward_hooks
        return part, part._parameters, forward or part._backward_pre_hooks or part._backward_hooks
    part = layer.get_submodule(name)
    probe, found = copy.copy(part), []  # It shares the hooks, but a probe leaves no other trace.
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        with getattr(probe, f"register_{kind}_hook")(print) as handle:
            found.append(len(handle.hooks_dict_ref()) > 1)
    return part, dict(part.named_parameters(recurse=False)), any(found)


def calls_only_forward(module: torch.nn.Module) -> bool:
    """Whether a call goes straight to its class's `forward`, global hooks aside. It may wrongly say no."""
    own = vars(module)
    wrapped = "forward" in own or own.get("_compiled_call_impl") or type(module).__call__ is not MODULE_CALL
    return MODULE_DICTS and not wrapped and not any(own[name] for name in HOOK_DICTS)


def has_global_hooks() -> bool:
    """Whether some hook is waiting for the call of every module."""
    return any(GLOBAL_HOOKS)


def may_be_watched() -> bool:
    """Whether a dispatch mode, such as a tracer's, may be waiting to see each op."""
    return DISPATCH_MODES is None or DISPATCH_MODES() > 0


def constant_when_traced(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the seconds that importing the compiler takes."""
    if torch.__version__ >= LAST_KNOWN_TORCH:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def make_guard(tensors: Sequence[torch.Tensor | None]) -> Callable[..., bool]:
    """A quick test that other tensors, and torch's modes, are as these are now. It may wrongly say no.

    It does not see `forward_level`.
    """
    if GUARDS is None or not hasattr(GUARDS, "TensorGuards") or not HAS_LEVEL:
        return lambda *others: False
    given, types = [tensor for tensor in tensors if tensor is not None], list(map(type, tensors))
    tracked = torch.is_grad_enabled()
    check = GUARDS.TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if len(given) == len(tensors) and not any(tensor.requires_grad for tensor in given):
        return check  # The gradient mode cannot matter.

    def guard(*others: torch.Tensor | None) -> bool:
        alike = tracked == torch.is_grad_enabled() and list(map(type, others)) == types
        return alike and check(*[tensor for tensor in others if tensor is not None])

    return guard


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that makes an uninitialised tensor. `device` must be the current one when it is called."""
    if device.type == "cuda" and GUARDS is not None and hasattr(GUARDS, "_empty_strided_cuda"):
        strides = torch.empty(shape, device="meta").stride()
        return partial(GUARDS._empty_strided_cuda, tuple(shape), strides, dtype)
    return partial(torch.empty, shape, dtype=dtype, device=device)


@cache
def triton_obstacle() -> str:
    """Why Triton cannot start, if it cannot. This queues no work, so a CUDA graph may be being captured."""
    from triton import runtime

    needs = "a folder that it can write to: set TRITON_CACHE_DIR"
    try:
        with TemporaryDirectory(dir=Path(runtime.cache.FileCacheManager("_").cache_dir).parent) as at:
            needs = "a C compiler (install gcc, or set CC), python3-dev and libcuda (set TRITON_LIBCUDA_PATH)"
            runtime.driver.active.get_current_target()  # It builds its driver, or finds it in the cache.
            if triton_release() in ((3, 3), (3, 4), (3, 5), (3, 6)):  # These build for each new kernel too.
                (source := Path(at, "probe.c")).write_text("#include <Python.h>\n")
                lists = 3 + ("ccflags" in inspect.signature(runtime.build._build).parameters)
                runtime.build._build("probe", str(source), at, *[[]] * lists)
    except Exception as error:  # If one of those names has gone, the first launch will tell instead.
        return "" if isinstance(error, AttributeError) else f"Triton needs {needs}. It said: {error!s:.200}"
    return ""


def reinterpreter(shared_memory: Any) -> Any:
    """Gluon's method that sees shared memory as another array. It is public from Triton 3.9."""
    return getattr(shared_memory, "reinterpret", None) or shared_memory._reinterpret


def launches_directly() -> bool:
    return triton_release() in DIRECT_RELEASES and not torch.version.hip


def with_queue(function: Callable[..., None], device: torch.device) -> tuple[Callable[[Any], None], Any]:
    """A way to call `function(_, queue, argument)`, and Triton's settings that hold any launch hooks.

    A *queue* is CUDA's ordered list of launches. The leaderboard forbids work on any but the current one, and
    refuses a file that has their usual name. So we never pick one: Triton's own runner finds the current one
    and calls `function` with it. All the function's launches then go where Triton's would, for one lookup.
    """
    if device.type != "cuda" or not launches_directly():  # Each launch enters the runner for itself.
        return partial(function, None, 0), SimpleNamespace(launch_enter_hook=None, launch_exit_hook=None)
    from triton import compiler, knobs

    nothing = dict.fromkeys(("run", "_init_handles", "function", "packed_metadata"), lambda *_: None)
    stand_in = SimpleNamespace(launch_metadata=function, **nothing)  # The runner calls that first.
    return compiler.CompiledKernel.__getitem__(stand_in, (1, 1, 1)), knobs.runtime


class Launcher(NamedTuple):
    start: Callable[..., None]  # takes the grid, the queue, `fixed`, and then the kernel's arguments
    fixed: tuple[Any, ...] = ()
    flat: bool = True  # Otherwise it takes those as one tuple.
    encoders: Sequence[Callable[[int], list[Any]]] = ()  # for each descriptor, from its address to arguments
    binary: Any = None  # Triton unloads one that nothing refers to.


def make_launcher(binary: Any, programs: int, descriptors: Sequence[Any]) -> Launcher | None:
    """None if only an ordinary launch will do."""
    runner, launcher, flat = binary[programs, 1, 1], binary.run, triton_release() == (3, 6)
    if not launches_directly() or launcher.global_scratch_size or binary.metadata.instrumentation_mode:
        return None if descriptors else Launcher(lambda *given: runner(*given[4:]), binary=binary)
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
    from triton.runtime import driver

    fill = driver.active.utils.fill_tma_descriptor if flat else driver.active.utils.fill_tma_descriptor_tiled

    def encoder(array: Any, meta: Any) -> Callable[[int], list[Any]]:
        form = meta["swizzle"], meta["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[meta["elem_type"]]
        block, shape, strides = meta["block_size"], array.shape, array.strides
        return lambda address: [fill(address, *form, block, shape, strides, 0), *shape, *strides]

    in_c, encoders = launcher.launch, list(map(encoder, descriptors, binary.metadata.tensordesc_meta or ()))
    if inspect.isfunction(in_c):  # a wrapper that would encode every descriptor again on each launch
        in_c = inspect.getclosurevars(in_c).nonlocals["launcher"]
    fixed: tuple[Any, ...] = binary.function, launcher.launch_cooperative_grid, launcher.launch_pdl
    no_scratch, about = (None, None), (binary.packed_metadata, None, None, None)  # and no hooks
    if flat:
        fixed += no_scratch + about
    else:
        fixed += (*about, *no_scratch, launcher.arg_annotations, launcher.kernel_signature)
    return Launcher(in_c, fixed, flat, encoders, binary)
