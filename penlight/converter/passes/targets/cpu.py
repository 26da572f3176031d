"""For `target="cpu"`."""

from penlight.converter.passes.targets import Fitting, delegates

FITTING = Fitting(early=delegates.CPU_RULES)
