"""`penlight.convert`, in a module that is quick to import. docs/api.md describes its arguments."""

from __future__ import annotations

import os
from typing import Any

from penlight.recipe import Recipe
from penlight.runtime.edge_model import EdgeModel
from penlight.support.memory import collecting_only_young
from penlight.tf_integration import client


def convert(
    module: Any,
    sample_args: Any = (),
    sample_kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    quantize: str | Recipe | None = None,
    calibration: Any = None,
    verify: bool = True,
    **options: Any,
) -> EdgeModel:
    """Converts a module, a function, an ExportedProgram or an MlirLowered, and checks the file on the samples.

    `options` are the other keywords of `Converter.convert`. `module` may also be a name that `penlight convert` takes,
    such as a Hugging Face id, and `options` then also hold that command's flags.
    """
    # Importing TensorFlow is most of a first conversion, so the worker starts on that before our own imports.
    if not (isinstance(module, str | os.PathLike) and os.fspath(module).endswith(".tflite")):
        client.start()
    named = {"dynamic_shapes": dynamic_shapes, "quantize": quantize, "calibration": calibration, "verify": verify}
    if isinstance(module, str | os.PathLike):
        from penlight.sources.converting import convert_source

        return convert_source(os.fspath(module), sample_args, sample_kwargs, **named, **options)
    with collecting_only_young():
        from penlight.conversion.frontend import Converter

    return Converter().convert(module, sample_args, sample_kwargs, **named, **options)
