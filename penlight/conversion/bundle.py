"""An `MlirLowered` as a folder. docs/bundles.md describes the format."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.numpy

from penlight.conversion.stored_graph import decode_graph, encode_graph
from penlight.converter.capture.samples import unique
from penlight.converter.ir.constants import Constant
from penlight.converter.ir.graph import Graph, TensorType
from penlight.converter.lower import Program, State
from penlight.converter.options import Options
from penlight.errors import ModelFileError
from penlight.runtime.interface import Interface
from penlight.support.files import atomic_folder
from penlight.support.version import __version__

if TYPE_CHECKING:
    from penlight.conversion.lowered import MlirLowered

FORMAT_VERSION = 1
MANIFEST, MODULE, WEIGHTS, KERNELS = "signatures.json", "module.vhlo", "weights.safetensors", "kernels.json"


@dataclass
class Bundle:
    program: Program
    options: Options
    graph: Graph
    """The program's graph, fitted to the target."""
    vhlo: bytes


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _signatures(lowered: MlirLowered) -> dict[str, Any]:
    """For readers other than Penlight: what `main` takes and returns."""

    def describe(entry: Any) -> dict[str, Any]:
        role = dataclasses.asdict(entry.input_spec) if entry.input_spec else {}
        return {**role, "shape": entry.shape, "dtype": str(entry.dtype).removeprefix("torch.")}

    return {"inputs": [*map(describe, lowered.input_signature)], "outputs": [*map(describe, lowered.output_signature)]}


def save_bundle(lowered: MlirLowered, folder: str | os.PathLike[str]) -> None:
    program, edited = lowered._program, lowered._constants()
    stored = {name: constant for name, (_, constant) in lowered._parameters.items()}
    names = {constant.key: name for name, constant in reversed(stored.items())}
    origins: dict[str, int] = {}

    def describe(constant: Constant, name: str | None = None) -> dict[str, Any]:
        if constant.key not in names:
            (names[constant.key],) = unique([f"penlight.constant.{len(names)}"], stored)
            stored[names[constant.key]] = constant
        origin = origins.setdefault(constant.origin, len(origins))
        return {"tensor": name or names[constant.key], "name": constant.name, "origin": origin}

    graphs = {"fitted": encode_graph(lowered._graph, describe)}
    if program.sample_sizes:  # `specialize` starts from the graph as it was before it was fitted
        graphs["general"] = encode_graph(program.graph, describe)
    state = [{**vars(entry), "initial": describe(entry.initial, entry.name)} for entry in program.state]
    files = {MODULE: lowered.module_bytecode_vhlo, KERNELS: json.dumps(graphs, separators=(",", ":")).encode()}
    manifest = {
        "version": FORMAT_VERSION,
        "written_by": f"penlight {__version__}",
        **_signatures(lowered),
        "interface": program.interface.to_json(),
        "state": state,
        "sample_sizes": program.sample_sizes,
        "notes": program.notes,
        "options": lowered._options.shaping(),
        "sha256": {name: _checksum(content) for name, content in files.items()},
    }
    with atomic_folder(folder, MODULE) as partial:
        for name, content in files.items():
            (partial / name).write_bytes(content)
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=1, default=repr))
        arrays = {name: np.asarray(edited.get(c.key, c).load(), order="C") for name, c in stored.items()}
        safetensors.numpy.save_file(arrays, partial / WEIGHTS)


def _restore(manifest: Mapping[str, Any], graphs: Mapping[str, Any], weights: Any, vhlo: bytes) -> Bundle:
    def constant(entry: Any, kind: TensorType) -> Constant:
        tensor = entry["tensor"]
        stored = weights.get_slice(tensor)
        code = "BOOL" if kind.dtype.kind == "b" else f"{kind.dtype.kind.upper()}{8 * kind.dtype.itemsize}"
        if (tuple(stored.get_shape()), stored.get_dtype()) != (kind.shape, code):
            raise ValueError(f"the weight {tensor} is not of type {kind}")
        restored = Constant(f"{id(weights)}/{tensor}", *kind, lambda: weights.get_tensor(tensor), name=entry["name"])
        restored.origin = f"{id(weights)}#{entry['origin']}"
        return restored

    fitted = decode_graph(graphs["fitted"], constant)
    interface = Interface.from_json(manifest["interface"])
    state = [
        State(**{**entry, "initial": constant(entry["initial"], value.type)})
        for entry, value in zip(manifest["state"], fitted.inputs[len(interface.inputs) :], strict=True)
    ]
    general = decode_graph(graphs["general"], constant) if "general" in graphs else fitted
    program = Program(general, interface, state, manifest["sample_sizes"], notes=manifest["notes"])
    return Bundle(program, Options(**manifest["options"]), fitted, vhlo)


def load_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """Weights are read when they are used."""
    home = Path(folder).expanduser()
    if missing := [name for name in (MANIFEST, MODULE, WEIGHTS, KERNELS) if not (home / name).is_file()]:
        raise ModelFileError(f"{folder} has no {missing[0]}. Give a folder that MlirLowered.save wrote.")
    try:
        manifest = json.loads((home / MANIFEST).read_bytes())
        if manifest["version"] > FORMAT_VERSION:
            raise ModelFileError(
                f"{folder} was written by a newer Penlight (format {manifest['version']}). Upgrade Penlight."
            )
        files = {name: (home / name).read_bytes() for name in (MODULE, KERNELS)}
        if changed := [name for name, content in files.items() if _checksum(content) != manifest["sha256"][name]]:
            raise ValueError(f"{changed[0]} has changed since it was saved")
        weights = safetensors.safe_open(home / WEIGHTS, "numpy")
        return _restore(manifest, json.loads(files[KERNELS]), weights, files[MODULE])
    except ModelFileError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, safetensors.SafetensorError) as error:
        raise ModelFileError(f"{folder} is damaged ({type(error).__name__}: {error}). Save it again.") from error
