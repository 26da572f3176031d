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


def as_linear(formula: Formula) -> tuple[str, int, int] | None:
    """`(name, scale, offset)` if the formula is `scale * name + offset`, which can be solved for the name."""
    if len(found := names(formula)) != 1:
        return None
    name = found.pop()
    offset = evaluate(formula, {name: 0})
    scale = evaluate(formula, {name: 1}) - offset
    if scale > 0 and all(evaluate(formula, {name: n}) == scale * n + offset for n in (2, 7, 1009)):
        return name, scale, offset
    return None


def show(formula: Formula, nested: bool = False) -> str:
    if not isinstance(formula, list):
        return str(formula)
    name, *operands = formula
    if name in ("max", "min"):
        return f"{name}({', '.join(map(show, operands))})"
    text = f" {name} ".join(show(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text
