"""Write submission.py from the package, or with --check, fail if it is out of date.

Triton reads a kernel's source from its file, so the modules are joined as text, comments and all.
"""

import argparse
import ast
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUBMISSION = ROOT / "submission.py"
BANNED = "stream"
"""The leaderboard refuses a file that has these letters anywhere."""

MODULES = (
    *("problem", "naive", "support", "validate", "shortcuts", "launch", "tables", "tiles"),
    *("kernels/common", "kernels/pack", "kernels/project", "kernels/contract", "kernels/finish"),
    *("kernels/hopper/gluon", "kernels/hopper/arithmetic", "kernels/hopper/memory"),
    *("kernels/hopper/project", "kernels/hopper/finish"),
    *("forward", "plan", "route", "leaderboard"),
)
HEADER = '''\
#!POPCORN leaderboard trimul
#!POPCORN gpu H100
"""AlphaFold's triangle multiplicative update, for GPU MODE's `trimul` problem. MIT licence.

Generated from src/trimul by tools/bundle.py: edit the package, not this file.

`custom_kernel` is at the end, and `Forward` shows the passes: pack the weights, project, contract, finish.
"""
'''


def is_internal(node: ast.stmt) -> bool:
    """Whether a statement only ties the package's files together."""
    match node:
        case ast.ImportFrom(module=str(module)):
            return module.partition(".")[0] == "trimul"
        case ast.If(body=body, orelse=[]):
            return all(map(is_internal, body))
        case ast.Assign(targets=[ast.Name(id="__all__")]):
            return True
    return False


def defined_names(tree: ast.Module) -> list[str]:
    names = []
    for node in tree.body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.append(name)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                names.append(name)
    return names


def split_module(name: str, source: str) -> tuple[list[str], str]:
    """A module's outside imports, and the rest of it under a heading."""
    tree = ast.parse(source)
    # Gluon exists only in some Triton releases, so its imports stay where they are, under the guard.
    guarded = name.startswith("kernels/hopper/")
    hoisted = [
        node
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom)
        and not is_internal(node)
        and "gluon" not in ast.unparse(node)
    ]
    internal = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and is_internal(node)]
    dropped = {
        line
        for node in (tree.body[0], *hoisted, *internal)
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }
    body = "".join(line for number, line in enumerate(source.splitlines(True), 1) if number not in dropped)
    if guarded:
        body = "if has_gluon():\n" + textwrap.indent(body, "    ")
    about = "\n".join(f"# {line}".rstrip() for line in f"{ast.get_docstring(tree)}".splitlines())
    return [ast.unparse(node) for node in hoisted], f"\n\n# {f' {name}.py ':=^108}\n{about}\n\n{body}"


def ruff(text: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", str(SUBMISSION)]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def bundle(sources: dict[str, str]) -> str:
    counts = Counter(name for source in sources.values() for name in defined_names(ast.parse(source)))
    if clashes := sorted(name for name, count in counts.items() if count > 1 and name != "__all__"):
        raise ValueError(f"defined in more than one module: {', '.join(clashes)}")
    if offenders := [name for name, source in sources.items() if BANNED in source.lower()]:
        raise ValueError(f"the leaderboard refuses {BANNED!r}, which is in: {', '.join(offenders)}")
    parts = [split_module(name, source) for name, source in sources.items()]
    imports = sorted({line for lines, _ in parts for line in lines})
    text = HEADER + "\n" + "\n".join(imports) + "\n" + "".join(body for _, body in parts)
    return ruff(ruff(text, "check", "--select", "I", "--fix"), "format")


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
