"""Where a block's code takes a layer's update, read from its syntax.

The update can wait for its sum only if nothing else sees it, and nothing can change x or a weight meanwhile.
So its route may hold only products, helpers such as a dropout module, and one variable that the next
statement uses up. Whatever is not recognised here ends the route, and the block gets the real update.
"""

import ast
import functools
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Literal, NamedTuple

from trimul.hosts.deferred import DESCRIPTIONS
from trimul.hosts.syntax import Function, function_of, mentions


class Reference(NamedTuple):
    """`self.name`, or the global `name`."""

    name: str
    of_self: bool


class HelperCall(NamedTuple):
    helper: Reference
    update: int  # its position among the arguments
    x: int | None


Hop = HelperCall | Literal["added", "returned"]


class Site(NamedTuple):
    """A call `self.layer(x, ...)`, and what then becomes of its result."""

    layer: str
    route: tuple[Hop, ...]


class Helper(NamedTuple):
    """A function that only multiplies the update, adds it and returns it."""

    adds: bool  # on every path
    switches: tuple[Reference, ...]  # These must be off: each guards a branch that does something else.


@functools.lru_cache(maxsize=1024)
def sites_at(code: CodeType, line: int, of_layer: bool) -> tuple[Site, ...]:
    """For the call of a patched layer, or else of a module that returns such a layer's result."""
    if (function := function_of(code)) is None:
        return ()
    sites = []
    for node in ast.walk(function.node):
        if not (isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or 0)):
            continue
        if (layer := reference_to(node.func, function)) and layer.of_self:
            match node.args:
                case [ast.Name(id=x), *_]:
                    route = tuple(follow(function, node, x, off=in_place_flags(node) if of_layer else ()))
                case _:
                    route = ()
            sites.append(Site(layer.name, route))
    return tuple(sites) if any(site.route for site in sites) else ()


def reference_to(node: ast.AST, function: Function) -> Reference | None:
    code = function.code
    match node:
        case ast.Attribute(ast.Name(id=owner), name) if (owner,) == function.parameters[:1]:
            return Reference(name, of_self=True)
        case ast.Name(id=name) if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            return Reference(name, of_self=False)
    return None


def in_place_flags(call: ast.Call) -> list[str]:
    """The variable that is passed as `inplace_safe` is false, or the layer would not put its work off."""
    values = (keyword.value for keyword in call.keywords if keyword.arg == "inplace_safe")
    return [value.id for value in values if isinstance(value, ast.Name)]


def is_inert(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Constant) or (
        isinstance(node, ast.Attribute) and is_inert(node.value)
    )


def follow(function: Function, node: ast.AST, x: str, off: Collection[str]) -> Iterator[Hop]:
    """The route of an expression's value, as far as it is recognised."""
    parent = function.parents[node]
    match parent:
        case ast.BinOp(left, ast.Add(), right) if is_inert(right if node is left else left):
            yield "added"
        case ast.BinOp(left, ast.Mult(), right) if is_inert(right if node is left else left):
            yield from follow(function, parent, x, off)
        case ast.Call() if call := helper_call(function, parent, node, x):
            yield call
            yield from follow(function, parent, x, off)
        case ast.Assign([ast.Name(id=name)]) if use := only_use(function, parent, name, off):
            yield from follow(function, use, x, off)
        case ast.Return() if has_no_context(function, parent):
            yield "returned"


def has_no_context(function: Function, statement: ast.AST) -> bool:
    """Whether it lies in no `with`, `try` or loop."""
    return all(isinstance(ancestor, ast.If) for ancestor in function.ancestors(statement))


def helper_call(function: Function, call: ast.Call, update: ast.AST, x: str) -> HelperCall | None:
    helper = reference_to(call.func, function)
    others = [argument for argument in call.args if argument is not update]
    others += [keyword.value for keyword in call.keywords]
    if helper is None or not isinstance(update, ast.expr) or not all(map(is_inert, others)):
        return None
    places = [index for index, argument in enumerate(call.args) if ast.unparse(argument) == x]
    if len(places) > 1 or sum(len(mentions(other, x)) for other in others) > len(places):
        return None
    return HelperCall(helper, call.args.index(update), x=places[0] if places else None)


