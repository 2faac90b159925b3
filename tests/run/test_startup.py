"""The start-up file beside other launchers, import hooks and names.

torch, and the trimul that a job imports, are stand-ins of a few lines, so that each job starts at once.
"""

import os
import shutil
import sys
import textwrap
import venv
import zipfile

import pytest
from running import QUICKLY, trimul_run

from trimul.run import command

TORCH = """
from types import SimpleNamespace

hooks = []

class Module:
    def __setstate__(self, state):
        pass

    def add_module(self, name, child):
        for hook in hooks:
            hook(self, name, child)

module = SimpleNamespace(register_module_module_registration_hook=hooks.append)
nn = SimpleNamespace(Module=Module, modules=SimpleNamespace(module=module))
"""
LAYERS = """
from trimul.run.lines import keep_line, say

def meet(module, built):
    say("trimul: patched")
    keep_line("job", "")
"""
JOB = """
import torch

class Triangle(torch.nn.Module):
    pass

torch.nn.Module().add_module("layer", Triangle())
print("done")
"""
PATCHED = "trimul: patched\n"

OTHER_LAUNCHER = """
import os, sys
os.environ["PYTHONPATH"] = os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])
"""
EXECS = {
    "execl": "os.execl(sys.argv[1], *sys.argv[1:])",
    "execvpe": "os.execvpe(sys.argv[1], sys.argv[1:], os.environ)",
}
LIKE_OPENTELEMETRY = """
import os, sys
sys.instrumented = getattr(sys, "instrumented", 0) + 1
os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].replace(os.path.dirname(__file__) + os.pathsep, "")
"""
LIKE_DDTRACE = """
import os, sys
sys.instrumented = getattr(sys, "instrumented", 0) + 1
index = sys.path.index(os.path.dirname(__file__))
folder = sys.path.pop(index)
own = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = own
sys.path.insert(index, folder)
"""

WRAPT = "import wrapt; wrapt.register_post_import_hook(lambda _: print('hooked'), 'torch')"
FINDER = """
import importlib.util, sys

class Loader:
    def __init__(self, loader):
        self.create_module = loader.create_module
        self.loader = loader

    def exec_module(self, module):
        self.loader.exec_module(module)
        print("hooked")

class Finder:
    busy = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.busy:
            return None
        self.busy = True
        spec = importlib.util.find_spec(name)
        self.busy = False
        spec.loader = Loader(spec.loader)
        return spec

sys.meta_path.insert(0, Finder())
"""


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))


@pytest.fixture
def site(tmp_path):
    """The job's PYTHONPATH."""
    folder = tmp_path / "site"
    write(folder / "torch.py", TORCH)
    write(folder / "trimul" / "__init__.py", "")
    write(folder / "trimul" / "run" / "layers.py", LAYERS)
    shutil.copy(command.STARTUP.parent / "lines.py", folder / "trimul" / "run")
    return folder


@pytest.fixture
def python(tmp_path, site):
    """A function that runs Python under `trimul run`."""

    def run(*arguments, path=site, **options):
        return trimul_run(sys.executable, *arguments, cwd=tmp_path, variables={"PYTHONPATH": path}, **options)

    return run


def test_an_existing_sitecustomize_still_runs_and_nothing_heavy_is_imported(site, python):
    write(site / "sitecustomize.py", "print('theirs ran'); mark = 5")
    code = "import sys, sitecustomize; print(sitecustomize.mark, {'torch', 'trimul'} & set(sys.modules))"
    assert python("-c", code).stdout == "theirs ran\n5 set()\n"


def test_an_existing_sitecustomize_may_fail(site, python):
    write(site / "sitecustomize.py", "import torch; 1 / 0")
    said = python("-c", JOB).stderr
    assert "ZeroDivisionError" in said
    assert said.endswith(PATCHED)


@pytest.mark.parametrize("theirs", [LIKE_OPENTELEMETRY, LIKE_DDTRACE], ids=["opentelemetry", "ddtrace"])
@pytest.mark.parametrize("order", ["outside", *EXECS])
def test_another_launcher_works_in_either_order(tmp_path, python, theirs, order):
    write(tmp_path / "other" / "sitecustomize.py", theirs)
    write(tmp_path / "other" / "launch.py", OTHER_LAUNCHER + EXECS.get(order, EXECS["execl"]))
    other = (sys.executable, tmp_path / "other" / "launch.py")
    launcher = (*other, *QUICKLY) if order == "outside" else (*QUICKLY, *other)
    run = python("-c", f"{JOB}import sys; print(sys.instrumented)", launcher=launcher)
    assert (run.stdout, run.stderr) == ("done\n1\n", PATCHED)


@pytest.mark.parametrize("installations", [1, 2])
def test_given_twice_it_patches_once_and_says_nothing_else(tmp_path, python, installations):
    inner = command.__file__
    if installations == 2:
        package = shutil.copytree(command.STARTUP.parents[1], tmp_path / "other" / "trimul")
        inner = package / "run" / "command.py"
    assert python("-c", JOB, launcher=(*QUICKLY, sys.executable, inner)).stderr == PATCHED


