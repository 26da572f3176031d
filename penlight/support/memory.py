"""When memory is collected, and given back to the system."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

_NEVER = 1 << 30


def release_memory() -> None:
    """glibc keeps what is freed inside its heap, where a runtime that maps its own memory cannot use it."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextlib.contextmanager
def collecting_only_young() -> Iterator[None]:
    """Imports and traces make objects that stay. Each full collection among them walks all of torch's to no end."""
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # another thread is inside, and will put it back
        yield
        return
    try:
        gc.set_threshold(young, middle, _NEVER)
        yield
    finally:
        gc.set_threshold(young, middle, old)
