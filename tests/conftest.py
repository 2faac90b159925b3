"""Where the tests run: on the GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch
from quick_interpreter import quicken_interpreter

from benchmarks import stand_in
from trimul.dispatch import decision, pytorch
from trimul.dispatch.cache import PLANS
from trimul.runtime.release import interpreting
from trimul.runtime.support import Support, find_support

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.
os.environ.pop("TRIMUL_KERNELS", None)  # Each test chooses for itself.

# Parallel workers, and the processes that they start, would otherwise spin against each other for cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

ON_GPU = not interpreting()
FAMILIES = ("hopper", "portable") if ON_GPU else ("interpreter",)


def pytest_addoption(parser):
    about = "on a Hopper GPU, test the Triton code that this older card would get"
    parser.addoption("--as-card", choices=stand_in.CARDS, help=about)


def pytest_configure(config):
    if card := config.getoption("as_card"):
        try:
            stand_in.stand_in_for(card)
        except ValueError as error:
            raise pytest.UsageError(error) from None
    if not ON_GPU:
        quicken_interpreter()
    config.addinivalue_line("filterwarnings", "ignore:trimul is using:RuntimeWarning")
    # The interpreter computes on padding with NumPy, which warns about whatever it finds there.
    config.addinivalue_line("filterwarnings", "ignore:.* encountered in :RuntimeWarning")
    if not config.pluginmanager.hasplugin("xdist"):
        config.addinivalue_line("markers", "xdist_group(name): pytest-xdist runs these one after another")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("TRITON_INTERPRET is set" if torch.cuda.is_available() else "needs a CUDA GPU")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", torch.cuda.current_device()) if ON_GPU else torch.device("cpu")


@pytest.fixture
def families(device):
    """The names of the kernel families that this machine can run, fastest first."""
    support = find_support(device)
    if support.family == "pytorch":
        pytest.skip(f"no kernel can run: {support.reason}")
    return FAMILIES[FAMILIES.index(support.family) :]


@pytest.fixture
def ask_for(monkeypatch):
    """A function that sets TRIMUL_KERNELS for later calls."""

    def ask(value):
        monkeypatch.setenv("TRIMUL_KERNELS", value)
        PLANS.clear()  # It is read when a call is planned.

    yield ask
    PLANS.clear()


@pytest.fixture
def use_family(device, families, ask_for, monkeypatch):
    """A function that sends later calls to one family, and makes a fall back to plain PyTorch fail."""
    naive_update = pytorch.naive_update

    def only_if_empty(x, *arguments):
        assert x.numel() == 0, "the call took plain PyTorch instead of the kernels"
        return naive_update(x, *arguments)

    def use(name):
        if name not in families:
            pytest.skip(f"the {name} kernels cannot run: {find_support(device).reason}")
        ask_for("portable" if name == "portable" else "")
        monkeypatch.setattr(pytorch, "naive_update", only_if_empty)

    return use


@pytest.fixture(params=FAMILIES)
def family(request, use_family):
    """Each family in turn. "hopper" still hands the shapes that it cannot serve to the portable kernels."""
    use_family(request.param)
    return request.param


@pytest.fixture
def fastest_family(use_family, families):
    """For tests in which the families would not differ."""
    use_family(families[0])
    return families[0]


@pytest.fixture(autouse=True)
def give_memory_back():
    """Parallel workers share one GPU, so none may sit on what a large test has left in its cache."""
    yield
    if ON_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def pretend(ask_for, monkeypatch):
    """A function that makes every device seem to have some `Support`. It is for other hardware than ours."""

    def use(*fields, **abilities):
        monkeypatch.setattr(decision, "find_support", lambda device: Support(*fields, **abilities))
        ask_for("")

    return use


@pytest.fixture
def plain(ask_for):
    """Send calls to plain PyTorch. For tests of wiring, which would be slow in the interpreter."""
    ask_for("pytorch")
