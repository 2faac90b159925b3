"""What pip builds and installs. Nothing is downloaded: torch, Triton and hatchling are the ones at hand."""

import email
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from host_helpers import STAND_INS
from outside import ROOT, run_outside
from packaging.requirements import Requirement

pytest.importorskip("hatchling", reason="the build backend, hatchling, is not installed")
pytest.importorskip("pip")
pytestmark = pytest.mark.xdist_group("packaging")  # They share one wheel.

OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run_outside(folder, "-m", "pip", "wheel", *OFFLINE, ROOT)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture
def git_url(tmp_path):
    """A repository of the working tree, since the checkout may have changes or no history."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        subprocess.run([*git, *arguments], cwd=repository, check=True)
    return f"git+{repository.as_uri()}"


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src" / "trimul").rglob("*.py")}
    assert files == modules | {"trimul/py.typed", "trimul_command.py"}


def test_the_wheel_accepts_what_protenix_pins_and_never_replaces_torchs_triton(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    requirements = list(map(Requirement, lines))
    linux = {"sys_platform": "linux", "extra": ""}
    needed = {r.name: r.specifier for r in requirements if r.marker is None or r.marker.evaluate(linux)}
    assert set(needed) == {"torch", "numpy"}
    assert "2.7.1" in needed["torch"]
    assert not [r for r in requirements if "triton" in r.name]  # Nor does any extra.


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_installed_outside_the_checkout_it_runs(request, tmp_path, source):
    site = tmp_path / "site"
    run_outside(tmp_path, "-m", "pip", "install", *OFFLINE, "--target", site, request.getfixturevalue(source))
    # Python looks in the working folder first, and names each file that it loads when asked to be verbose.
    run = run_outside(site, "-v", "-m", "trimul")
    assert "masked: correct" in run.stdout
    assert str(site / "trimul" / "leaderboard.py") in run.stderr
    assert str(ROOT / "src" / "trimul") not in run.stderr

    job = "import openfold.model.triangular_multiplicative_update as m; m.TriangleMultiplicativeUpdate(8, 8)"
    path = os.pathsep.join(map(str, (site, STAND_INS / "openfold2")))
    job += "; import trimul; print(trimul.__file__)"
    run = run_outside(tmp_path, site / "bin" / "trimul", "run", sys.executable, "-c", job, PYTHONPATH=path)
    assert run.stdout == f"{site / 'trimul' / '__init__.py'}\n"
    assert run.stderr.endswith("trimul: 1 layer patched; 1 not called\n")