def statements_after(function: Function, statement: ast.stmt, off: Collection[str]) -> list[ast.stmt]:
    fields = (field for _, field in ast.iter_fields(function.parents[statement]))
    siblings = next(field for field in fields if isinstance(field, list) and statement in field)
    match later := siblings[siblings.index(statement) + 1 :]:
        case [ast.If(ast.UnaryOp(ast.Not(), ast.Name(id=flag)), body), *rest] if flag in off:
            return [*body, *rest]
    return later


def only_use(function: Function, assignment: ast.Assign, name: str, off: Collection[str]) -> ast.Name | None:
    """The variable's one use, if the next statement does nothing before it and the variable then ends.

    It must end at once, since it keeps the old x alive.
    """
    if not function.is_private(name) or any(isinstance(a, ast.Try) for a in function.ancestors(assignment)):
        return None
    match statements_after(function, assignment, off):
        case [ast.Return() as statement, *_]:
            pass
        case [ast.Assign() as statement, ast.Delete([ast.Name(id=deleted)]), *_] if deleted == name:
            pass
        case [ast.Assign() as statement, ast.Return(ast.Name(id=returned)), *_] if returned != name:
            pass
        case _:
            return None
    uses = mentions(statement, name)
    if len(uses) != 1 or not isinstance(uses[0].ctx, ast.Load):
        return None
    calls = {node for node in ast.walk(statement) if isinstance(node, ast.Call)}
    return uses[0] if calls <= set(function.ancestors(uses[0])) else None


@functools.lru_cache(maxsize=1024)
def read_helper(code: CodeType, update_at: int, x_at: int | None) -> Helper | None:
    """For a call with the update, and perhaps x, at these positions. None if it does something else."""
    function = function_of(code)
    if function is None or max(update_at, x_at or 0) >= len(function.parameters):
        return None
    update = function.parameters[update_at]
    names = [update] if x_at is None else [update, function.parameters[x_at]]
    if not all(map(function.is_private, names)):
        return None
    switched: dict[ast.AST, Reference] = {}  # by the statement that each guards
    for use in (use for name in names for use in mentions(function.node, name)):
        if not is_harmless(function, use, update):
            if not (guard := guard_of(function, use)):
                return None
            switched |= guard
    returns = [node for node in ast.walk(function.node) if isinstance(node, ast.Return)]
    taken = [node for node in returns if switched.keys().isdisjoint((node, *function.ancestors(node)))]
    adds = all(isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Add) for node in taken)
    return Helper(adds, tuple(set(switched.values())))


def is_harmless(function: Function, use: ast.Name, update: str) -> bool:
    """Whether this use of the update, or of x, describes it or takes it straight to the result."""
    if not isinstance(use.ctx, ast.Load):
        return not isinstance(function.parents[use], ast.AugAssign)
    for ancestor in function.ancestors(use):
        match ancestor:
            case ast.BinOp(op=ast.Add()):
                continue
            case ast.BinOp(op=ast.Mult()) if use.id == update:
                continue
            case ast.Attribute(value, name) if value is use:
                return name in DESCRIPTIONS
            case ast.Return():
                return has_no_context(function, ancestor)
            case ast.Assign([ast.Name(id=name)]):
                return name == use.id == update and has_no_context(function, ancestor)
        break
    return False


def guard_of(function: Function, node: ast.AST) -> dict[ast.AST, Reference]:
    """A statement around the node that runs only `if switch` or `if switch and ...`, with that switch."""
    for statement in function.ancestors(node):
        branch = function.parents[statement]
        if isinstance(branch, ast.If) and statement in branch.body and comes_first(function, branch):
            test = branch.test
            first = test.values[0] if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else test
            if switch := reference_to(first, function):
                return {statement: switch}
    return {}


def comes_first(function: Function, branch: ast.If) -> bool:
    """Whether nothing before it can set its switch, which is read before the helper is called."""
    earlier = (node for statement in function.node.body for node in ast.walk(statement))
    return not any(
        isinstance(node, ast.Call | ast.Assign) and node.lineno < branch.lineno for node in earlier
    )
