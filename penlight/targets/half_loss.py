"""What float16 costs a file on the GPU, apart from the near-ties that it breaks another way.

A tie that falls otherwise moves whole rows of a right answer, and an integer answer shows no loss at all. So a copy of
the file also gives out each choice and the values that it was made from, and those are compared instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from penlight.flatbuffer.names import operator_name, text, type_name
from penlight.flatbuffer.reader import read_model
from penlight.flatbuffer.soundness import is_quantized
from penlight.runtime import calls
from penlight.runtime.calls import Arrays
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.measure import cosine
from penlight.runtime.storage import Storage
from penlight.targets import runtimes

_RANKING = ("TOPK_V2", "ARG_MAX", "ARG_MIN")
_FILLER = 1e4
"""Scores are padded and masked with values beyond this, which would drown the others in a cosine."""


class _Signature:
    """Gains the outputs that are needed to judge it."""

    def __init__(self, model: schema.ModelT, entry: schema.SignatureDefT) -> None:
        self.graph = graph = model.subgraphs[entry.subgraphIndex]
        rankings = [op for op in graph.operators if operator_name(model.operatorCodes[op.opcodeIndex]) in _RANKING]
        computed = self._made_from(graph.inputs) - set(graph.inputs)
        self.choices = {int(op.outputs[-1]) for op in rankings} & computed
        chosen = self._made_from(self.choices)
        offered = {int(x) for op in graph.operators if chosen.intersection(op.outputs) for x in op.inputs} - chosen
        scores = {int(op.inputs[0]) for op in rankings} | self._behind_integers()
        hidden = self.choices | set(filter(self._is_real, (offered | scores) & computed))
        self.added = sorted(hidden - set(graph.outputs))
        graph.outputs = [*graph.outputs, *self.added]
        entry.outputs += [schema.TensorMapT(b"tensor %d" % x, x) for x in self.added]
        self.tensors = {text(end.name): end.tensorIndex for end in entry.outputs}

    def _is_real(self, index: int) -> bool:
        return type_name(tensor := self.graph.tensors[index]).startswith("float") or is_quantized(tensor)

    def _made_from(self, sources: Iterable[int]) -> set[int]:
        """With the sources."""
        found = set(map(int, sources))
        for op in self.graph.operators:
            if found.intersection(op.inputs):
                found.update(map(int, op.outputs))
        return found

    def _behind_integers(self) -> set[int]:
        """All on the way back from the integer and boolean outputs to the last real numbers."""
        found = set(map(int, self.graph.outputs))
        for op in reversed(self.graph.operators):
            if any(x in found and not self._is_real(x) for x in op.outputs):
                found.update(int(x) for x in op.inputs if x >= 0)
        return found

    def _cosine(self, index: int, expected: np.ndarray, actual: np.ndarray) -> float:
        if is_quantized(tensor := self.graph.tensors[index]):
            expected, actual = (x.astype(np.float32) - tensor.quantization.zeroPoint[0] for x in (expected, actual))
        if index in self.added:
            is_filler = (np.abs(expected) >= _FILLER) & np.isclose(actual, expected, rtol=1e-2)
            expected, actual = expected[~is_filler], actual[~is_filler]
        return float(np.nan_to_num(cosine(expected, actual)))

    def lowest_cosine(self, expected: Arrays, actual: Arrays) -> float:
        """Of the outputs or, if that is higher, of the real numbers that follow from no differing choice."""
        pairs = {index: (expected[name], actual[name]) for name, index in self.tensors.items()}
        cosines = {index: self._cosine(index, *pair) for index, pair in pairs.items()}
        excused = self._made_from(x for x in self.choices if not np.array_equal(*pairs[x]))
        outputs = [cosines[x] for x in cosines if x not in self.added]
        causes = [cosines[x] for x in cosines if self._is_real(x) and x not in excused]
        return max(min(outputs), min(causes, default=1.0))


def lowest_cosine(edge: EdgeModel, inputs: Mapping[str, Arrays]) -> float:
    """Between the GPU in float16 and the CPU, for `inputs` by signature."""
    model, found = read_model(edge.executable.storage.content), []
    signatures = {text(entry.signatureKey): _Signature(model, entry) for entry in model.signatureDefs}
    here = EdgeModel(Storage.of_model(model), edge.executable.interfaces)
    with runtimes.isolated(here, "gpu") as there:
        for name, given in inputs.items():
            arrays = calls.check_inputs(interface := edge.executable.interface(name), given)
            expected, actual = (side.executable.run(interface, arrays) for side in (here, there))
            found.append(signatures[name].lowest_cosine(expected, actual))
    return min(found)
