"""Integer formulas over named sizes, as plain JSON values.

A formula is an int, a size's name, or `[operator, operand, ...]`. Files store their shapes and conditions in
this form, so that running a model needs neither SymPy nor `eval`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Formula: TypeAlias = int | str | list[Any]

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "max": max,
    "min": min,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
}


def evaluate(
    formula: Formula, sizes: Mapping[str, Any], operators: Mapping[str, Callable[[Any, Any], Any]] = OPERATORS
) -> Any:
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str):
        return sizes[formula]
    name, *operands = formula
    return functools.reduce(operators[name], (evaluate(operand, sizes, operators) for operand in operands))


def names(formula: Formula) -> set[str]:
    if isinstance(formula, list):
        return set().union(*map(names, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def substitute(formula: Formula, sizes: Mapping[str, int]) -> Formula:
    """Fixes some of the sizes. The result is an int if none is left."""
    if names(formula) <= sizes.keys():
        return int(evaluate(formula, sizes))
    if isinstance(formula, list):
        return [formula[0], *(substitute(operand, sizes) for operand in formula[1:])]
    return formula


def holds(condition: Formula, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except ZeroDivisionError:
        return False


def _coefficients(formula: Formula) -> tuple[int, int] | None:
    """(scale, offset) of a formula in one size, if it is built from sums and products with numbers alone."""
    if not names(formula):
        return 0, evaluate(formula, {})
    if not isinstance(formula, list):
        return 1, 0
    if formula[0] not in ("+", "*"):
        return None
    scale, offset = (0, 0) if formula[0] == "+" else (0, 1)
    for operand in formula[1:]:
        if (part := _coefficients(operand)) is None:
            return None
        if formula[0] == "+":
            scale, offset = scale + part[0], offset + part[1]
        elif scale and part[0]:
            return None
        else:
            scale, offset = scale * part[1] + offset * part[0], offset * part[1]
    return scale, offset


def as_linear(formula: Formula) -> tuple[str, int, int] | None:
    """`(name, scale, offset)` if the formula is `scale * name + offset`, which can be solved for the name."""
    if len(found := names(formula)) != 1 or (line := _coefficients(formula)) is None or line[0] <= 0:
        return None
    return found.pop(), *line


def without_overflow(formula: Formula) -> Formula:
    """The same value for int32 arithmetic: in `n * 15999 // 44100`, no step grows much beyond n or the result."""
    if not isinstance(formula, list):
        return formula
    name, *operands = (formula[0], *map(without_overflow, formula[1:]))
    if name not in ("//", "%"):
        return [name, *operands]
    top, divisor = operands
    terms = top[1:] if isinstance(top, list) and top[0] == "+" else [top]
    if name == "%" and isinstance(divisor, int) and 0 < divisor < 1 << 15:
        terms = [_reduced_product(term, divisor) for term in terms]
        operands = [["+", *terms] if len(terms) > 1 else terms[0], divisor]
    parts = [_divided_product(term, divisor) for term in terms]
    if not any(parts):
        return [name, *operands]
    rest = [name, ["+", *(part[1] if part else term for part, term in zip(parts, terms, strict=True))], divisor]
    return rest if name == "%" else ["+", *(part[0] for part in parts if part), rest]


def _reduced_product(term: Formula, divisor: int) -> Formula:
    """A product of sizes with the same remainder."""
    if not isinstance(term, list) or term[0] != "*" or sum(not isinstance(n, int) for n in term[1:]) < 2:
        return term
    return functools.reduce(lambda a, b: ["%", ["*", a, b], divisor], (["%", n, divisor] for n in term[1:]))


def _divided_product(term: Formula, divisor: Formula) -> tuple[Formula, Formula] | None:
    """(quotient, remainder) of a size times a large number, by long multiplication. None for any other term."""
    if not isinstance(term, list) or term[0] != "*" or not isinstance(term[1], int):
        return None
    factor, size = abs(term[1]), ["*", *term[2:]] if term[1] > 0 else ["*", -1, *term[2:]]
    base = (1 << 30) // abs(divisor) if isinstance(divisor, int) else 8
    if factor <= (8 if isinstance(divisor, int) else 128) or base < 2:
        return None
    digits, left = [], factor
    while left:
        left, digit = divmod(left, base)
        digits.append(digit)
    small = ["%", size, divisor]
    step: Formula = ["*", digits.pop(), small]
    quotient: Formula = ["//", step, divisor]
    for digit in reversed(digits):
        step = ["+", ["*", base, ["%", step, divisor]], ["*", digit, small]]
        quotient = ["+", ["*", base, quotient], ["//", step, divisor]]
    return ["+", ["*", factor, ["//", size, divisor]], quotient], ["%", step, divisor]


def show(formula: Formula, nested: bool = False) -> str:
    if not isinstance(formula, list):
        return str(formula)
    name, *operands = formula
    if name in ("max", "min"):
        return f"{name}({', '.join(map(show, operands))})"
    text = f" {name} ".join(show(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text
