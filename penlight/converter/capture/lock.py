"""The lock that all use of the user's model takes."""

from penlight.support.locks import Lock

TORCH_LOCK = Lock(process_wide=True)
"""Tracing changes torch's process-wide state and swaps a module's weights, so it excludes all other use of them."""
