"""Linear rules between columns, such as ``amount <= 500 * months``. They are parsed, never run."""

import ast
import math
import re
from dataclasses import dataclass
from typing import NoReturn

from fw_plugins.errors import InputError

# A sum of terms: each column's coefficient by its name, and the constant under None.
Sum = dict[str | None, float]
# Python's parser gives up on sums that are somewhat longer.
MOST_TERMS = 2000


@dataclass(frozen=True)
class LinearRule:
    """The condition that a weighted sum of columns is at most a limit, or equal to it.

    Attributes:
        text: The rule as the user wrote it.
        coefficients: Each column's weight, by its name.
        limit: The limit.
        is_equality: The sum must equal the limit.
        is_strict: The sum must stay below the limit.
    """

    text: str
    coefficients: dict[str, float]
    limit: float
    is_equality: bool = False
    is_strict: bool = False


def parse_rules(text: str) -> list[LinearRule]:
    """Return a rule for each comparison in a text such as ``0 <= debt - paid <= 2 * `net pay```.

    Raises:
        InputError: If the text is anything but a comparison of sums of columns times numbers.
    """
    quoted: dict[str, str] = {}

    def placeholder(match: re.Match[str]) -> str:
        quoted[name := f"_quoted_{len(quoted)}_"] = match[1]
        return name

    plain = re.sub(r"`([^`]*)`", placeholder, text).replace("≤", "<=").replace("≥", ">=")
    if len(re.findall(r"[-+]", plain)) > MOST_TERMS:
        _refuse(text, f"has more than {MOST_TERMS:,} terms")
    try:
        tree = ast.parse(re.sub(r"(?<![<>=!])=(?!=)", "==", plain).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        _refuse(text, "cannot be read")
    if not isinstance(tree, ast.Compare):
        _refuse(text, "is no comparison")

    try:
        sides = [_sum_of(side, text, quoted) for side in (tree.left, *tree.comparators)]
    except OverflowError:
        _refuse(text, "has a number beyond 1e308")
    except RecursionError:
        _refuse(text, "is nested too deeply")
    rules = []
    for operator, left, right in zip(tree.ops, sides, sides[1:], strict=False):
        if not isinstance(operator, ast.LtE | ast.Lt | ast.GtE | ast.Gt | ast.Eq):
            _refuse(text, "must compare by <=, <, ==, > or >=")
        lower, higher = (right, left) if isinstance(operator, ast.GtE | ast.Gt) else (left, right)
        terms = _added(lower, _scaled(higher, -1))
        coefficients = {name: size for name, size in terms.items() if name is not None and size}
        if not coefficients or not all(map(math.isfinite, terms.values())):
            _refuse(text, "names no column" if not coefficients else "has an infinite number")
        is_equality, is_strict = isinstance(operator, ast.Eq), isinstance(operator, ast.Lt | ast.Gt)
        rules.append(LinearRule(text, coefficients, -terms.get(None, 0.0), is_equality, is_strict))
    return rules


def _sum_of(node: ast.expr, text: str, quoted: dict[str, str]) -> Sum:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return {None: float(node.value)}
    if isinstance(node, ast.Name):
        return {quoted.get(node.id, node.id): 1.0}
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.UAdd | ast.USub):
        sign = -1 if isinstance(node.op, ast.USub) else 1
        return _scaled(_sum_of(node.operand, text, quoted), sign)
    if _is_sum(node):
        terms: list[Sum] = []
        while isinstance(node, ast.BinOp) and _is_sum(node):  # a long sum nests to the left
            sign = -1 if isinstance(node.op, ast.Sub) else 1
            terms.append(_scaled(_sum_of(node.right, text, quoted), sign))
            node = node.left
        return _added(_sum_of(node, text, quoted), *reversed(terms))
    if isinstance(node, ast.BinOp):
        left, right = _sum_of(node.left, text, quoted), _sum_of(node.right, text, quoted)
        if isinstance(node.op, ast.Mult) and set(left) == {None}:
            return _scaled(right, left[None])
        if isinstance(node.op, ast.Mult) and set(right) == {None}:
            return _scaled(left, right[None])
        if isinstance(node.op, ast.Div) and set(right) == {None} and right[None]:
            return {name: size / right[None] for name, size in left.items()}
    return _refuse(text, "is not linear")


def _is_sum(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


def _added(*sums: Sum) -> Sum:
    total: Sum = {}
    for name, size in (term for terms in sums for term in terms.items()):
        total[name] = total.get(name, 0.0) + size
    return total


def _scaled(terms: Sum, factor: float) -> Sum:
    return {name: size * factor for name, size in terms.items()}


def _refuse(text: str, fault: str) -> NoReturn:
    raise InputError(
        f"The rule {text!r:.200} {fault}. Compare sums of columns times numbers, as in "
        "'amount <= 500 * months', and put a name with spaces or signs between backticks."
    ) from None
