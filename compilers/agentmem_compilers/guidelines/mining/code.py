"""An agent that acts by writing Python often writes just one call, which is then mined as a call of that function."""

import ast
import warnings
from contextlib import suppress

_MAX_CODE = 2000


def single_call(code: str) -> tuple[str, dict[str, object]] | None:
    """The function's name and its keyword arguments, or None if the code does more than call it and keep the result."""
    if len(code) > _MAX_CODE:
        return None
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        match ast.parse(code.strip()).body:
            case [ast.Expr(ast.Call(ast.Name("print"), [call], []))] | [ast.Expr(call)] | [ast.Assign(_, call)]:
                if isinstance(call, ast.Call) and not call.args:
                    return ast.unparse(call.func), {word.arg or "**": _value(word.value) for word in call.keywords}
    return None


def _value(node: ast.expr) -> object:
    """A string, a number or a truth value as itself, and anything else as its source."""
    is_plain = isinstance(node, ast.Constant) and isinstance(node.value, str | int | float)
    return ast.literal_eval(node) if is_plain else ast.unparse(node)
