"""Every Python process under `trimul run` imports this as it starts, whatever its version and packages.

It waits for torch and for cuEquivariance, and imports trimul only once there is something to patch.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # Importing typing would cost more than all the rest.
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.environ.get("TRIMUL_RUN_FOLDER")
unusable = False


def load(name: str) -> "Any":
    """One of trimul.run's modules. If this Python has none, it says so once and the job goes on."""
    global unusable
    if unusable:
        return None
    try:
        return importlib.import_module("trimul.run." + name)
    except Exception as error:
        unusable = True
        missing = isinstance(error, ImportError) and error.name == "trimul"
        why = "is not installed in" if missing else "cannot be imported (" + repr(error) + ") by"
        sys.stderr.write("trimul: nothing was patched, because trimul " + why + " " + sys.executable + "\n")
        if FOLDER and os.access(FOLDER, os.W_OK):  # An empty file says that this process has spoken.
            open(os.path.join(FOLDER, str(os.getpid())), "w").close()
        return None


def meet(module: "Any", built: bool) -> None:
    if any("Tri" in kind.__name__ for kind in type(module).__mro__):
        layers = load("layers")
        if layers is not None:
            layers.meet(module, built)


def after_torch(torch: "Any") -> None:
    if importlib.util.find_spec("trimul") is None:
        load("layers")  # It says so now, and not after the job has loaded its model.
        return
    set_state = torch.nn.Module.__setstate__

    def on_registration(parent: "Any", name: str, child: "Any") -> None:
        meet(parent, built=False)  # A layer that has no parent is seen only as it gets its own sublayers.
        meet(child, built=True)

    def __setstate__(module: "Any", state: "Any") -> None:
        set_state(module, state)
        meet(module, built=True)

    torch.nn.modules.module.register_module_module_registration_hook(on_registration)
    torch.nn.Module.__setstate__ = __setstate__  # Unpickling and copying register nothing.


def after_cuequivariance(triangle: "Any") -> None:
    """Its package takes the function from this module, and so has ours too."""
    redirect = load("redirect") if hasattr(triangle, "triangle_multiplicative_update") else None
    if redirect is not None:
        triangle.triangle_multiplicative_update = redirect.redirected(triangle.triangle_multiplicative_update)


AWAITED = {"torch": after_torch, "cuequivariance_torch.primitives.triangle": after_cuequivariance}


def imported(name: str) -> None:
    if name in AWAITED and name in sys.modules:
        AWAITED.pop(name)(sys.modules[name])


class Watcher:
    """A finder that leaves the finding to those after it, and hears when an awaited module has run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in AWAITED:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                execute(module)
                imported(module.__name__)

            spec.loader.exec_module = exec_module
        return spec


def run_the_hidden_sitecustomize() -> None:
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = sys.path[folders.index(os.path.dirname(os.path.abspath(__file__))) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    if FOLDER:
        sys.meta_path.insert(0, Watcher())
        for name in list(AWAITED):  # A .pth file may have imported them.
            imported(name)
    run_the_hidden_sitecustomize()
