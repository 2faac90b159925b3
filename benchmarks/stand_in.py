"""An H100 as a stand-in for an older card. docs/development.md says what that can and cannot show."""

from typing import Any, NamedTuple

KIB = 1024
HOPPER_SM_BYTES = 228 * KIB
RESERVED_BYTES = KIB  # of an SM's shared memory, for each program


class Card(NamedTuple):
    name: str
    major: int
    minor: int
    sm_bytes: int  # of shared memory


CARDS = {"a100": Card("A100", 8, 0, 164 * KIB), "ada": Card("Ada", 8, 9, 100 * KIB)}


class Properties:
    """The real card's, but for what kernels are chosen by. Its name tells that it is a stand-in."""

    def __init__(self, real: Any, card: Card) -> None:
        self.real = real
        self.name = f"{card.name} code on {real.name}"
        self.major = card.major
        self.minor = card.minor
        self.shared_memory_per_multiprocessor = card.sm_bytes
        self.shared_memory_per_block_optin = card.sm_bytes - RESERVED_BYTES

    def __getattr__(self, field: str) -> Any:
        return getattr(self.real, field)


def compile_as(card: Card) -> None:
    """Triton generates that card's code, and assembles it for the real one."""
    from triton import OutOfResources
    from triton.backends import backends

    # Triton 3.3 compiles with its own copy of this class, not the one that an import gives.
    backend_class = backends["nvidia"].compiler
    parse_options = backend_class.parse_options
    make_cubin = backend_class.make_cubin

    def parse_for_card(backend: Any, options: dict[str, Any]) -> Any:
        return parse_options(backend, {**options, "arch": f"sm{card.major}{card.minor}"})

    def make_padded_cubin(backend: Any, source: str, metadata: dict[str, Any], *rest: Any) -> bytes:
        """With enough shared memory that no more programs share an SM than would on that card."""
        programs = card.sm_bytes // (metadata["shared"] + RESERVED_BYTES)
        if not programs:
            raise OutOfResources(metadata["shared"], card.sm_bytes - RESERVED_BYTES, "shared memory")
        metadata["shared"] = max(metadata["shared"], HOPPER_SM_BYTES // (programs + 1))
        return make_cubin(backend, source, metadata, *rest)

    backend_class.parse_options = parse_for_card
    backend_class.make_cubin = make_padded_cubin


def stand_in_for(name: str) -> None:
    """For the rest of this process. Call it before any kernel is chosen or compiled."""
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        raise ValueError(f"--as-card {name} needs a Hopper GPU, such as an H100")
    import triton
    from torch._dynamo.device_interface import CudaInterface

    # Triton's driver and Inductor would ask torch, and must go on building for the real card.
    driver = triton.runtime.driver.active
    target = driver.get_current_target()
    driver.get_current_target = lambda: target
    CudaInterface.get_compute_capability = staticmethod(lambda device=None: target.arch)  # type: ignore[method-assign]
    compile_as(CARDS[name])
    real = torch.cuda.get_device_properties
    vars(torch.cuda)["get_device_properties"] = lambda device=None: Properties(real(device), CARDS[name])
