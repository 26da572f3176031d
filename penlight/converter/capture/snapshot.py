"""Records all that can be reached from a model, to see what a call changes and to undo it. Weights are not copied."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import nn

from penlight.converter.capture.locations import is_installed

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, np.generic)
ABSENT = "<absent>"
STAND_IN = "_penlight_stand_in"
"""An attribute of what tracing itself has put among the globals."""

_PLAIN_TYPES = frozenset(PLAIN)
_LARGEST_ARRAY_BYTES = 1 << 22
"""A larger NumPy array is taken for a weight."""
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_SHARED_WITH_THE_PROCESS = frozenset(
    {"_io", "_thread", "asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading", "unittest"}
    | {"weakref", "sympy", "torch", "_pytest"}
)
"""Packages whose objects others may change meanwhile, and which hold nothing of a model."""
_TRACING = ("penlight.converter.capture.paths.", "penlight.converter.capture.python.interception")
_TORCHS_VALUES = ("torch.distributions", "torch.nn.")
_CACHED_FUNCTION = type(functools.cache(len))

Contents = dict[Hashable, object]


def is_process_wide(value: object) -> bool:
    home = type(value).__module__ or ""
    if home.startswith(_TRACING):
        return True
    return home.partition(".")[0] in _SHARED_WITH_THE_PROCESS and not home.startswith(_TORCHS_VALUES)


def is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and repr(a) == repr(b))


class Holder:
    """Something mutable, with what it held when it was found."""

    named = False
    """Whether its keys are attributes."""

    def __init__(self, source: object, path: str) -> None:
        self.source, self.path = source, path
        self.contents = self.read()

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        raise NotImplementedError

    def path_of(self, key: Hashable) -> str:
        return f"{self.path}.{key}".lstrip(".") if self.named else f"{self.path}[{key!r}]"

    def holds(self, contents: Contents) -> bool:
        now = self.read()
        if not now or not contents:
            return not now and not contents
        return list(now) == list(contents) and (
            all(map(operator.is_, now.values(), contents.values()))
            or all(map(is_same, now.values(), contents.values()))
        )


class _Dict(Holder):
    source: dict[Hashable, object]

    def read(self) -> Contents:
        return dict(self.source.items()) if self.source else {}

    def write(self, contents: Contents) -> None:
        base = OrderedDict if isinstance(self.source, OrderedDict) else dict  # a subclass may forbid changes
        kept = [key for key in self.source if key in contents]
        in_order = kept == list(contents)[: len(kept)]
        for key in [key for key in self.source if key not in contents or not in_order]:
            base.__delitem__(self.source, key)  # type: ignore[arg-type]
        for key, value in contents.items():
            base.__setitem__(self.source, key, value)  # type: ignore[arg-type]


class _Attributes(_Dict):
    named = True


class _ScriptTable(_Attributes):
    """The weights of a TorchScript module, whose names are fixed."""

    def write(self, contents: Contents) -> None:
        for key, value in contents.items():
            self.source[key] = value


class _Globals(_Attributes):
    def __init__(self, source: object, names: Iterable[str]) -> None:
        self.names = tuple(names)
        super().__init__(source, "")

    def read(self) -> Contents:
        return {name: self.source[name] for name in self.names if name in self.source}

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            del self.source[name]
        self.source.update(contents)


class _Slots(Holder):
    named = True

    def __init__(self, source: object, path: str, names: Iterable[str]) -> None:
        self.names = tuple(names)
        super().__init__(source, path)

    def read(self) -> Contents:
        found: Contents = {}
        for name in self.names:
            with contextlib.suppress(AttributeError, ValueError):  # not set yet
                found[name] = object.__getattribute__(self.source, name)
        return found

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            object.__delattr__(self.source, str(name))
        for name, value in contents.items():
            object.__setattr__(self.source, str(name), value)


class _Cell(_Slots):
    def path_of(self, key: Hashable) -> str:
        return self.path


class _Class(Holder):
    named = True

    def read(self) -> Contents:
        return {name: value for name, value in vars(self.source).items() if not name.startswith(("__", "_abc_"))}

    def write(self, contents: Contents) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            delattr(self.source, str(name))
        for name, value in contents.items():
            if now.get(name, ABSENT) is not value:
                setattr(self.source, str(name), value)


class SequenceHolder(Holder):
    source: list[object] | deque[object]

    def read(self) -> Contents:
        return dict(enumerate(self.source))

    def write(self, contents: Contents) -> None:
        self.source.clear()
        self.source.extend(contents.values())


class _Set(Holder):
    source: set[Hashable]

    def read(self) -> Contents:
        return dict.fromkeys(self.source)

    def write(self, contents: Contents) -> None:
        self.source.clear()
        self.source.update(contents)


class _Array(Holder):
    source: np.ndarray

    def read(self) -> Contents:
        return {...: self.source.tobytes()}

    def holds(self, contents: Contents) -> bool:
        return self.read() == contents

    def write(self, contents: Contents) -> None:
        self.source[...] = np.frombuffer(contents[...], self.source.dtype).reshape(self.source.shape)  # type: ignore[call-overload]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (
        name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names_in(constant)
    )
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _may_be_state(value: object) -> bool:
    is_fixed = isinstance(value, types.ModuleType | types.BuiltinFunctionType)
    return not is_fixed and STAND_IN not in getattr(value, "__dict__", ())


def _leaves(path: str, value: object) -> Iterator[tuple[str, object]]:
    yield path, value
    for index, item in enumerate(value) if isinstance(value, tuple) else ():
        yield from _leaves(f"{path}[{index}]", item)


def _replaced(path: str, value: object, replacements: Mapping[str, object]) -> object:
    if path in replacements or not isinstance(value, tuple):
        return replacements.get(path, value)
    items = [_replaced(f"{path}[{index}]", item, replacements) for index, item in enumerate(value)]
    if all(map(operator.is_, items, value)):
        return value
    return getattr(type(value), "_make", type(value))(items)


class Snapshot:
    def __init__(self, *roots: object) -> None:
        self.holders: list[Holder] = []
        self.tensors: list[torch.Tensor] = []
        self.users_code: set[types.CodeType] = set()
        self._found: dict[int, object] = {}
        self._unused_tables: list[tuple[dict[Hashable, object], Holder, Hashable]] = []
        """Each module has a dozen empty tables of hooks. One gets a holder only once it is filled."""
        self._caches: list[tuple[functools._lru_cache_wrapper[object], int]] = []
        self._pending: deque[tuple[str, object]] = deque()
        self._code: deque[tuple[str, object]] = deque()  # last, so that things are named as the model names them
        for root in roots:
            self._pending.append(("", root))
            while self._pending:
                self._visit(*self._pending.popleft())
        while self._pending or self._code:
            self._visit(*(self._pending or self._code).popleft())

    def __contains__(self, value: object) -> bool:
        return id(value) in self._found

    def _add(self, holder: Holder) -> None:
        self.holders.append(holder)
        self._found.setdefault(id(holder.source), holder.source)
        for key, value in holder.contents.items():
            if type(value) in _PLAIN_TYPES or id(value) in self._found:
                continue
            if type(value) is OrderedDict and not value:
                self._found[id(value)] = value
                self._unused_tables.append((value, holder, key))
            else:
                is_code = isinstance(value, type | types.FunctionType | types.MethodType)
                (self._code if is_code else self._pending).append((holder.path_of(key), value))

    def _visit(self, path: str, value: object) -> None:
        if id(value) in self._found or isinstance(value, (*PLAIN, types.ModuleType)):
            return
        self._found[id(value)] = value
        if isinstance(value, dict):
            self._add(_Dict(value, path))
        elif isinstance(value, list | deque):
            self._add(SequenceHolder(value, path))
        elif isinstance(value, set):
            self._add(_Set(value, path))
        elif isinstance(value, tuple):
            self._pending += ((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _LARGEST_ARRAY_BYTES and not value.dtype.hasobject:
                self._add(_Array(value, path))
        elif isinstance(value, torch.Tensor):
            self.tensors.append(value)
            if type(value) in (torch.Tensor, nn.Parameter):
                self._add(_Attributes(vars(value), path))
        elif isinstance(value, nn.Module):
            for table in (vars(value).get(name) for name in _MODULE_TABLES):
                if isinstance(table, dict) or hasattr(table, "items"):
                    self._add((_Attributes if isinstance(table, dict) else _ScriptTable)(table, path))
            self._visit_instance(path, value)
        elif not self._visit_code(path, value) and not is_process_wide(value):
            self._visit_instance(path, value)

    def _visit_instance(self, path: str, value: object) -> None:
        kind = type(value)
        if kind.__dictoffset__ and id(vars(value)) not in self._found:
            self._add(_Attributes(vars(value), path))
        if hasattr(kind, "__slots__"):
            members = (item for base in kind.__mro__ for item in vars(base).items())
            self._add(_Slots(value, path, (name for name, m in members if isinstance(m, types.MemberDescriptorType))))
        if id(kind) not in self._found:
            self._code.append((kind.__name__, kind))

    def _visit_code(self, path: str, value: object) -> bool:
        """Classes and functions lead to state too: attributes of a class, closures, globals and caches."""
        if isinstance(value, type):
            if isinstance(value.__module__, str) and not is_installed(value):
                self._add(_Class(value, value.__name__))
                self._code += ((value.__name__, x) for x in (*value.__bases__, vars(value).get("__call__")))
        elif isinstance(value, types.FunctionType):
            code = value.__code__
            for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
                if id(cell) not in self._found:
                    self._add(_Cell(cell, name, ["cell_contents"]))
            if not is_installed(value):
                self.users_code.add(code)
                known = value.__globals__
                self._add(_Globals(known, (n for n in _names_in(code) if n in known and _may_be_state(known[n]))))
                self._pending.append((f"{value.__name__}.__defaults__", value.__defaults__))
        elif isinstance(value, types.MethodType):
            self._pending += ((path, value.__self__), (path, value.__func__))
        elif isinstance(value, functools.partial):
            self._pending += ((path, value.func), (f"{path}.args", value.args), (f"{path}.keywords", value.keywords))
        elif isinstance(value, staticmethod | classmethod | property):
            self._pending.append((path, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, _CACHED_FUNCTION):
            self._caches.append((value, value.cache_info().misses))
        else:
            return False
        return True

    def _hold_filled_tables(self) -> None:
        if filled := [entry for entry in self._unused_tables if entry[0]]:
            self._unused_tables = [entry for entry in self._unused_tables if not entry[0]]
        for table, owner, key in filled:
            self.holders.append(holder := _Dict(table, owner.path_of(key)))
            holder.contents = {}

    def changed(self) -> list[Holder]:
        self._hold_filled_tables()
        return [holder for holder in self.holders if not holder.holds(holder.contents)]

    @functools.cached_property
    def leaves(self) -> dict[str, object]:
        """All that the holders held, and the items of tuples among it, by path."""
        entries = ((holder.path_of(key), value) for holder in self.holders for key, value in holder.contents.items())
        return dict(leaf for entry in entries for leaf in _leaves(*entry))

    def restore(self, replacements: Mapping[str, object] | None = None) -> None:
        """Puts everything back, but for the leaves that have a replacement."""
        self._hold_filled_tables()
        for holder in self.holders:
            contents = holder.contents
            if replacements:
                contents = {key: _replaced(holder.path_of(key), x, replacements) for key, x in contents.items()}
            if not holder.holds(contents):
                holder.write(contents)
        for function, misses in self._caches:
            if function.cache_info().misses != misses:  # it may hold fake tensors now
                function.cache_clear()


@contextlib.contextmanager
def left_untouched(*roots: object, written: Iterable[torch.Tensor] = ()) -> Iterator[Snapshot]:
    """Undoes what happens inside to all that the roots lead to. Only the `written` tensors' values are copied."""
    snapshot = Snapshot(*roots)
    plain = (t for t in snapshot.tensors if type(t) in (torch.Tensor, nn.Parameter) and t.layout == torch.strided)
    memory = [(tensor, tensor.data, tensor.grad if tensor.is_leaf else None) for tensor in plain]
    copies = [(tensor, tensor.detach().clone()) for tensor in written]
    try:
        yield snapshot
    finally:
        snapshot.restore()
        for tensor, data, grad in memory:
            if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
                tensor.data = data
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad
        for tensor, saved in copies:
            tensor.detach().copy_(saved)
