"""The JAX bridge: a lowering written in JAX is traced, and each of its primitives is spelled in kernels.

JAX's own StableHLO never reaches the converter, which mistranslates some of it (remainder, cbrt, scatter, uneven
transposed convolutions). This way a user's op also gets our passes, dynamic shapes and refusals by name.
"""

from penlight.converter.bridge import elementwise, movement, windows
from penlight.converter.bridge.tracing import PRIMITIVES, call_jax

__all__ = ["PRIMITIVES", "call_jax", "elementwise", "movement", "windows"]
