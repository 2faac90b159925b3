"""Which path a machine takes, that a slower one says why, and that no path hides an error."""

import importlib
import os
import shutil
import sys
import sysconfig
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from outside import run_python

from reference import formula, ref_kernel
from trimul import custom_kernel
from trimul.dispatch.cache import PLANS
from trimul.dispatch.plans import WARNED
from trimul.harness.cases import Case, draw
from trimul.harness.measure import tolerance_used
from trimul.runtime import support
from trimul.runtime.compat import triton_obstacle
from trimul.runtime.launch import Launch
from trimul.runtime.support import Support, find_support

SMALL = Case(5, 2, 32, 16, nomask=False)
GPU = torch.device("cuda", 0)
SHARED_MEMORY = 227 * 1024


@pytest.fixture(autouse=True)
def forgetful():
    """Nothing is remembered from other tests, and none of them inherits a mocked machine."""

    def forget():
        find_support.cache_clear()
        triton_obstacle.cache_clear()
        WARNED.clear()
        PLANS.clear()

    forget()
    yield
    forget()


@pytest.fixture
def install(monkeypatch, tmp_path):
    """A function that mocks a machine: by default an H100 that has everything.

    Triton's builder and cache are the real ones. Its driver, which needs a GPU, calls `start`.
    """
    runtime = pytest.importorskip("triton.runtime")
    parts = {"build": importlib.import_module("triton.runtime.build"), "cache": runtime.cache}

    def install(
        card="H100", major=9, minor=0, hip=None, triton="3.7.0", programs=("gcc",), start=None, **environment
    ):
        def build_driver():
            build = parts["build"]._build
            lists = build.__code__.co_argcount - len(build.__defaults__ or ()) - 3
            build("driver", "driver.c", str(tmp_path), *[[]] * lists)

        properties = SimpleNamespace(name=card, major=major, minor=minor, multi_processor_count=132)
        if not hip:
            properties.shared_memory_per_block_optin = SHARED_MEMORY
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(torch.version, "hip", hip)
        driver = SimpleNamespace(active=SimpleNamespace(get_current_target=start or build_driver))
        module = SimpleNamespace(__version__=triton, runtime=SimpleNamespace(**parts, driver=driver))
        monkeypatch.setitem(sys.modules, "triton", triton and module)
        for program in programs:
            (tmp_path / program).write_text("#!/bin/sh\n")
            (tmp_path / program).chmod(0o755)
        for name in ("CC", "TRITON_INTERPRET"):
            monkeypatch.delenv(name, raising=False)
        defaults = {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
        for name, value in (defaults | environment).items():
            monkeypatch.setenv(name, value)

    if hasattr(parts["build"], "_find_compiler"):  # It remembers what it found.
        monkeypatch.setattr(parts["build"], "_find_compiler", parts["build"]._find_compiler.__wrapped__)
    return install


@pytest.mark.parametrize(
    "machine",
    [
        *({"triton": release} for release in ("3.6.0", "3.7.0", "3.8.0+git1a2b3c", "3.9.1")),
        {"programs": ["clang"]},
        {"programs": ["my-cc"], "CC": "my-cc"},
        {"TRITON_INTERPRET": "0"},
    ],
    ids=str,
)
def test_an_h100_takes_the_hopper_kernels(install, machine):
    install(**machine)
    assert find_support(GPU) == Support("hopper", "", 132, SHARED_MEMORY, wgmma=True)


@pytest.mark.parametrize(
    ("machine", "family", "reason"),
    [
        ({"card": "A100", "major": 8}, "portable", "A100 is not a Hopper GPU"),
        ({"card": "B200", "major": 10}, "portable", "B200 is not a Hopper GPU"),
        # ROCm calls gfx942 major version 9 too.
        ({"card": "MI300X", "hip": "6.4"}, "portable", "MI300X is not a Hopper GPU"),
        ({"triton": "3.3.1"}, "portable", "not known to compile on Triton 3.3"),
        ({"triton": "3.5.1"}, "portable", "not known to compile on Triton 3.5"),
        ({"triton": "3.60.0"}, "portable", "not known to compile on Triton 3.60"),
        ({"TRITON_INTERPRET": "1"}, "interpreter", "TRITON_INTERPRET is set"),
        ({"TRITON_INTERPRET": "1", "programs": []}, "interpreter", "TRITON_INTERPRET is set"),
        ({"card": "V100", "major": 7}, "pytorch", "V100 is older than Ampere"),
        ({"triton": "3.2.0"}, "pytorch", "Triton 3.2.0 is older than 3.3: install"),
        ({"card": "5090", "major": 12, "triton": "3.3.0"}, "pytorch", "too old for 5090: install 3.3.1 or"),
        ({"major": 12, "triton": "3.3.1"}, "portable", "not a Hopper GPU"),
        ({"major": 10, "triton": "3.3.0"}, "portable", "not a Hopper GPU"),
        ({"major": 10, "minor": 3, "triton": "3.3.1"}, "pytorch", "install 3.6 or newer"),
        ({"major": 12, "minor": 1, "triton": "3.5.1"}, "pytorch", "install 3.6 or newer"),
        ({"major": 12, "minor": 1, "triton": "3.7.0rc1"}, "portable", "not a Hopper GPU"),
        ({"major": 11, "triton": "3.6.0"}, "pytorch", "install 3.7 or newer"),
        ({"major": 13, "triton": "3.9.0"}, "pytorch", "install 3.10 or newer"),
        ({"major": 13, "triton": "3.10.0"}, "portable", "not a Hopper GPU"),
        ({"major": 11, "minor": 5, "hip": "6.4"}, "portable", "not a Hopper GPU"),
        ({"triton": None}, "pytorch", "Triton is not installed"),
        ({"triton": None, "TRITON_INTERPRET": "1"}, "pytorch", "Triton is not installed"),
        ({"programs": []}, "pytorch", "needs a C compiler"),
        ({"CC": "missing-cc"}, "pytorch", "needs a C compiler"),  # Triton would not try gcc then.
    ],
    ids=str,
)
def test_any_other_machine_takes_a_slower_path_for_a_reason(install, machine, family, reason):
    install(**machine)
    found = find_support(GPU)
    assert found.family == family
    assert reason in found.reason


@pytest.mark.parametrize(
    ("device", "interpret", "family"),
    [("cpu", "0", "pytorch"), ("cpu", "1", "interpreter"), ("mps", "1", "pytorch"), ("meta", "1", "pytorch")],
)
def test_only_the_interpreter_runs_kernels_off_a_gpu(install, device, interpret, family):
    install(TRITON_INTERPRET=interpret)
    assert find_support(torch.device(device)).family == family


@pytest.mark.parametrize(("release", "family"), [("3.6.0", "pytorch"), ("3.7.0", "hopper")])
def test_a_cached_driver_is_enough_only_where_kernels_need_no_compiler(install, release, family):
    install(triton=release, programs=[], start=lambda: None)
    assert find_support(GPU).family == family


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_compiler_without_pythons_headers_is_not_enough(install, monkeypatch, tmp_path):
    install(triton="3.6.0", start=lambda: None, programs=[], PATH=os.environ["PATH"])
    for name in ("CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sysconfig, "get_paths", lambda **_: {"include": str(tmp_path)})
    found = find_support(GPU)
    assert found.family == "pytorch" and "python3-dev" in found.reason


@pytest.mark.parametrize(
    "error", [AssertionError("libcuda.so cannot found!"), FileNotFoundError("/sbin/ldconfig")], ids=str
)
def test_a_driver_that_cannot_start_is_quoted_with_advice(install, error):
    install(start=mock.Mock(side_effect=error))
    found = find_support(GPU)
    assert found.family == "pytorch"
    assert "set TRITON_LIBCUDA_PATH" in found.reason and str(error) in found.reason


def test_a_cache_that_cannot_be_written_names_the_variable(install, tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder in it.
    install(TRITON_CACHE_DIR=str(tmp_path / "file" / "cache"), start=lambda: None)
    found = find_support(GPU)
    assert found.family == "pytorch" and "set TRITON_CACHE_DIR" in found.reason


def test_triton_is_asked_once_for_every_thread_and_gpu_and_no_file_is_left(install, tmp_path):
    install(triton="3.6.0", start=(start := mock.Mock(side_effect=lambda: time.sleep(0.05))))
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(find_support, [torch.device("cuda", index % 2) for index in range(4)])
    assert {each.family for each in found} == {"hopper"} and start.call_count == 1
    assert [path.name for path in (tmp_path / "cache").rglob("*")] == ["_"]


@pytest.mark.parametrize("name", ["build", "cache", "driver"])
def test_a_triton_that_cannot_be_asked_is_taken_to_start(install, name):
    install(triton="3.6.0")
    delattr(sys.modules["triton"].runtime, name)
    assert find_support(GPU).family == "hopper"


@pytest.mark.gpu
def test_the_installed_triton_can_be_asked_while_a_graph_is_captured(device, monkeypatch):
    from triton import runtime

    asked = mock.Mock(wraps=runtime.driver.active.get_current_target)
    monkeypatch.setattr(runtime.driver.active, "get_current_target", asked)
    x = torch.ones(1, device=device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
        assert triton_obstacle() == ""
    asked.assert_called_once()


def test_a_broken_triton_is_not_taken_for_a_missing_one(install, monkeypatch, tmp_path):
    install()
    (tmp_path / "triton.py").write_text("import something_that_triton_needs")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton")
    with pytest.raises(ModuleNotFoundError, match="something_that_triton_needs"):
        find_support(GPU)


def test_cpu_tensors_take_plain_pytorch(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    data = draw(SMALL, "cpu")
    with pytest.warns(RuntimeWarning, match="plain PyTorch, because the tensors are on cpu"):
        got = custom_kernel(data)
    assert got.is_contiguous()
    torch.testing.assert_close(got, ref_kernel(data), rtol=1e-4, atol=1e-4)  # too tight for float16 operands


def warnings_from(cases, device):
    """Our warnings during a call for each case."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")  # Python's default would hide a repeat.
        for case in cases:
            custom_kernel(draw(case, device))
    return [warning for warning in caught if "trimul" in str(warning.message)]


@pytest.mark.parametrize(
    ("name", "path"), [("pytorch", "plain PyTorch"), ("portable", "its portable kernels")]
)
def test_a_slower_path_warns_once(device, pretend, monkeypatch, name, path):
    pytest.importorskip("triton")
    monkeypatch.setattr(Launch, "run", lambda *tensors: None)
    pretend(name, "of this machine")
    (warning,) = warnings_from([SMALL, SMALL, Case(3, 1, 32, 16)], device)
    assert str(warning.message) == f"trimul is using {path}, because of this machine."
    assert warning.category is RuntimeWarning
    assert warning.filename == __file__


@pytest.mark.gpu
def test_an_h100_warns_only_of_a_shape_that_its_kernels_cannot_serve(device, use_family):
    use_family("hopper")
    assert warnings_from([Case(8, 1, 128)], device) == []
    (warning,) = warnings_from([SMALL, SMALL], device)
    assert "multiple of 64 up to 512, not 32" in str(warning.message)


@pytest.mark.parametrize("wanted", ["x", "weights"])
def test_gradients_are_right(device, wanted):
    x, mask, weights, _ = data = draw(SMALL, device)
    custom_kernel(data)  # Its plan must not be reused once gradients are wanted.
    leaves = [leaf.requires_grad_() for leaf in ([x] if wanted == "x" else weights.values())]
    with pytest.warns(RuntimeWarning, match="asked for gradients"):
        y = custom_kernel(data)
    exact = formula(x.double(), mask.double(), {name: weight.double() for name, weight in weights.items()})
    upstream = x.detach().flip(-1)
    got, want = (torch.autograd.grad((result * upstream).sum(), leaves) for result in (y, exact))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


def test_parameters_take_the_kernels_under_no_grad(device, family):
    _, _, weights, _ = data = draw(SMALL, device)
    want = ref_kernel(data)
    for weight in weights.values():
        weight.requires_grad_()
    with torch.no_grad():
        assert tolerance_used(custom_kernel(data), want) <= 0.5


# The lookup of a plan catches these two, so they are the likeliest to be swallowed.
@pytest.mark.parametrize("kind", [RuntimeError, ValueError])
def test_an_error_in_a_launch_is_raised_and_the_next_call_works(device, family, monkeypatch, kind):
    from trimul.kernels.pack import pack_kernel

    def fail(*arguments, **options):
        raise kind("the launch failed")

    data = draw(SMALL, device)
    with monkeypatch.context() as broken:
        broken.setattr(pack_kernel, "run", fail)
        for _ in range(2):  # on a new plan, and on a remembered one
            with pytest.raises(kind, match="the launch failed"):
                custom_kernel(data)
    assert tolerance_used(custom_kernel(data), ref_kernel(data)) <= 0.5


def test_importing_trimul_does_not_import_triton():
    pytest.importorskip("triton")
    # Some builds of torch import it themselves, which is not ours to prevent.
    run = run_python(
        "import sys, torch; before = set(sys.modules); import trimul; print(*set(sys.modules) - before)"
    )
    imported = run.stdout.split()
    assert support.__name__ in imported
    assert [name for name in imported if name.partition(".")[0] == "triton"] == []


def test_without_triton_a_call_is_right(device):
    run = run_python(
        "import sys; sys.modules['triton'] = None\n"
        "import reference, trimul\n"
        "from trimul.harness.cases import Case, draw\n"
        f"data = draw({SMALL!r}, {str(device)!r})\n"
        "print(reference.check_implementation(data, trimul.custom_kernel(data))[0])"
    )
    assert run.stdout.split() == ["True"]
    assert "plain PyTorch, because Triton is not installed" in run.stderr
