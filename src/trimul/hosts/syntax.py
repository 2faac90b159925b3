"""The syntax of a function that is running."""

import ast
import functools
import linecache
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple


class Function(NamedTuple):
    code: CodeType
    node: ast.FunctionDef
    parents: Mapping[ast.AST, ast.AST]

    @property
    def parameters(self) -> tuple[str, ...]:
        """The positional ones."""
        return self.code.co_varnames[: self.code.co_argcount]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Within the function, innermost first."""
        while (node := self.parents[node]) is not self.node:
            yield node

    def is_private(self, name: str) -> bool:
        """Whether it is a local variable that no other code can read."""
        code = self.code
        return name in code.co_varnames and name not in code.co_cellvars and "locals" not in code.co_names


def mentions(node: ast.AST, name: str) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name) and part.id == name]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


@functools.lru_cache(maxsize=256)
def function_of(code: CodeType) -> Function | None:
    """None unless its file still compiles to this very code. The file may have been edited, or be gone."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        compiled = compile(tree, code.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    if code not in nested_code(compiled):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first_line == code.co_firstlineno:
                parents = {child: part for part in ast.walk(node) for child in ast.iter_child_nodes(part)}
                return Function(code, node, parents)
    return None
