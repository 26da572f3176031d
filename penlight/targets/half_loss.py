"""What float16 costs a file on the GPU, apart from the near-ties that it breaks another way.

A tie that falls otherwise moves whole rows of a right answer, and an integer answer shows no loss at all. So a copy of
the file also gives out each choice and the values that it was made from, and those are compared instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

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
        added = sorted(hidden - set(graph.outputs))
        graph.outputs = [*graph.outputs, *added]
        entry.outputs += [schema.TensorMapT(b"tensor %d" % x, x) for x in added]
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

    def cosines(self, expected: Arrays, actual: Arrays) -> Iterator[float]:
        """Of the real numbers that follow from no choice on which the two runs differ."""
        differing = (x for name, x in self.tensors.items() if not np.array_equal(expected[name], actual[name]))
        excused = self._made_from(self.choices.intersection(differing))
        for name, index in self.tensors.items():
            if self._is_real(index) and index not in excused:
                tensor = self.graph.tensors[index]
                zero = tensor.quantization.zeroPoint[0] if is_quantized(tensor) else 0
                yield cosine(*(run[name].astype(np.float32) - zero for run in (expected, actual)))


def lowest_cosine(edge: EdgeModel, inputs: Mapping[str, Arrays]) -> float:
    """Between the GPU in float16 and the CPU, for `inputs` by signature. NaN if the GPU's values are not finite."""
    model, found = read_model(edge.executable.storage.content), [1.0]
    signatures = {text(entry.signatureKey): _Signature(model, entry) for entry in model.signatureDefs}
    here = EdgeModel(Storage.of_model(model), edge.executable.interfaces)
    with runtimes.isolated(here, "gpu") as there:
        for name, given in inputs.items():
            interface = edge.executable.interface(name)
            expected, actual = (
                x.executable.run(interface, calls.check_inputs(interface, given)) for x in (here, there)
            )
            found += signatures[name].cosines(expected, actual)
    return float(np.min(found))
