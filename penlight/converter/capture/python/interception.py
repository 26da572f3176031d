"""Stands between the model and torch while it is traced, and answers when Python asks for a tensor's values."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, NoReturn, Protocol

import sympy
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from penlight.converter.capture.locations import current_line, running_frames, tracing_lines
from penlight.converter.capture.python import shadows
from penlight.converter.capture.python.bytecode import bytecode_of, place_of
from penlight.converter.capture.python.plan import Plan, Retrace, refusal
from penlight.converter.capture.python.recording import (
    Constant,
    Recording,
    Symbolic,
    data_symbols,
    is_traced,
    tensors_in,
    untraced,
    version_of,
)
from penlight.converter.ir.constants import storage_key
from penlight.converter.scalars import expression_of
from penlight.errors import Source

Handler = Callable[..., Any]
"""Takes the interceptor, torch's function and its arguments. It may return NotImplemented to leave the call be."""

HANDLERS: dict[object, Handler] = {}

_IN_PLACE = re.compile(r"__i(add|sub|mul|div|truediv|floordiv)__|[a-z]\w*[a-z]_(\.\w+)?")
_OF_TRACING = re.compile(
    r"data pointer|data-dependent|[Ff]ake ?[Tt]ensor|Sym(Int|Float|Bool)|TracedArray|tensor subclasses"
)
_MOST_VALUES = 32
"""Of a size that an op needs as a Python int. Each value is a path."""


def handles(*functions: object) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


class Paths(Protocol):
    """Chooses the path that this call takes."""

    def decide(self, test: torch.Tensor | torch.SymBool, held: object, label: object) -> bool:
        """`held` is in use though no frame has it, and `label` tells apart the tests of one instruction."""

    def keep(self, result: object) -> None:
        """Hears of each result that the model's code gets."""

    def check_constant(self, constant: Constant) -> None:
        """Hears of each constant that Python is about to read."""

    def forget_passes(self) -> None:
        """Hears that the innermost loop's iterator holds its own progress."""


class Findings:
    """What the calls of one trace have shown, beside the graph."""

    def __init__(self) -> None:
        self.dropped_checks: dict[Source, None] = {}
        self.constants_read: dict[str, Source] = {}
        """By storage key, the weights whose values Python has seen."""


