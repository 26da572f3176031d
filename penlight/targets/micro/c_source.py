"""Writes a model as a C array, with a header that has all that a TFLite Micro program must know of it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from penlight.errors import UsageError
from penlight.flatbuffer.names import operator_name, text, type_name
from penlight.flatbuffer.soundness import is_quantized, read_sound_model, tensor_bytes
from penlight.runtime.edge_model import EdgeModel, load
from penlight.support.files import atomic_file
from penlight.targets.micro import interpreter
from penlight.targets.micro.arena import estimate_arena
from penlight.targets.micro.limits import micro_obstacles, resolver_method

LARGEST_ARRAY = 64 << 20
_SUFFIXES = (".c", ".cc", ".cpp")
_ROW = 16
_FIRST_LINE = "/* A TFLite Micro model, written by Penlight. */"


def _as_comment(words: str) -> str:
    return re.sub(r"[^\w .,:-]", "_", words, flags=re.ASCII)


def _ends(graph: schema.SubGraphT, prefix: str) -> Iterator[str]:
    for role, indices in (("INPUT", graph.inputs), ("OUTPUT", graph.outputs)):
        for place, tensor in enumerate(graph.tensors[index] for index in indices):
            yield f"\n/* {_as_comment(text(tensor.name))}: {type_name(tensor)}{tensor.shape} */"
            yield f"#define {prefix}_{role}_{place}_BYTES {tensor_bytes(tensor)}"
            if is_quantized(tensor) and tensor.quantization.zeroPoint is not None:
                yield f"#define {prefix}_{role}_{place}_SCALE {float(tensor.quantization.scale[0]):.9e}f"
                yield f"#define {prefix}_{role}_{place}_ZERO_POINT ({int(tensor.quantization.zeroPoint[0])})"


def _header(model: schema.ModelT, name: str, size: int, arena: int, how: str) -> Iterator[str]:
    prefix = name.upper()
    operators = [operator for graph in model.subgraphs for operator in graph.operators]
    ops = sorted({operator_name(model.operatorCodes[operator.opcodeIndex]) for operator in operators})
    variables = {op.builtinOptions.sharedName for op in operators if hasattr(op.builtinOptions, "sharedName")}
    yield f"{_FIRST_LINE}\n#ifndef {prefix}_PENLIGHT_H\n#define {prefix}_PENLIGHT_H\n"
    yield f"#define {prefix}_DATA_SIZE {size}\n"
    yield f"/* The tensor arena, {how}. Align it to 16 bytes. */\n#define {prefix}_ARENA_SIZE {arena}\n"
    yield f"/* For tflite::MicroResourceVariables::Create. */\n#define {prefix}_VARIABLE_COUNT {len(variables)}\n"
    yield f"/* tflite::MicroMutableOpResolver<{prefix}_OP_COUNT> resolver; {prefix}_ADD_OPS(resolver); */"
    yield f"#define {prefix}_OP_COUNT {len(ops)}\n#define {prefix}_ADD_OPS(resolver) \\\n  do {{ \\"
    yield from (f"    (resolver).{resolver_method(op)}(); \\" for op in ops)
    yield "  } while (0)"
    yield from _ends(model.subgraphs[0], prefix)
    yield f'\n#ifdef __cplusplus\nextern "C" {{\n#endif\nextern const unsigned char {name}_data[{prefix}_DATA_SIZE];'
    yield "#ifdef __cplusplus\n}\n#endif\n\n#endif\n"


def _array(content: bytes, name: str, header: str) -> Iterator[str]:
    yield f'{_FIRST_LINE}\n#include "{header}"\n'
    yield "#if defined(__GNUC__)\n__attribute__((aligned(16)))\n#elif defined(__cplusplus)\nalignas(16)"
    yield f"#else\n_Alignas(16)\n#endif\nconst unsigned char {name}_data[{name.upper()}_DATA_SIZE] = {{"
    for start in range(0, len(content), _ROW):
        yield f"  0x{content[start : start + _ROW].hex(' ').replace(' ', ', 0x')},"
    yield "};\n"


def c_paths(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The source and its header."""
    source = Path(path).expanduser()
    if source.suffix not in _SUFFIXES or not re.fullmatch(r"[\w .+-]+", source.name):
        raise UsageError(f"{source.name!r} will not do for C source. Give a plain name that ends in .c, .cc or .cpp.")
    header = source.with_suffix(".h")
    if header.is_file() and not header.read_bytes().startswith(_FIRST_LINE.encode()):
        raise UsageError(f"{header} exists, and Penlight did not write it. Choose another name for the C source.")
    return source, header


def export_c(model: EdgeModel | str | os.PathLike[str], path: str | os.PathLike[str], name: str | None = None) -> int:
    """Writes `path`, a .c or .cc file, and a header beside it. Returns the size of the arena in bytes.

    Symbols start with `name`, which is by default that of the file.
    """
    source, header = c_paths(path)
    if name is None:
        name = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"\W", "_", source.stem, flags=re.ASCII))
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise UsageError(f"name must be a C identifier, but is {name!r}.")
    storage = (model if isinstance(model, EdgeModel) else load(model)).executable.storage
    if len(storage.content) > LARGEST_ARRAY:
        raise UsageError(f"A C array is limited to {LARGEST_ARRAY >> 20} MiB. Link the .tflite file in as a binary.")
    content = bytes(storage.content)
    tables = read_sound_model(content, storage.label)
    for op, result, why in micro_obstacles(tables, cmsis=False):
        raise UsageError(f'{storage.label} has a {op} at {result!r}, and {why}. Convert it with target="micro".')
    arena, how = estimate_arena(tables), "estimated from the file"
    if interpreter.is_installed():
        arena, how = interpreter.measure_arena(content, arena), "measured with the reference kernels"
    with atomic_file(source) as source_file, atomic_file(header) as header_file:
        source_file.writelines(f"{line}\n".encode() for line in _array(content, name, header.name))
        header_file.write("\n".join(_header(tables, name, len(content), arena, how)).encode())
    return arena
