"""One export in one scheme: it collects a task's signatures and settings, converts them, and checks the folder."""

from __future__ import annotations

import contextlib
import importlib.metadata
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from penlight.conversion.frontend import Converter
from penlight.errors import ConversionError, ExecutionError, ParityError, PenlightError, UsageError
from penlight.quantize import Recipe
from penlight.quantize.calibration.observed import Observed
from penlight.sources import adapters
from penlight.sources.pretrained import LacksWeights, Pretrained, working_copy
from penlight.support import progress
from penlight.support.memory import release_memory
from penlight.targets import cpu
from penlight.targets.accelerator import NoGpuError
from penlight.targets.javascript import NoRunnerError
from penlight.targets.runtimes import TITLES
from penlight.targets.target import Target
from penlight.tasks.folder import MODEL, TOKENIZER, write_manifest
from penlight.tasks.host import Host
from penlight.tasks.observing import choose_rotations, observing
from penlight.tasks.referee import Check
from penlight.tasks.task import Task
from penlight.tasks.tokenizing.build import check_in_javascript, vocabulary_of
from penlight.tasks.tokenizing.run import Vocabulary

Expectation = TypeVar("Expectation")


@dataclass(frozen=True)
class CacheOptions:
    """What the user asks of a decoder."""

    cache_length: int | None = None
    prefill_lengths: int | Sequence[int] | None = None
    calibration: Sequence[str] | None = None
    static: bool = False
    int8_cache: bool = False
    adapter_rank: int | None = None
    adapter_layers: Sequence[str] | None = None

    @classmethod
    def of(cls, **given: Any) -> CacheOptions:
        """With lists for iterators, which a second scheme could not read again."""
        given = {
            name: list(x) if isinstance(x, Iterable) and not isinstance(x, str) else x for name, x in given.items()
        }
        for name in ("calibration", "adapter_layers"):
            given[name] = given[name] if isinstance(given[name], list | None) else [given[name]]
        if given["adapter_layers"] is not None and given["adapter_rank"] is None:
            raise UsageError("adapter_layers says where adapters go. Give adapter_rank too.")
        return cls(**given)


@dataclass(frozen=True)
class ExportOptions:
    target: Target = cpu.TARGET
    lengths: Sequence[int] | None = None
    """Of texts, for a target with fixed shapes."""
    app_files: bool = True
    cache: CacheOptions = CacheOptions()


def ladder(shortest: int, longest: int, factor: int = 2) -> list[int]:
    """Lengths for signatures, so that padding costs at most that factor."""
    return [longest] if 5 * shortest > 4 * longest else [shortest, *ladder(shortest * factor, longest, factor)]


class _OverParts(nn.Module):
    """A function over the job's parts, whose layers thus have the same paths in every signature."""

    def __init__(self, parts: nn.ModuleDict, function: Callable[..., Any]) -> None:
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)
        self._function, self.training = function, False

    def forward(self, **inputs: Tensor) -> Any:
        return self._function(**inputs)


