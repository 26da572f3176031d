"""The stock LiteRT interpreter, run by input and output names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from penlight.errors import ExecutionError, ModelFileError
from penlight.runtime.interface import DEFAULT_SIGNATURE, Interface, TensorInfo
from penlight.runtime.storage import Storage
from penlight.runtime.structure import Structure
from penlight.support.quiet import captured_native_stderr


class Runner(Protocol):
    """A file that some runtime has open."""

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...


class Session:
    """Not safe for several threads. Resource variables last as long as it does."""

    def __init__(self, storage: Storage, num_threads: int | None = None, delegates: bool = True) -> None:
        kernels = OpResolverType.AUTO if delegates else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        try:
            with captured_native_stderr():
                self.interpreter = Interpreter(
                    **storage.interpreter_source(), num_threads=num_threads, experimental_op_resolver_type=kernels
                )
        except (ValueError, RuntimeError) as error:
            raise ModelFileError(f"{storage.label} is damaged, or needs a newer ai-edge-litert: {error}") from error
        self._runners: dict[str, Any] = {}

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            if signature in self._runners:
                return dict(self._runners[signature](**inputs))
            with captured_native_stderr():  # the first run announces XNNPACK
                signed = self.interpreter.get_signature_list()
                runner = self.interpreter.get_signature_runner(signature) if signed else self._run_by_index
                self._runners[signature] = runner
                return dict(runner(**inputs))
        except (ValueError, RuntimeError) as error:
            raise ExecutionError(f'The interpreter could not run signature "{signature}": {error}') from error

    def _unsigned_ends(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs and outputs of a file without signatures, by tensor name where those are distinct."""

        def named(details: list[dict[str, Any]], prefix: str) -> dict[str, Any]:
            names = [detail["name"] for detail in details]
            usable = all(names) and len(set(names)) == len(names)
            return {name if usable else f"{prefix}_{i}": details[i] for i, name in enumerate(names)}

        return named(self.interpreter.get_input_details(), "args"), named(
            self.interpreter.get_output_details(), "output"
        )

    def _run_by_index(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        sources, results = self._unsigned_ends()
        for name, detail in sources.items():
            self.interpreter.resize_tensor_input(detail["index"], inputs[name].shape)
        self.interpreter.allocate_tensors()
        for name, detail in sources.items():
            self.interpreter.set_tensor(detail["index"], inputs[name])
        self.interpreter.invoke()
        return {name: self.interpreter.get_tensor(detail["index"]) for name, detail in results.items()}

    def guess_interfaces(self) -> dict[str, Interface]:
        """For a file that is not ours: inputs by position or name, and one output bare or several as a tuple."""
        found = {}
        for name in self.interpreter.get_signature_list():
            runner = self.interpreter.get_signature_runner(name)
            found[name] = _plain_interface(name, runner.get_input_details(), runner.get_output_details())
        return found or {DEFAULT_SIGNATURE: _plain_interface(DEFAULT_SIGNATURE, *self._unsigned_ends())}


def _natural_order(name: str) -> tuple[str, int]:
    stem = name.rstrip("0123456789")
    return stem, int(name[len(stem) :] or -1)


def _plain_info(name: str, detail: Mapping[str, Any]) -> TensorInfo:
    shape: list[Any] = [None if n < 0 else int(n) for n in detail["shape_signature"]]
    dtype, (scale, zero_point) = np.dtype(detail["dtype"]).name, detail["quantization"]
    if scale and dtype in ("int8", "uint8", "int16"):
        return TensorInfo(name, shape, dtype, "float32", scale=float(scale), zero_point=int(zero_point))
    return TensorInfo(name, shape, dtype, dtype)


def _plain_interface(name: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Interface:
    def infos(details: Mapping[str, Any]) -> list[TensorInfo]:
        numbered = len({_natural_order(key)[0] for key in details}) == 1  # args_10 belongs after args_9
        return [
            _plain_info(key, details[key]) for key in (sorted(details, key=_natural_order) if numbered else details)
        ]

    sources, results = infos(inputs), infos(outputs)
    tensor = Structure("tensor")
    names = [info.name for info in sources]
    result = tensor if len(results) == 1 else Structure("tuple", dict.fromkeys(range(len(results)), tensor))
    return Interface(name, sources, results, names, Structure("dict", dict.fromkeys(names, tensor)), result)
