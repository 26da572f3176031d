"""Calls functions in a process of their own, which keeps the crashes, logs and imports of native code to itself."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, TypeVar, cast

from penlight.errors import ExecutionError

Result = TypeVar("Result")

_BOOT = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"
_CHILDREN: weakref.WeakSet[Child] = weakref.WeakSet()


class CrashError(ExecutionError):
    """The process died, or ran out of time."""

    log = ""
    """The last lines that it wrote."""


def _listen(pipe: IO[bytes], requests: queue.SimpleQueue[bytes]) -> None:
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)  # the pipe closes with the parent, even in the middle of a call


def serve() -> None:
    """The child's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    # The pipes move aside. Native code prints to stdout, and on Windows cannot load while a thread reads stdin.
    pipe, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if (prepare := pickle.load(pipe)) is not None:
        prepare()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    while True:
        request = requests.get()
        try:
            function, arguments = pickle.loads(request)  # here, since it imports modules
            reply = pickle.dumps((function(*arguments), None))
        except Exception as error:
            reply = pickle.dumps((None, error))
        replies.write(reply)
        replies.flush()


def _import_paths() -> list[str]:
    """Without the user's own folders, where a file could shadow one of the imports."""
    own = ("", os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0])) if sys.argv else "")
    return [*(str(path) for path in sys.path if path not in own), str(Path(__file__).absolute().parents[2])]


class Child:
    """A Python process that runs `prepare`, and then one call at a time. Functions must be importable by name."""

    def __init__(self, prepare: Callable[[], None] | None = None, environment: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed by stop)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, json.dumps(_import_paths())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **(environment or {})},
        )
        self._requests, self._replies = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        _CHILDREN.add(self)
        with contextlib.suppress(OSError):  # the first call tells of a process that died at once
            self._send(prepare)

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def _send(self, message: object) -> None:
        pickle.dump(message, self._requests)
        self._requests.flush()

    def call(self, function: Callable[..., Result], *arguments: object, timeout: float | None = None) -> Result:
        """Raises the function's own error, or CrashError."""
        request = pickle.dumps((function, arguments))
        deadline = threading.Timer(timeout or 0, self.process.kill)
        try:
            if timeout is not None:
                deadline.start()
            self._send(request)
            result, error = pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
            if deadline.is_alive():
                deadline.join(0.1)
            raise self._crash(timeout if deadline.finished.is_set() else None) from None
        except BaseException:
            self.stop()  # or the next call would get this one's reply
            raise
        finally:
            deadline.cancel()
        if error is not None:
            raise error
        return cast(Result, result)

    def _crash(self, exceeded: float | None) -> CrashError:
        self._log.seek(0)
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if not line.startswith("INFO")]
        self.stop()
        crashed = f"it crashed with exit status {self.process.returncode}{f' ({lines[-1]})' if lines else ''}"
        error = CrashError(crashed if exceeded is None else f"it did not answer within {exceeded:g} s")
        error.log = "\n".join(lines[-12:])
        return error

    def stop(self) -> None:
        _CHILDREN.discard(self)
        self.process.kill()
        self.process.wait()
        for file in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                file.close()

    def disown(self) -> None:
        """For a fork, which must neither talk to its parent's child nor keep that alive through the pipe."""
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), self._requests.fileno())
        self.process.returncode = 0


def _disown_all() -> None:
    for child in _CHILDREN:
        child.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def call_isolated(function: Callable[..., Result], *arguments: object, timeout: float | None = None) -> Result:
    """One call, in a fresh process."""
    child = Child()
    try:
        return child.call(function, *arguments, timeout=timeout)
    finally:
        child.stop()