class Job:
    def __init__(
        self, task: type[Task], source: Pretrained, folder: Path, scheme: str | None, options: ExportOptions
    ) -> None:
        self.source, self.folder, self.scheme, self.options, self._task = source, folder, scheme, options, task
        self.is_fixed = options.target.runtime != "cpu"
        """Whether every shape is to be fixed."""
        self.checked_on = [TITLES["cpu"]]
        self.optional: set[str] = set()
        """Files for other runtimes. One that cannot be made is left out, with a note."""
        self.parts = nn.ModuleDict()
        """Every module that a signature calls."""
        self.layers: dict[str, str] = {}
        """Rules for the recipe of a quantized file."""
        self.settings: dict[str, Any] = {}
        """What the task's `run.py` is opened with."""
        self.files: dict[str, str | None] = {}
        """Each that is written, and the scheme of its weights."""
        self.owner = "transformers"
        """The library whose answers the folder is held to."""
        self.notes: list[str] = []
        self.last_steps: list[Callable[[], None]] = []
        """What is worth doing only for a folder that has passed."""
        self._converters: dict[str, Converter] = {}
        self._observed: Observed | None = None
        self._tuned: nn.Module | None = None

    def load(self, auto_class: type[PreTrainedModel], unneeded: tuple[str, ...] = ()) -> PreTrainedModel:
        progress.announce("Loading the model")
        try:
            return self.source.model(auto_class, unneeded)
        except LacksWeights as error:
            raise UsageError(
                f"{self.source.architecture} cannot be exported for {self._task.name}: {error}. Give a checkpoint "
                "that was trained for it, or another task."
            ) from None

    def take(self, model: nn.Module) -> Any:
        """Returns the model to convert. One with an adapter stays as it is for the rehearsal, and a copy is merged."""
        if adapters.is_tuned(model):
            self._tuned, model = model, adapters.merged(working_copy(model))
        self.parts["model"] = model
        return model

    def model(self, auto_class: type[PreTrainedModel], unneeded: tuple[str, ...] = ()) -> PreTrainedModel:
        return self.take(self.load(auto_class, unneeded))

    def store(self, tokenizer: PreTrainedTokenizerBase, *, encodes: bool = True, decodes: bool = False) -> Vocabulary:
        """It is checked in the directions in which the task uses it."""
        in_python = isinstance(tokenizer, PreTrainedTokenizerBase) and not hasattr(tokenizer, "backend_tokenizer")
        file = self.source.checkpoint.file(TOKENIZER) if in_python else None
        vocabulary, self.settings["tokenizer"] = vocabulary_of(tokenizer, encodes, decodes, file)
        (self.folder / TOKENIZER).write_bytes(vocabulary.backend.to_str().encode())
        self.files[TOKENIZER] = None
        return vocabulary

    def held_to_lengths(self, longest: int, usual: int, most: int) -> int:
        """The most tokens that a text may have. With fixed shapes that is `most`, unless the user has chosen."""
        chosen = max(self.options.lengths or [most if self.is_fixed else longest])
        if self.options.lengths and chosen > longest:
            raise UsageError(f"A length is {chosen}, but the model handles {longest} tokens. Use at most that.")
        if chosen < usual and not self.options.lengths:
            self.notes.append(
                f"Texts are limited to {chosen} tokens, of the model's {usual}. For more, give --lengths."
            )
        return min(chosen, longest)

    def text_lengths(self, longest: int, shortest: int = 16) -> list[int]:
        return sorted({min(length, longest) for length in self.options.lengths or ladder(shortest, longest)})

    def rehearse(self, run: Callable[[Any], Expectation], calibrates: bool = True) -> Expectation:
        """`run` gives a model the samples through its own library, and returns the answers."""
        progress.announce(f"Running the model in {self.owner}")
        watching = observing(self.parts, self.scheme == "int4") if calibrates and self.scheme else None
        try:
            with warnings.catch_warnings(action="ignore"):
                if self._tuned is None or watching is not None:
                    with watching or contextlib.nullcontext() as self._observed:
                        found = run(self.parts["model"])
                return found if self._tuned is None else run(self._tuned)
        except PenlightError:
            raise
        except Exception as error:  # tokenizers raises no other class
            raise ConversionError(
                f"{self.source.architecture} fails in {self.owner} on a sample for {self._task.name} "
                f"({type(error).__name__}: {error}). Check that its processor belongs to it."
            ) from error
        finally:
            self._tuned = None

    def rotate_inputs(self) -> None:
        """After the rehearsal, for a model that writes text: there one small error can change all that follows."""
        if self._observed is not None and self.scheme == "dynamic_int8" and self.options.target.rotates_inputs:
            choose_rotations(self.parts, self._observed, self.scheme)

    def signature(
        self,
        name: str,
        function: Callable[..., object],
        samples: Mapping[str, Tensor],
        outputs: Sequence[str],
        dynamic: Mapping[str, Mapping[int, object]] | None = None,
        file: str = MODEL,
    ) -> None:
        """`function` takes the samples by name. `dynamic` has a Dim for each axis of a sample that varies."""
        self._converters.setdefault(file, Converter()).signature(
            name,
            _OverParts(self.parts, function),
            (),
            dict(samples),
            dynamic_shapes={name: dynamic.get(name) for name in samples} if dynamic else None,
            output_names=outputs,
        )

    def run(self, build: Callable[[Job], Check]) -> float:
        """Writes the files. Returns how far the folder is from the model, as a share of the values."""
        check = build(self)
        for file in list(self._converters):
            try:
                self._convert(file)
            except ConversionError as error:
                if file not in self.optional:
                    raise
                self.notes.append(f"{file} was left out: {str(error).splitlines()[0]}")
        self.parts.clear()
        release_memory()  # so that the float weights and the runtime's need not fit in memory together
        progress.announce(f"Checking the folder against {self.owner}")
        self._check = check
        return check(self.opened())

    def _convert(self, file: str) -> None:
        progress.announce(f"Converting {file} ({self.scheme or 'float'})")
        recipe, target = Recipe(self.scheme, self.layers) if self.scheme else None, self.options.target.name
        # Not verified here, since the folder is checked as a whole.
        edge = self._converters.pop(file).convert(
            verify=False, quantize=recipe, calibration=self._observed, target=target
        )
        edge.export(self.folder / file)
        self.files[file] = self.scheme

    def opened(self, runtime: str = "cpu") -> Any:
        return self._task(self.folder, self.settings, Host(torch.get_num_threads(), runtime, caches=False))

    def error_on_target(self) -> float:
        """By the same check, with the files on the target's own runtime. It is 0 where that is not installed."""
        if not self.is_fixed:
            return 0.0
        progress.announce(f"Checking the folder on {(title := TITLES[runtime := str(self.options.target.runtime)])}")
        try:
            if runtime == "js" and TOKENIZER in self.files:
                check_in_javascript(self.folder, self.settings)
            error = self._check(self.opened(runtime))
        except (NoGpuError, NoRunnerError) as missing:
            self.notes.append(f"The folder was not checked on {title}. {missing}")
            return 0.0
        except ExecutionError as failure:
            raise ParityError(f"{failure}\nThat is a gap in Penlight; please report it. --target cpu works.") from None
        self.checked_on.append(title)
        return error

    def finish(self, error: float) -> None:
        for step in self.last_steps:
            step()
        files = dict(sorted(self.files.items()))
        document = {
            "task": self._task.name,
            "kind": self._task.kind,
            "target": self.options.target.name,
            "quantize": files[MODEL],
            "files": files,
            "bytes": {name: (self.folder / name).stat().st_size for name in files},
            "source": self.source.origin(),
            "checked_against": f"{self.owner} {importlib.metadata.version(self.owner)}",
            "checked_on": self.checked_on,
            "error": float(f"{error:.2g}"),
            "settings": self.settings,
        }
        write_manifest(self.folder, document)
