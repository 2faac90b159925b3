"""Write submission.py from the package, or with --check, fail if it is out of date.

Triton reads a kernel's source from its file, so the modules are joined as text, comments and all.
"""

import argparse
import ast
import re
import subprocess
import sys
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUBMISSION = ROOT / "submission.py"
BANNED = "stream"
"""The leaderboard refuses a file that has these letters anywhere."""

FRONT = ("custom_kernel", "plan_leaderboard", "passes")
"""These come first. Whatever they never reach is left out."""
MODULES = (
    "runtime/release",
    "problem/constants",
    "problem/weights",
    "kernels/common",
    "kernels/pack",
    "kernels/hopper/gluon",
    "kernels/hopper/memory",
    "kernels/hopper/arithmetic",
    "kernels/hopper/project",
    "kernels/hopper/contract",
    "kernels/hopper/tiles",
    "kernels/hopper/finish",
    "kernels/norms",
    "kernels/project",
    "kernels/contract",
    "kernels/finish",
    "runtime/support",
    "runtime/compat",
    "runtime/launch",
    "problem/sizes",
    "problem/tables",
    "problem/gemm",
    "kernels/configs",
    "kernels/rules/portable",
    "kernels/rules/interpreter",
    "kernels/rules/hopper",
    "kernels/rules/choose",
    "kernels/launches",
    "kernels/hopper/launches",
    "forward/passes",
    "forward/whole",
    "naive",
    "dispatch/pytorch",
    "dispatch/checks",
    "dispatch/decision",
    "dispatch/cache",
    "dispatch/plans",
    "leaderboard",
)
HEADER = '''\
#!POPCORN leaderboard trimul
#!POPCORN gpu H100
"""AlphaFold's triangle multiplicative update, for GPU MODE's `trimul` problem. MIT licence.

Generated from src/trimul by tools/bundle.py: edit the package, not this file. It has the entry point and the
passes, then the kernels, and then the code that checks a call, chooses its kernels and launches them.

Between calls it remembers plans: sizes, compiled kernels, and descriptors of a bounded number of addresses.
It keeps no memory, weights or results. Triton's own runner says where every launch goes.
"""
'''


def is_import(node: ast.AST, of: str = "") -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom) and of in ast.unparse(node)


def defined_name(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return ""


def annotations_in(root: ast.AST) -> list[ast.expr]:
    found = (getattr(node, field, None) for node in ast.walk(root) for field in ("annotation", "returns"))
    return [annotation for annotation in found if annotation]


def names_in(*roots: ast.AST) -> list[ast.Name]:
    return [node for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)]


def rewrite(source: str, changes: Iterable[tuple[ast.expr | ast.stmt, str]]) -> str:
    """Replace some expressions or statements, of which none is inside another."""
    text = source.encode()  # ast counts columns in bytes.
    starts = [0, *accumulate(map(len, text.splitlines(True)))]
    for node, new in sorted(
        changes, key=lambda change: (change[0].lineno, change[0].col_offset), reverse=True
    ):
        assert node.end_lineno and node.end_col_offset
        before = text[: starts[node.lineno - 1] + node.col_offset]
        text = before + new.encode() + text[starts[node.end_lineno - 1] + node.end_col_offset :]
    return text.decode()


def asks_gate_last(node: ast.If | ast.IfExp) -> bool:
    """Whether its condition can hold only if the gate comes last."""
    test = node.test
    terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    return any(isinstance(term, ast.Attribute) and term.attr == "gate_last" for term in terms)


def gating_first(source: str) -> str:
    """The leaderboard never gates last, so whatever follows from `if variant.gate_last` is left out."""
    changes: list[tuple[ast.expr | ast.stmt, str]] = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.IfExp) and asks_gate_last(node):
            changes.append((node, f"({ast.unparse(node.orelse)})"))
        elif isinstance(node, ast.If) and asks_gate_last(node):
            otherwise = "\n".join(map(ast.unparse, node.orelse))
            changes.append((node, textwrap.indent(otherwise, " " * node.col_offset).lstrip()))
    return re.sub(r"(?m)^ +\n", "", rewrite(source, changes))  # A statement that went left its indent.


