"""Calls a function in a process of its own, for native code that may crash on a file that is not ours."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from penlight.errors import ExecutionError

Result = TypeVar("Result")

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from penlight.support.isolation import _serve; _serve()"
)


class CrashError(ExecutionError):
    """The process died, or ran out of time."""


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    function, arguments = pickle.load(sys.stdin.buffer)
    reply: tuple[Any, Exception | None]
    try:
        reply = function(*arguments), None
    except Exception as error:
        reply = None, error
    pickle.dump(reply, replies)
    replies.flush()
    os._exit(0)  # interpreters log as they are torn down


def call_isolated(function: Callable[..., Result], *arguments: Any, timeout: float | None = None) -> Result:
    """`function` must be importable by its name. Its errors are raised here."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # Without the user's own folders, where a file could shadow one of the imports.
    own = ("", os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0])) if sys.argv else "")
    paths = [*(str(path) for path in sys.path if path not in own), home]
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-c", _BOOT, json.dumps(paths)],
            input=pickle.dumps((function, arguments)),
            capture_output=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise CrashError(f"it did not answer within {timeout:g} s") from None
    if ended.returncode or not ended.stdout:
        last = [line for line in ended.stderr.decode(errors="replace").splitlines() if not line.startswith("INFO")][-1:]
        raise CrashError(f"it crashed with exit status {ended.returncode}{''.join(f' ({line})' for line in last)}")
    result, error = pickle.loads(ended.stdout)
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]
