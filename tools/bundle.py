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
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUBMISSION = ROOT / "submission.py"
BANNED = "stream"
"""The leaderboard refuses a file that has these letters anywhere."""

OPENING = ("custom_kernel", "plan_leaderboard", "passes")
"""These come first, so they quote their annotations. Whatever they never reach is left out."""
MODULES = (
    "runtime/release", "problem/constants", "problem/weights", "kernels/common", "kernels/pack",
    "kernels/hopper/gluon", "kernels/hopper/memory", "kernels/hopper/arithmetic", "kernels/hopper/project",
    "kernels/hopper/contract", "kernels/hopper/tiles", "kernels/hopper/finish",
    "kernels/project", "kernels/contract", "kernels/finish",
    "runtime/support", "runtime/compat", "runtime/launch", "problem/sizes", "problem/tables", "problem/gemm",
    "kernels/configs", "kernels/heuristics", "kernels/launches", "kernels/hopper/launches",
    "forward/passes", "forward/whole", "naive", "dispatch/pytorch", "dispatch/checks", "dispatch/decision",
    "dispatch/cache", "dispatch/plans", "leaderboard",
)  # fmt: skip
FOR_MYPY = re.compile(r"(?<=\w): (?:[tg]l\.(?:tensor|tuple|shared_memory_descriptor)|TMA)(?=[,)]| =)")
"""Annotations in kernels that Triton ignores. The upload reads better without them."""
COLLAPSE = "format.skip-magic-trailing-comma = true"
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


def reached_names(nodes: Sequence[ast.stmt]) -> set[str]:
    """From the opening on. A function that registers itself with another is reached with that one."""

    def names_in(*roots: ast.AST) -> set[str]:
        return {node.id for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)}

    reached, count = set(OPENING), 0
    while count < (count := len(reached)):
        for node in nodes:
            decorators = getattr(node, "decorator_list", ())
            registries = names_in(*(d for d in decorators if ast.unparse(d).endswith(".register")))
            if reached & {defined_name(node), *registries}:
                reached |= {defined_name(node), *names_in(node)}
    return reached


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


def bundle(sources: dict[str, str]) -> str:
    modules = {name: statements(source) for name, source in sources.items()}
    nodes = [node for module in modules.values() for node, _ in module]
    if clashes := sorted(
        name for name, count in Counter(map(defined_name, nodes)).items() if name and count > 1
    ):
        raise ValueError(f"defined in more than one module: {', '.join(clashes)}")
    if offenders := [name for name, source in sources.items() if BANNED in source.lower()]:
        raise ValueError(f"the leaderboard refuses {BANNED!r}, which is in: {', '.join(offenders)}")

    imports, opening, rest, reached = set(), {}, "", reached_names(nodes)
    guarded = False
    for name, module in modules.items():
        body = ""
        for node, text in module:
            if is_import(node) and not is_import(node, "triton.experimental"):
                imports.add(text.strip() + "\n")
            elif defined_name(node) in OPENING:
                opening[defined_name(node)] = text
            elif not defined_name(node) or defined_name(node) in reached:
                body += FOR_MYPY.sub("", text)
        about = f"==== {name}.py: {ast.get_docstring(ast.parse(sources[name]))}"
        section = textwrap.indent(about, "# ", lambda line: True) + "\n" + body.lstrip()
        if hopper := name.startswith("kernels/hopper/"):  # Gluon exists only in some Triton releases.
            section = "if has_gluon():\n" * (not guarded) + textwrap.indent(section, "    ")
        rest, guarded = f"{rest}\n\n{section}", hopper
    text = "\n".join([HEADER, "".join(sorted(imports)), *map(opening.__getitem__, OPENING), rest])
    return ruff(ruff(text, "check", "--select", "I,F401", "--fix"), "format", "--config", COLLAPSE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if it is out of date")
    checking = parser.parse_args().check
    text = bundle({name: (ROOT / "src" / "trimul" / f"{name}.py").read_text("utf-8") for name in MODULES})
    if not checking:
        SUBMISSION.write_text(text, "utf-8")
    elif not SUBMISSION.exists() or SUBMISSION.read_text("utf-8") != text:
        print("submission.py is out of date: run python tools/bundle.py", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
