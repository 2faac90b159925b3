"""Every Python 3 process under `trimul run` imports this as it starts, whatever its version and packages.

It waits for torch and for cuEquivariance, and imports trimul only once there is something to patch.
Nothing that it adds to a process may raise into the job.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # Importing typing would cost more than all the rest.
if TYPE_CHECKING:
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
FOLDER = os.environ.get("TRIMUL_RUN_FOLDER")  # It is empty in a job that has no temporary folder.
unusable = False
complained = False


def complain(text: str) -> None:
    """At most once in a process. This cannot use trimul.run.lines, which may be what is missing."""
    global complained
    if complained:
        return
    complained = True
    line = "trimul: " + " ".join(text.split()) + "\n"
    try:
        if FOLDER and os.access(FOLDER, os.W_OK):  # An empty file says that this process has spoken.
            open(os.path.join(FOLDER, str(os.getpid())), "w").close()
        if sys.__stderr__ is not None:
            os.write(2, line.encode(errors="replace"))
    except OSError:
        pass


def guarded(function: "Any", *arguments: "Any") -> None:
    try:
        function(*arguments)
    except Exception as error:
        complain("some layers may keep their own code, because patching raised " + repr(error))


def give_up(reason: str) -> None:
    global unusable
    unusable = True
    complain("nothing was patched, because " + reason)


def is_usable() -> bool:
    """Whether `import trimul` would find the package. It imports nothing: trimul.py may be the job itself."""
    if unusable:
        return False
    spec = importlib.util.find_spec("trimul")
    if spec is None or spec.origin is None:  # A bare folder of that name has no origin.
        give_up("trimul is not installed in " + sys.executable)
    elif not spec.submodule_search_locations or not is_the_package(os.path.dirname(spec.origin)):
        give_up(spec.origin + " shadows the trimul package. Give it another name")
    return not unusable


def is_the_package(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "run", "layers.py"))


def load(name: str) -> "Any":
    """One of trimul.run's modules. If this Python has none, it says so once and the job goes on."""
    try:
        return importlib.import_module("trimul.run." + name) if is_usable() else None
    except Exception as error:
        give_up("trimul cannot be imported (" + repr(error) + ") by " + sys.executable)
        return None


def meet(module: "Any", built: bool) -> None:
    if any("Tri" in kind.__name__ for kind in type(module).__mro__):
        layers = load("layers")
        if layers is not None:
            layers.meet(module, built)


def after_torch(torch: "Any") -> None:
    if not is_usable():  # It says so now, and not after the job has loaded its model.
        return
    set_state = torch.nn.Module.__setstate__

    def on_registration(parent: "Any", name: str, child: "Any") -> None:
        guarded(meet, parent, False)  # A layer that has no parent is seen only as it gets its own sublayers.
        guarded(meet, child, True)

    def __setstate__(module: "Any", state: "Any") -> None:
        set_state(module, state)
        guarded(meet, module, True)

    torch.nn.modules.module.register_module_module_registration_hook(on_registration)
    torch.nn.Module.__setstate__ = __setstate__  # Unpickling and copying register nothing.


def after_cuequivariance(triangle: "Any") -> None:
    """Its package takes the function from this module: usually after this, but before it in a .pth file."""
    name = "triangle_multiplicative_update"
    theirs = getattr(triangle, name, None)
    redirect = None if theirs is None else load("redirect")
    if redirect is None:
        return
    ours = redirect.redirected(theirs)
    for module in (triangle, sys.modules["cuequivariance_torch"]):
        if vars(module).get(name) is theirs:
            setattr(module, name, ours)


AWAITED = {"torch": after_torch, "cuequivariance_torch.primitives.triangle": after_cuequivariance}


def imported(name: str) -> None:
    if name in AWAITED and name in sys.modules:
        guarded(AWAITED.pop(name), sys.modules[name])


class WatchedLoader:
    """It wraps a loader and does not edit it, since a loader may be shared, or be another hook's proxy."""

    def __init__(self, name: str, loader: "Any") -> None:
        self.awaited = name
        self.wrapped = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "wrapped"), name)

    def exec_module(self, module: "Any") -> None:
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self.wrapped
        if getattr(module.__spec__, "loader", None) is self:
            module.__spec__.loader = self.wrapped
        self.wrapped.exec_module(module)
        imported(self.awaited)


class TrimulFinder:
    """It leaves the finding to the finders after it, and hears when an awaited module has run."""

    def __init__(self) -> None:
        self.asking = False  # A later finder may ask all of sys.meta_path, and so this one again.

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in AWAITED or self.asking or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        self.asking = True  # Python holds its import lock around a finder.
        try:
            spec = next(filter(None, specs), None)
        finally:
            self.asking = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = WatchedLoader(name, spec.loader)  # type: ignore[assignment]
        return spec


def move_to_the_front(environment: "Any") -> None:
    """Of its PYTHONPATH, if this folder is there at all."""
    path = environment.get("PYTHONPATH")
    entries = path.split(os.pathsep) if isinstance(path, str) else []
    if HERE in entries:
        entries.remove(HERE)
        environment["PYTHONPATH"] = os.pathsep.join([HERE, *entries])


def stay_first_across_exec() -> None:
    """opentelemetry-instrument puts its own sitecustomize first and execs, and that one runs no other.

    Every os.exec* function ends in one of these two.
    """
    plain_execv = os.execv
    plain_execve = os.execve

    def execv(path: "Any", argv: "Any") -> "Any":
        guarded(move_to_the_front, os.environ)
        return plain_execv(path, argv)

    def execve(path: "Any", argv: "Any", env: "Any") -> "Any":
        environment = dict(env)
        guarded(move_to_the_front, environment)
        return plain_execve(path, argv, environment)

    os.execv = execv
    os.execve = execve


def install() -> None:
    if any(type(finder).__name__ == TrimulFinder.__name__ for finder in sys.meta_path):
        return  # Another installation's `trimul run` has put its copy of this file on the path too.
    sys.meta_path.insert(0, TrimulFinder())
    stay_first_across_exec()
    for name in list(AWAITED):  # A .pth file or another sitecustomize may have imported them.
        imported(name)


def run_the_hidden_sitecustomize() -> None:
    """This folder is off the path meanwhile, or one that looks for another, as ddtrace's does, finds this."""
    places = [index for index, entry in enumerate(sys.path) if os.path.normpath(entry) == HERE]
    if not places:
        return
    for index in reversed(places):
        del sys.path[index]
    try:
        spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path[places[0] :])
        if spec is not None and spec.loader is not None:
            sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["sitecustomize"])
    finally:
        sys.path.insert(places[0], HERE)


if __name__ == "sitecustomize":
    try:
        run_the_hidden_sitecustomize()  # Python reports its errors, as it would without trimul.
    finally:
        if FOLDER is not None:
            guarded(install)  # Last, so as to come before any finder that the other has installed.
