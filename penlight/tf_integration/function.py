"""A module and its weights as a tf.function, and as a SavedModel."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from penlight.support.files import atomic_folder
from penlight.support.quiet import captured_native_stderr, import_quietly
from penlight.tf_integration.xla_module import Spec, call_module


class TensorFlowProgram:
    """The module takes the weights and then the inputs. Its last results are the new values of `updated` weights."""

    def __init__(
        self,
        vhlo: bytes,
        weights: Mapping[str, np.ndarray],
        inputs: Mapping[str, Spec],
        outputs: Mapping[str, Spec],
        updated: Sequence[str],
    ) -> None:
        tf = self._tf = import_quietly("tensorflow")
        self._output_names = list(outputs)
        self._initial = {name: weights[name] for name in updated}
        results = [*outputs.values(), *(Spec(weights[name].shape, weights[name].dtype.name) for name in updated)]
        with captured_native_stderr(), tf.device("CPU"):
            variables = self._variables = {name: tf.Variable(array, trainable=False) for name, array in weights.items()}

        def run(*arguments: Any) -> Any:
            with tf.device("CPU"):
                values = call_module(vhlo, [*variables.values(), *arguments], results)
            for name, value in zip(updated, values[len(outputs) :], strict=True):
                variables[name].assign(value)
            return values[0] if len(outputs) == 1 else tuple(values[: len(outputs)])

        self._specs = [tf.TensorSpec(*spec, name=_identifier(name)) for name, spec in inputs.items()]
        self.function = tf.function(run, input_signature=self._specs, autograph=False)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with captured_native_stderr():
            return [np.asarray(value) for value in self._tf.nest.flatten(self.function(*arrays))]

    def reset_state(self) -> None:
        for name, array in self._initial.items():
            self._variables[name].assign(array)

    def save(self, folder: str | os.PathLike[str], signature: str) -> None:
        tf = self._tf

        def serve(*arguments: Any) -> dict[str, Any]:
            return dict(zip(self._output_names, tf.nest.flatten(self.function(*arguments)), strict=True))

        root = tf.Module()
        root.weights, root.__call__ = list(self._variables.values()), self.function
        with atomic_folder(folder, "saved_model.pb", tf.errors.OpError) as partial, captured_native_stderr():
            serving = tf.function(serve, input_signature=self._specs, autograph=False)
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(root, str(partial), signatures={signature: serving}, options=options)


def _identifier(name: str) -> str:
    """TensorFlow is stricter about names than TFLite."""
    return re.sub(r"^(?![A-Za-z])", "x", re.sub(r"\W", "_", name, flags=re.ASCII))
