"""LiteRT's interpreter, with XNNPACK and the built-in kernels."""

from penlight.targets.target import Target

TARGET = Target("cpu", "The CPU", keeps_nan=True)
