"""What LiteRT's GPU accelerator takes. Each entry was tried on the accelerator of ai-edge-litert 2.3."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ai_edge_litert import schema_py_generated as schema

from penlight.flatbuffer.names import TYPE_NAMES, operator_name
from penlight.targets.classic_gpu import spell_out_transposes
from penlight.targets.gpu_check import check_in_float16
from penlight.targets.obstacle import Obstacle
from penlight.targets.target import Target

MAX_RANK = 4

GPU_OPERATORS = frozenset(
    """
    ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL CAST CEIL CONCATENATION CONV_2D COS CUMSUM DEPTHWISE_CONV_2D
    DEPTH_TO_SPACE DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD
    FULLY_CONNECTED GATHER GELU GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT
    LOGICAL_OR LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 POW PRELU QUANTIZE
    REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR ROUND RSQRT SELECT_V2 SIGN SIN SLICE SOFTMAX SPLIT SQRT SQUARE SQUARED_DIFFERENCE
    STRIDED_SLICE SUB SUM TANH TOPK_V2 TRANSPOSE TRANSPOSE_CONV
    """.split()  # noqa: SIM905
)
_FIXED_OPERANDS = {
    "SLICE": 1,
    "STRIDED_SLICE": 1,
    "RESHAPE": 1,
    "TOPK_V2": 1,
    "PAD": 1,
    "PADV2": 1,
    "MIRROR_PAD": 1,
    "RESIZE_BILINEAR": 1,
    "RESIZE_NEAREST_NEIGHBOR": 1,
}
"""From this index on, an op's operands must be constants."""


class Operand(NamedTuple):
    rank: int
    dtype: str
    constant: bool
    channels: int = 1


def obstacle(operator: str, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> str | None:
    """Why the accelerator would leave this op to the CPU, if it would."""
    if operator not in GPU_OPERATORS:
        return f"has no {operator}"
    computed = [operand for operand in (*inputs, *outputs) if not operand.constant]
    if any(operand.dtype == "int64" for operand in computed):
        return "has no int64"
    if any(operand.rank > MAX_RANK for operand in (*inputs, *outputs)):
        return f"takes at most {MAX_RANK} axes"
    if not all(operand.constant for operand in inputs[_FIXED_OPERANDS.get(operator, len(inputs)) :]):
        return f"needs fixed sizes and places for {operator}"
    if operator.startswith("LOGICAL") and any(operand.constant and operand.rank == 0 for operand in inputs):
        return f"takes no constant flag in {operator}"
    if operator == "GATHER" and inputs[1].rank != 1:
        return "gathers by indices of one axis only"
    if operator == "TOPK_V2" and (inputs[0].channels % 4 or inputs[0].dtype == "int32"):
        return "ranks only floats, in rows whose length is a multiple of 4"
    if operator in ("PAD", "PADV2") and inputs[0].rank < 3:
        return "pads tensors of 3 or 4 axes only"
    if operator == "BATCH_MATMUL" and inputs[0].constant:
        return "cannot multiply a constant by a tensor"
    return None


def gpu_obstacles(model: schema.ModelT) -> list[Obstacle]:
    """Every op of a file that the accelerator would leave to the CPU."""
    found = []
    for graph in model.subgraphs:

        def describe(indices: Sequence[int] | None, graph: schema.SubGraphT = graph) -> list[Operand]:
            tensors = [graph.tensors[index] for index in (() if indices is None else indices) if index >= 0]
            return [
                Operand(
                    0 if t.shape is None else len(t.shape),
                    TYPE_NAMES.get(t.type, "?").lower(),
                    model.buffers[t.buffer].data is not None,
                    1 if t.shape is None or not len(t.shape) else int(t.shape[-1]),
                )
                for t in tensors
            ]

        for op in graph.operators or ():
            name, outputs = operator_name(model.operatorCodes[op.opcodeIndex]), describe(op.outputs)
            if reason := obstacle(name, describe(op.inputs), outputs):
                result = (graph.tensors[op.outputs[0]].name or b"") if outputs else b""
                found.append(Obstacle(name, result.decode(errors="replace"), f"The GPU accelerator {reason}."))
    return found


def _stores(operator: str, scheme: str) -> str:
    if operator == "GATHER" and scheme in ("fp16", "weight_int8"):
        return "float"
    lacking = scheme == "weight_int8" or (operator, scheme) == ("TRANSPOSE_CONV", "dynamic_int8")
    return "fp16" if lacking else scheme


TARGET = Target(
    "gpu",
    "The GPU accelerator",
    runtime="gpu",
    max_rank=MAX_RANK,
    loops=False,
    variables=False,
    schemes=("fp16", "dynamic_int8", "int8"),
    sparse=False,
    stores=_stores,
    takes_integers=lambda name, bits: name != "TOPK_V2",
    folds_scales=False,  # the classic delegate lacks that version of the op
    rotates_inputs=False,
    obstacles=gpu_obstacles,
    adapt=spell_out_transposes,
    check=check_in_float16,
    advice='Do this step in the app, or use target="cpu".',
)