def reached_names(nodes: Sequence[ast.stmt], classes: Collection[str]) -> set[str]:
    """From the front on. An annotation reaches no class, and a class reaches what is registered for it."""
    reached = set(FRONT)
    count = 0
    while count < len(reached):
        count = len(reached)
        for node in nodes:
            if reached & {defined_name(node), registered_for(node)}:
                hints = [name for name in names_in(*annotations_in(node)) if name.id in classes]
                reached |= {defined_name(node), *(name.id for name in names_in(node) if name not in hints)}
    return reached


def registered_for(node: ast.stmt) -> str | None:
    """The class for which a function is an implementation under `singledispatch`."""
    if isinstance(node, ast.FunctionDef) and any(
        ast.unparse(d).endswith(".register") for d in node.decorator_list
    ):
        return ast.unparse(annotations_in(node.args.args[0])[0])
    return None


def with_valid_annotations(text: str, absent: Collection[str], front: bool) -> str:
    """A class that is left out becomes `object`. At the front nothing is defined yet, so all are quoted."""
    annotations = annotations_in(ast.parse(text))
    if front:
        return rewrite(text, [(node, repr(ast.unparse(node))) for node in annotations])
    return rewrite(text, [(name, "object") for name in names_in(*annotations) if name.id in absent])


def statements(source: str) -> list[tuple[ast.stmt, str]]:
    """Each top-level statement with its comments and docstring, less its imports from the package."""
    tree, lines = ast.parse(source), source.splitlines(True)
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt) and is_import(node, "from trimul"):
            for line in range(node.lineno - 1, node.end_lineno or 0):
                lines[line] = ""
    found: list[tuple[ast.stmt, str]] = []
    for before, node in zip(tree.body, tree.body[1:], strict=False):
        text = "".join(lines[before.end_lineno : node.end_lineno])
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node, text = found[-1][0], found.pop()[1] + text
        found.append((node, text))
    return found


def ruff(text: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", str(SUBMISSION)]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def bundle(sources: dict[str, str], known: Iterable[str] = ()) -> str:
    """`known` is the source of other modules, whose classes these may name in annotations."""
    modules = {name: statements(gating_first(source)) for name, source in sources.items()}
    nodes = [node for module in modules.values() for node, _ in module]
    counts = Counter(filter(None, map(defined_name, nodes)))
    if clashes := sorted(name for name, count in counts.items() if count > 1):
        raise ValueError(f"defined in more than one module: {', '.join(clashes)}")
    if offenders := [name for name, source in sources.items() if BANNED in source.lower()]:
        raise ValueError(f"the leaderboard refuses {BANNED!r}, which is in: {', '.join(offenders)}")
    others = [node for source in known for node in ast.parse(source).body]
    classes = {node.name for node in nodes + others if isinstance(node, ast.ClassDef)}
    reached = reached_names(nodes, classes)

    imports = set()
    front = {}
    rest = ""
    guarded = False
    for name, module in modules.items():
        body = ""
        for node, text in module:
            if is_import(node) and not is_import(node, "triton.experimental"):
                imports.add(text.strip() + "\n")
            elif defined_name(node) in FRONT:
                front[defined_name(node)] = with_valid_annotations(text, classes - reached, front=True)
            elif not defined_name(node) or defined_name(node) in reached:
                body += with_valid_annotations(text, classes - reached, front=False)
        about = f"==== {name}.py: {ast.get_docstring(ast.parse(sources[name]))}"
        section = textwrap.indent(about, "# ", lambda line: True) + "\n" + body.lstrip()
        hopper = name.startswith("kernels/hopper/")
        if hopper:  # Gluon exists only in some Triton releases.
            section = ("" if guarded else "if has_gluon():\n") + textwrap.indent(section, "    ")
        rest += f"\n\n{section}"
        guarded = hopper
    text = "\n".join([HEADER, "".join(sorted(imports)), *(front[name] for name in FRONT), rest])
    return ruff(ruff(text, "check", "--select", "I,F401,UP034", "--fix"), "format")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if it is out of date")
    checking = parser.parse_args().check
    package = ROOT / "src" / "trimul"
    sources = {name: (package / f"{name}.py").read_text("utf-8") for name in MODULES}
    text = bundle(sources, known=[path.read_text("utf-8") for path in package.rglob("*.py")])
    if not checking:
        SUBMISSION.write_text(text, "utf-8")
    elif not SUBMISSION.exists() or SUBMISSION.read_text("utf-8") != text:
        print("submission.py is out of date: run python tools/bundle.py", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
