"""Reading the source of a loop over layers: does anything but the next layer see a layer's output?"""

import ast
import functools
import inspect
import textwrap
from types import CodeType, FrameType

# What the rest of the loop may be made of: nothing that is called, and nothing that leaves it early.
_INERT = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Constant, ast.Tuple, ast.keyword, ast.expr_context),
    *(ast.IfExp, ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop),
    *(ast.If, ast.Assign, ast.Continue),
)


def _is_inert(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node) == "torch.rand([])"  # LayerDrop's draw
    is_stored_elsewhere = isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store)
    return isinstance(node, (*_INERT, ast.List)) and not is_stored_elsewhere


def _chained_name(node: ast.AST, layer: str) -> str | None:
    """The x of `x = layer(x, ...)` or of `x, ... = layer(x, ...)`."""
    match node:
        case ast.Assign(
            [ast.Name(x) | ast.Tuple([ast.Name(x), *_])], ast.Call(ast.Name(called), [ast.Name(given), *_])
        ):
            return x if (called, given) == (layer, x) else None
    return None


def _only_chains(loop: ast.For) -> bool:
    """It is `for layer in layers: x = layer(x, ...)`, perhaps with `enumerate`, and has no other use for x."""
    match loop:
        case ast.For(iter=ast.Call(func=ast.Name("enumerate"), args=[layers]), target=ast.Tuple([_, ast.Name(layer)])):
            pass
        case ast.For(iter=layers, target=ast.Name(layer)):
            pass
        case _:
            return False
    nodes = [node for each in (layers, *loop.body) for node in ast.walk(each)]
    chains = [(node, x) for node in nodes if isinstance(node, ast.Assign) and (x := _chained_name(node, layer))]
    if len(chains) != 1:
        return False
    ((chain, x),) = chains
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    layer_uses = names.count(layer) - sum(isinstance(n, ast.Attribute) and ast.unparse(n.value) == layer for n in nodes)
    return names.count(x) == 2 and layer_uses == 1 and all(node is chain.value or _is_inert(node) for node in nodes)


@functools.cache
def _chaining_lines(code: CodeType) -> frozenset[int]:
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return frozenset()
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For) and _only_chains(node)]
    return frozenset(max(first, 1) + loop.lineno - 1 for loop in loops)


def starts_a_chain(frame: FrameType) -> bool:
    """The frame is at the head of a loop that only hands each layer's output to the next."""
    return frame.f_lineno in _chaining_lines(frame.f_code)