class Interceptor(TorchFunctionMode):
    """For one call of the model."""

    def __init__(
        self, recording: Recording, plan: Plan, findings: Findings, buffers: set[int], paths: Paths | None = None
    ) -> None:
        super().__init__()
        self.recording, self.plan, self.findings, self.paths = recording, plan, findings, paths
        self._buffers = buffers
        self.rebound: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By its id, a tensor and the one that has taken its place, as after `tensor.data = other`."""
        self.assigned: set[int] = set()
        """The ids of the tensors whose `.data` was assigned."""
        self.decided: dict[int, tuple[torch.Tensor, int, bool]] = {}
        self.last_index: tuple[Source, int] | None = None
        self.failed_op: BaseException | None = None
        self.guessed = False
        """Whether the last decision was one that torch needed, and its op has not succeeded since."""
        self.grad_switches: list[tuple[torch.fx.Node, bool]] = []
        self.grad_leaves: list[torch.Tensor] = []
        self._interruption: BaseException | None = None
        self._hidden_error: tuple[Source, Exception] | None = None
        self._has_unread_buffers = False
        self._busy, self._traces_lines = False, paths is not None

    def call(self, function: Callable[[], Any], users_code: Iterable[types.CodeType] = ()) -> Any:
        """Exceptions are watched in those of the user's functions that might catch them."""
        watched = {code for code in users_code if code.co_exceptiontable and bytecode_of(code).has_except}

        def watch(frame: types.FrameType, event: str, argument: Any) -> object:
            if event == "exception":
                self.on_exception(argument[1])
            return watch if frame.f_code in watched else None

        self._traces_lines |= bool(watched)
        try:
            with self.recording.asking(self._ask), shadows.installed(self), self:  # noqa: SIM117
                with tracing_lines(watch) if watched else contextlib.nullcontext():
                    result = function()
        except Exception:
            if self._interruption is None:
                self.read_buffers()
                raise
        if self._interruption is not None:  # a bare `except` may have stopped it
            raise self._interruption
        if self._hidden_error is not None:
            source, error = self._hidden_error
            raise refusal(
                source,
                f"This line works in PyTorch but not in a trace, and an `except` hides that ({type(error).__name__}).",
                "Write the step with other torch ops, or remove the `try` and keep the path that you want.",
            ) from error
        return result

    def on_exception(self, error: BaseException) -> None:
        if self._hidden_error is None and isinstance(error, Exception) and _OF_TRACING.search(str(error)):
            self._hidden_error = current_line(), error

    def interrupt(self, reason: BaseException) -> NoReturn:
        self._interruption = reason
        raise reason

    def refuse(self, what: str, remedy: str) -> NoReturn:
        self.interrupt(refusal(current_line(), what, remedy))

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Inside, torch is called by us and not by the model."""
        before, self._busy = self._busy, True
        try:
            with tracing_lines(None) if self._traces_lines else contextlib.nullcontext():
                yield
        except BaseException as error:
            if not isinstance(error, Exception):
                self._interruption = error
            raise
        finally:
            self._busy = before

    def current(self, tree: Any) -> Any:
        def latest(tensor: torch.Tensor) -> torch.Tensor:
            return self.rebound[id(tensor)][1] if id(tensor) in self.rebound else tensor

        return pytree.tree_map_only(torch.Tensor, latest, tree) if self.rebound else tree

    def rebind(self, tensor: torch.Tensor, replacement: torch.Tensor) -> None:
        holders = [first for first, latest in self.rebound.values() if latest is tensor]
        self.rebound |= {id(holder): (holder, replacement) for holder in (*holders, tensor)}

    def detach(self, tensor: torch.Tensor) -> None:
        """Goes on with a copy in the tensor's place."""
        copy = tensor.clone()
        if version_of(tensor):
            torch.autograd.graph.increment_version(copy)
        known = {key: entry for key, entry in self.decided.items() if self.current(entry[0]) is tensor}
        self.decided |= {
            k: (x, version_of(copy), truth) for k, (x, n, truth) in known.items() if n == version_of(tensor)
        }
        self.rebind(tensor, copy)

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._busy:
            return func(*args, **(kwargs or {}))
        if self._interruption is not None:
            raise self._interruption
        with self.busy():
            return self.answer(func, args, kwargs or {})

    def answer(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = NotImplemented
        if (handler := HANDLERS.get(func)) is not None:
            result = handler(self, func, *args, **kwargs)
        if result is NotImplemented:
            result = self.run(func, args, kwargs)
        if self.paths is not None and isinstance(result, torch.Tensor | Symbolic | Sequence | shadows.Lazy):
            self.paths.keep(result)
        return result

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls torch. If it must know something about a size that depends on data, each answer is a path."""
        asked: list[sympy.Basic] = []
        while True:
            now_args, now_kwargs = self.current((args, kwargs))
            if now_args and _writes_to_real(func, now_args[0]):  # with no fake operand, torch would really write
                torch.autograd.graph.increment_version(now_args[0])
                now_args = (self.recording.tensor_of(self.recording.node_for(now_args[0])), *now_args[1:])
            for operand in filter(is_traced, tensors_in((now_args, now_kwargs)) if self.plan.checks_operands else ()):
                if self.recording.node_of(operand) is None:
                    what = "This line uses a tensor that was made in a way that torch.export does not record."
                    self.refuse(what, "Make that tensor with plain torch ops.")
            since = self.recording.last
            try:
                result = func(*now_args, **now_kwargs)
            except GuardOnDataDependentSymNode as error:
                self.recording.discard_failed(since)
                number = None if error.cond in asked else self.recording.evaluate(error.cond)
                asked.append(error.cond)
                if not self._settle(number, (args, kwargs), len(asked)):
                    self._fail(error, hides=True)
            except Exception as error:
                self.recording.discard_failed(since)
                self._fail(error, hides=self._is_caught() and _runs_on_real_tensors(func, now_args, now_kwargs))
            else:
                self.guessed = False
                return result

    def _fail(self, error: Exception, *, hides: bool) -> NoReturn:
        self.failed_op = error
        if hides and self._hidden_error is None:
            self._hidden_error = current_line(), error
        raise error

    def _settle(self, number: Symbolic | None, held: object, attempt: int) -> bool:
        if isinstance(number, torch.SymBool):
            self.branch(number, held, ("torch", attempt))
        elif isinstance(number, torch.SymInt) and (values := self._few_values(number)):
            self._one_of(number, values, held, ("torch", attempt))
        else:
            return False
        self.guessed = True
        return True

    def _few_values(self, number: torch.SymInt) -> range:
        low, high = self.recording.bounds(expression_of(number))
        return range(low, high + 1) if low.is_Integer and high.is_Integer and high - low < _MOST_VALUES else range(0)

    def _one_of(self, number: torch.SymInt, values: range, held: object, label: object) -> int:
        for value in values[:-1]:
            if self.branch(number == value, (number, held), (label, value)):
                return value
        torch._check(number == values[-1])
        return values[-1]

    @staticmethod
    def _is_caught() -> bool:
        return any(bytecode.catches(place) for bytecode, place in map(place_of, running_frames()))

    def read_buffers(self) -> None:
        """Traces again, if a buffer's value was kept as a symbol and so may be why Python cannot go on."""
        if self._has_unread_buffers:
            self.plan.reads_buffers = True
            self.interrupt(Retrace())

    def value_of(self, tensor: torch.Tensor, *, needed: bool) -> torch.Tensor | None:
        """The real tensor, if it is a constant. Unless it is `needed`, one that comes from a buffer stays traced."""
        constant = self.recording.constant(self.current(tensor))
        if constant is None or constant.has_sizes:
            return None
        if not (needed or self.plan.reads_buffers or self._buffers.isdisjoint(map(id, constant.weights.values()))):
            self._has_unread_buffers = True
            return None
        if self.paths is not None:
            self.paths.check_constant(constant)
        with untraced():
            self.findings.constants_read |= dict.fromkeys(map(storage_key, constant.weights.values()), current_line())
        return constant.compute()

    def drop_check(self) -> None:
        self.findings.dropped_checks[current_line()] = None

    def _passing_outcome(self) -> bool | None:
        frames = running_frames()
        bytecode, place = place_of(frames[0]) if frames else (None, 0)
        outcome = bytecode.passing_outcome(place) if bytecode else None
        return None if outcome is None or self._is_caught() else outcome

    def branch(self, test: torch.Tensor | torch.SymBool | bool, held: object = None, label: object = None) -> bool:
        if isinstance(test, bool):
            return test
        if isinstance(test, torch.SymBool):
            if statically_known_true(test) or statically_known_true(torch.sym_not(test)):
                return statically_known_true(test)
            self.read_buffers()
        if self.paths is None:
            self.plan.explores = True
            self.interrupt(Retrace())
        self.last_index, self.guessed = None, False
        try:
            return self.paths.decide(test, held, label)
        except Exception as error:
            self.interrupt(error)

    def truth_of(self, tensor: torch.Tensor) -> bool:
        if (value := self.value_of(tensor, needed=True)) is not None:
            with untraced():
                return bool(value)
        if (outcome := self._passing_outcome()) is not None:
            self.drop_check()
            return outcome
        if (outcome := self.known_truth(tensor)) is None:
            outcome = self.branch(self.current(tensor).reshape(()).bool())
            self.decided[id(tensor)] = tensor, version_of(self.current(tensor)), outcome
        return outcome

    def known_truth(self, tensor: torch.Tensor) -> bool | None:
        _, version, outcome = self.decided.get(id(tensor), (None, None, None))
        return outcome if version == version_of(self.current(tensor)) else None

    def _ask(self, number: Symbolic, torchs_answer: Callable[[], object]) -> object:
        if self._busy:
            return torchs_answer()
        with self.busy():
            if isinstance(number, torch.SymBool) and (outcome := self._passing_outcome()) is not None:
                if statically_known_true(torch.sym_not(number) if outcome else number):
                    return not outcome
                if not statically_known_true(number if outcome else torch.sym_not(number)):
                    self.drop_check()
                    torch._check(number if outcome else torch.sym_not(number))
                return outcome
            if not isinstance(number, torch.SymBool) or not self._is_caught():  # torch drops every `assert`
                with contextlib.suppress(GuardOnDataDependentSymNode):
                    return torchs_answer()
            return self.branch(number) if isinstance(number, torch.SymBool) else self.as_python(number)

    def shadow(self, names: Sequence[str]) -> None:
        """Traces again with stand-ins for these builtins, if the running line may be calling one."""
        frames = running_frames()
        if frames and not set(names).isdisjoint(frames[0].f_code.co_names):
            self.shadow_in([frames[0].f_globals])

    def shadow_in(self, namespaces: Sequence[dict[str, object]]) -> None:
        if new := {id(names): names for names in namespaces if id(names) not in self.plan.shadowed}:
            self.plan.shadowed |= new
            self.interrupt(Retrace())

    def as_python(self, number: Symbolic | int | float) -> int | float:
        """For Python's own functions, which take nothing but a true int. Each value that it may have is a path."""
        if not data_symbols(number):
            return float(number) if isinstance(number, float | torch.SymFloat) else int(number)
        self.read_buffers()
        if isinstance(number, torch.SymBool):
            return int(self.branch(number))
        source, frames = current_line(), running_frames()
        bytecode, place = place_of(frames[0]) if frames else (None, 0)
        owner = frames[0].f_locals.get("self") if frames else None
        is_container = isinstance(owner, nn.ModuleList | nn.Sequential | nn.ParameterList) and isinstance(owner, Sized)
        if is_container and not frames[0].f_code.co_name.startswith("forward"):
            return self._index(number, source, len(owner))  # type: ignore[arg-type]
        if isinstance(number, torch.SymInt) and bytecode is not None and bytecode.is_subscript(place):
            return self._index(number, source, self.plan.index_limits.get(source))
        self.shadow(shadows.NAMES)
        if isinstance(number, torch.SymInt) and (values := self._few_values(number)):
            return self._one_of(number, values, None, "value")
        self.refuse(
            "This line needs a Python number that depends on the values in a tensor.",
            "Keep the number in a tensor, and use torch's functions on it.",
        )

    def as_index(self, tensor: torch.Tensor) -> int:
        source = current_line()
        return self._index(self.current(tensor).item(), source, self.plan.index_limits.get(source))

    def _index(self, number: Any, source: Source, length: int | None) -> int:
        """Where the length is unknown, the first index that raises shows it."""
        number = number if length is None else number % length
        for index in itertools.count():
            if index + 1 == length or self.branch(number == index, number, ("index", index)):
                break
        self.last_index = None if length else (source, index)
        return index


def _writes_to_real(func: Callable[..., object], first: object) -> bool:
    if not isinstance(first, torch.Tensor) or is_traced(first):
        return False
    return _IN_PLACE.fullmatch(getattr(func, "__name__", "")) is not None


def _runs_on_real_tensors(func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether an error came from tracing, and not from the arguments' shapes or types."""

    def number(size: Any) -> Any:
        return (2 if size.node.hint is None else size.node.hint) if isinstance(size, Symbolic) else size

    def real(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return number(x)
        sizes, strides = ([number(n) for n in numbers] for numbers in (x.shape, x.stride()))
        return torch.empty_strided(sizes, strides, dtype=x.dtype).zero_()

    error = sys.exc_info()[1]
    with untraced():
        try:
            real_args, real_kwargs = pytree.tree_map(real, (args, kwargs))
            func(*real_args, **real_kwargs)
        except Exception:  # zeros may be at fault, so trust it only if tracing has not named itself
            return bool(tensors_in((args, kwargs))) and "fake" in f"{type(error).__module__} {error}".lower()
    return True
