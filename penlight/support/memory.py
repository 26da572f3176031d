"""Gives memory back to the system between the stages of a long export."""

import ctypes
import gc
import sys


def release_memory() -> None:
    """glibc keeps what is freed inside its heap, where a runtime that maps its own memory cannot use it."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
