"""The package's shape, read from its source."""

import ast
import graphlib

import pytest
from outside import ROOT

PACKAGE = ROOT / "src" / "trimul"
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in PACKAGE.rglob("*.py")
}
NAMED_TUPLE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
TRITON_INTERNALS = ("triton.backends", "triton.compiler", "triton.runtime")
HOSTS_OWN = {"_outgoing", "_kernel_backend", "_hf_hook"}  # OpenFold's, esm's and accelerate's


def imported(tree):
    """The dotted name of everything imported, within functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_names(tree):
    """trimul has no attribute of its own that starts with one underscore, so any such is another's."""
    names = list(imported(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                names += [name, *([ast.unparse(node)] if ast.unparse(node) in TRITON_INTERNALS else [])]
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_]):
                names.append(name)

    def is_private(part):
        return part.startswith("_") and not part.startswith("__") and part not in NAMED_TUPLE | HOSTS_OWN

    return [n for n in names if n.startswith(TRITON_INTERNALS) or any(map(is_private, n.split(".")))]


def test_the_top_level_has_at_most_ten_modules():
    assert 0 < len(list(PACKAGE.glob("*.py"))) <= 10


def test_there_is_no_import_cycle():
    graph = {
        module: {name if name in TREES else name.rpartition(".")[0] for name in imported(tree)} & TREES.keys()
        for module, tree in TREES.items()
    }
    assert "trimul.dispatch.cache" in graph["trimul.leaderboard"]
    graphlib.TopologicalSorter(graph).prepare()  # Its error names the cycle.


def test_private_names_of_torch_and_triton_are_all_in_one_module():
    found = {module: names for module, tree in TREES.items() if (names := private_names(tree))}
    assert "trimul.runtime.compat" in found
    assert {module: found[module] for module in found if module != "trimul.runtime.compat"} == {}


@pytest.mark.parametrize(
    "code",
    [
        "torch._C",
        "x._is_zerotensor()",
        "getattr(x, '_version')",
        "import torch._dynamo",
        "from torch import _inductor",
        "from triton.compiler import CompiledKernel",
        "triton.runtime.driver",
    ],
)
def test_a_private_name_would_be_found(code):
    assert private_names(ast.parse(code))
