"""The lock that all use of the user's model takes."""

import threading

TORCH_LOCK = threading.RLock()
"""Tracing changes torch's process-wide state and swaps a module's weights, so it excludes all other use of them."""
