"""Checks a call against a signature, and turns flat outputs back into the model's result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from penlight.errors import InputError
from penlight.runtime.interface import Interface, TensorInfo
from penlight.support import formula

Arrays = dict[str, np.ndarray]


def call(
    interface: Interface,
    run: Callable[[Arrays], Arrays],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    raw: bool = False,
) -> Any:
    """Calls `run`, which maps named inputs to named outputs, as if it were the torch model.

    With `raw`, quantized outputs stay integers.
    """
    given = bind(interface, args, kwargs)
    outputs = run(check_inputs(interface, given))
    results = {
        info.name: outputs[info.name] if raw and info.scale else as_in_torch(outputs[info.name], info)
        for info in interface.outputs
    }
    for name, output in interface.mutated.items():
        _write_back(given[name], results[output])
    return interface.result.build(iter(results.values()))


def as_in_torch(array: np.ndarray, info: TensorInfo) -> np.ndarray:
    """Integers get their width back. Floats stay in float32, as they were computed."""
    return array.astype(np.int64, copy=False) if info.source_dtype == "int64" else info.to_floats(array)


def _write_back(target: Any, array: np.ndarray) -> None:
    if hasattr(target, "copy_"):
        target.detach().copy_(target.new_tensor(array))
    elif isinstance(target, np.ndarray) and target.flags.writeable:
        target[...] = array


def bind(interface: Interface, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Each given tensor by its name in the file. Keywords may be the model's arguments or the file's inputs."""
    names = iter(info.name for info in interface.inputs)
    parameters = interface.arguments.children
    inputs_of = {name: [next(names) for _ in structure.paths()] for name, structure in parameters.items()}
    expected = f'Signature "{interface.name}" takes ({", ".join(parameters)})'
    if len(args) > len(interface.positional):
        raise InputError(f"{expected}, but got {len(args)} positional arguments.")
    arguments = dict(zip(interface.positional, args, strict=False))
    if twice := [name for name in kwargs if name in arguments]:
        raise InputError(f"{expected}, but got {twice[0]!r} both by position and by name.")
    file_names = {info.name for info in interface.inputs}
    by_file_name = kwargs.keys() <= file_names and any(inputs_of.get(name) != [name] for name in kwargs)
    given: dict[str, Any] = {}
    for name, value in (*arguments.items(), *kwargs.items()):
        if name in kwargs and name in file_names and (by_file_name or name not in parameters):
            pairs = {name: value}
        elif name in parameters:
            pairs = dict(zip(inputs_of[name], list(parameters[name].match(value, f"Input {name!r}")), strict=True))
        elif value is None and name in interface.positional:
            continue
        else:
            raise InputError(f"{expected}, but got {name!r}.")
        if twice := [key for key in pairs if key in given]:
            raise InputError(f"{expected}, but got {twice[0]!r} twice.")
        given |= pairs
    if missing := [info for info in interface.user_inputs if info.name not in given]:
        raise InputError(f"{expected}. Missing: {', '.join(f'{info.name!r} ({_expected(info)})' for info in missing)}.")
    return given


def _expected(info: TensorInfo) -> str:
    return f"{info.source_dtype}[{', '.join('?' if dim is None else formula.show(dim) for dim in info.shape)}]"


def check_inputs(interface: Interface, given: Mapping[str, Any]) -> Arrays:
    arrays = {info.name: _as_array(given[info.name], info) for info in interface.inputs if info.name in given}
    check_shapes(interface, {name: array.shape for name, array in arrays.items()})
    return arrays


def _as_array(value: Any, info: TensorInfo) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor; NumPy has no bfloat16
        dtype = str(value.dtype).removeprefix("torch.")
        array = (value.float() if dtype == "bfloat16" else value).numpy(force=True)
    else:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):
            array = np.asarray(None)
        if array.dtype.kind in "OUS":
            raise InputError(f"Input {info.name!r} expects {_expected(info)}, but got a {type(value).__name__}.")
        from_python = isinstance(value, list | tuple) or type(value) in (bool, int, float)
        fits = from_python and np.can_cast(array.dtype, "float32" if info.scale else info.dtype, "same_kind")
        dtype = info.source_dtype if fits else array.dtype.name
    if info.scale and dtype in ("float32", info.source_dtype):
        return np.asarray(info.to_integers(array.astype(np.float32)), order="C")
    if dtype not in (info.dtype, info.source_dtype) and (dtype, info.dtype) != ("int32", "int64"):
        raise InputError(
            f"Input {info.name!r} expects {_expected(info)}, but got {dtype}{list(array.shape)}. Convert its dtype."
        )
    if info.limit is not None and array.size:
        low, high = int(array.min()), int(array.max())
        if high > info.limit or low < (-(2**31) if info.limit == 2**31 - 1 else -info.limit):
            raise InputError(
                f"Input {info.name!r} holds {max(low, high, key=abs)}, but the file computes with it in int32, which "
                f"allows a range of ±{info.limit}. Convert with enable_x64=True."
            )
    return np.asarray(array, info.dtype, order="C")


def solve_sizes(interface: Interface, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, str]]:
    """The value of each named size, and the input that gives it."""
    found: dict[str, tuple[int, str]] = {}
    for info in interface.inputs:
        for dim, size in zip(info.shape, shapes.get(info.name, ()), strict=False):
            if isinstance(dim, str):
                found.setdefault(dim, (size, info.name))
            elif isinstance(dim, list) and (linear := formula.as_linear(dim)):
                found.setdefault(linear[0], ((size - linear[2]) // linear[1], info.name))
    return found


def check_shapes(interface: Interface, shapes: Mapping[str, Sequence[int]]) -> None:
    """Enforces the ranges and equalities that the file itself cannot."""
    infos = [info for info in interface.inputs if info.name in shapes]

    def mismatch(info: TensorInfo, why: str = "") -> InputError:
        return InputError(
            f"Input {info.name!r} expects {_expected(info)}, but got shape {list(shapes[info.name])}{why}."
        )

    for info in infos:
        if len(shapes[info.name]) != len(info.shape):
            raise mismatch(info)
    found = solve_sizes(interface, shapes)
    sizes = {name: size for name, (size, _) in found.items()}

    def explain(spelled: formula.Formula) -> str:
        return ", ".join(
            f"{name} = {found[name][0]} (from {found[name][1]!r})" for name in sorted(formula.names(spelled))
        )

    for info in infos:
        for dim, size in zip(info.shape, shapes[info.name], strict=True):
            if dim is not None and formula.evaluate(dim, sizes) != size:
                raise mismatch(info, f", with {explain(dim)}" if formula.names(dim) else "")
    for name, (size, source) in found.items():
        low, high = interface.ranges.get(name, (None, None))
        if size < (low or 0) or (high is not None and size > high):
            allowed = f"at least {low}" if high is None else f"in the range {low or 1} to {high}"
            raise mismatch(
                next(info for info in infos if info.name == source), f": {name} must be {allowed}, and is {size}"
            )
    for condition in interface.conditions:
        if not formula.holds(condition, sizes):
            raise InputError(
                f"The model was converted for sizes with {formula.show(condition)}, but got {explain(condition)}."
            )