@pytest.mark.parametrize("hook", [WRAPT, FINDER], ids=["wrapt", "find_spec"])
@pytest.mark.parametrize("installed", ["earlier", "later"])
def test_another_import_hook_runs_once_and_so_does_ours(site, python, hook, installed):
    if hook == WRAPT:
        pytest.importorskip("wrapt")
    if installed == "earlier":
        write(site / "sitecustomize.py", hook)
    run = python("-c", JOB if installed == "earlier" else hook + JOB)
    assert (run.stdout, run.stderr) == ("hooked\ndone\n", PATCHED)


def test_torch_keeps_its_own_loader_even_a_shared_one(tmp_path, site, python):
    with zipfile.ZipFile(tmp_path / "packages.zip", "w") as archive:
        archive.writestr("torch.py", TORCH)
    code = f"""import importlib.util; importlib.util.find_spec("torch"){JOB}
assert torch.__loader__ is torch.__spec__.loader
print(type(torch.__loader__).__name__, "exec_module" in vars(torch.__loader__))"""
    run = python("-c", code, path=os.pathsep.join([str(tmp_path / "packages.zip"), str(site)]))
    assert (run.stdout, run.stderr) == ("done\nzipimporter False\n", PATCHED)


@pytest.mark.parametrize("early", ["", "import cuequivariance_torch"], ids=["by the job", "at start-up"])
def test_cuequivariance_is_redirected_whenever_it_is_imported(site, python, early):
    package = site / "cuequivariance_torch"
    write(package / "__init__.py", "from .primitives.triangle import triangle_multiplicative_update")
    write(package / "primitives" / "triangle.py", "triangle_multiplicative_update = 'theirs'")
    write(site / "trimul" / "run" / "redirect.py", "redirected = 'ours, then {}'.format")
    write(site / "sitecustomize.py", early)
    code = "import cuequivariance_torch as cuet; print(cuet.triangle_multiplicative_update)"
    assert python("-c", code).stdout == "ours, then theirs\n"


def test_with_no_temporary_folder_the_job_is_patched_and_prints_its_line(tmp_path, python):
    code = f"""
import runpy, tempfile

def read_only(**_):
    raise OSError("Read-only file system")

tempfile.mkdtemp = read_only
runpy.run_path({command.__file__!r}, run_name="__main__")
"""
    run = python("-c", JOB, launcher=(sys.executable, "-I", "-S", "-c", code))
    assert (run.stdout, run.stderr) == ("done\n", PATCHED)
    assert os.listdir(tmp_path) == ["site"]


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("trimul.py", ["trimul.py"]),
        ("trimul.py", ["-m", "trimul"]),
        ("trimul.py", ["-c", "import trimul"]),
        ("trimul/__init__.py", ["-c", "import trimul"]),
    ],
)
def test_a_job_called_trimul_runs_once_and_is_told(tmp_path, python, file, arguments):
    write(tmp_path / file, JOB)
    run = python(*arguments)
    assert run.stdout == "done\n"
    (line,) = run.stderr.splitlines()
    assert line.startswith(f"trimul: nothing was patched, because {tmp_path / file} shadows the trimul")


def test_a_python_without_trimul_gets_one_line_and_runs_its_job(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    write(tmp_path / "torch.py", TORCH)
    python = tmp_path / "other" / "bin" / "python"
    run = trimul_run(python, "-c", JOB, cwd=tmp_path, variables={"PYTHONPATH": ""})
    assert run.stdout == "done\n"
    assert run.stderr == f"trimul: nothing was patched, because trimul is not installed in {python}\n"


@pytest.mark.parametrize(
    ("file", "source", "error"),
    [
        ("trimul/__init__.py", "1 / 0", "ZeroDivisionError"),
        ("trimul/run/layers.py", "def meet(module, built): 1 / 0", "ZeroDivisionError"),
        ("torch.py", TORCH + "del nn.modules", "AttributeError"),
    ],
    ids=["import", "meet", "another torch"],
)
def test_a_failure_to_patch_is_one_line_and_the_job_goes_on(site, python, file, source, error):
    write(site / file, source)
    run = python("-c", JOB + JOB)
    assert run.stdout == "done\ndone\n"
    (line,) = run.stderr.splitlines()
    assert line.startswith("trimul: ")
    assert error in line


@pytest.mark.parametrize("layers", [LAYERS, "1 / 0"], ids=["line", "complaint"])
def test_nothing_is_written_to_a_file_that_took_the_place_of_standard_error(tmp_path, site, python, layers):
    write(site / "trimul" / "run" / "layers.py", layers)
    code = f"result = open('result', 'w'); assert result.fileno() == 2{JOB}"
    python("-c", code, preexec_fn=lambda: os.close(2))
    assert (tmp_path / "result").read_text() == ""
