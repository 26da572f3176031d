"""The passes over the kernel graph, and their order."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

from penlight.converter.passes import (
    activations,
    algebra,
    enlarging,
    fusion,
    limits,
    movement,
    products,
    spelling,
    volumes,
    winograd,
)
from penlight.converter.passes.demand import compute_only_what_is_kept
from penlight.converter.passes.layout import choose_layouts
from penlight.converter.passes.rewrite import Pass, Rules, rewrite
from penlight.converter.passes.targets import delegates, fitting_for
from penlight.targets.target import Target

SIMPLIFY = algebra.RULES + movement.RULES


def optimizations(quantizing: bool = False, pinned: Collection[str] = ()) -> Iterator[tuple[str, Pass]]:
    """These keep every kernel general: any rank, any dtype. Nothing is folded into weights of a `pinned` origin."""

    def applying(rules: Rules) -> Pass:
        return functools.partial(rewrite, rules=rules, pinned=pinned)

    # A norm's gain has outliers, which would cost the rows of a quantized weight their precision.
    norms = Rules() if quantizing else products.NORMS
    yield "simplify", applying(activations.RULES + SIMPLIFY + products.RULES)
    yield "compute only what is kept", compute_only_what_is_kept
    yield "choose layouts", choose_layouts
    yield "fuse", applying(SIMPLIFY + fusion.RULES + products.RULES + norms)
    yield "reorder layers", applying(products.AFTER_FUSION + fusion.RULES)


def legalizations(target: Target, for_speed: bool = False) -> Iterator[tuple[str, Pass]]:
    """These leave only what the builtins of the target can run."""
    fitting = fitting_for(target)
    yield from fitting.first
    if for_speed:
        yield "trade size for time", functools.partial(rewrite, rules=volumes.RULES + winograd.RULES + enlarging.RULES)
    yield "suit delegates", functools.partial(rewrite, rules=delegates.RULES + fitting.early)
    yield "fit limits", functools.partial(limits.fit_limits, max_rank=target.max_rank)
    # Fitting ranks may have added broadcasts.
    yield "choose spellings", functools.partial(rewrite, rules=delegates.RULES + spelling.RULES + fitting.late)
    yield from fitting.last
