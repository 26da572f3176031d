"""What each runtime takes, and how a file is checked on it. Nothing here imports torch."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from penlight.errors import UsageError
from penlight.targets.releases import for_release
from penlight.targets.target import Target


@functools.cache
def all_targets() -> dict[str, Target]:
    """A module here defines one by having a `TARGET`."""
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {module.TARGET.name: module.TARGET for module in modules if hasattr(module, "TARGET")}


def target_named(name: object, min_runtime: str | None = None) -> Target:
    if not isinstance(name, str) or name not in all_targets():
        raise UsageError(f"target must be one of {tuple(all_targets())}, but is {name!r}.")
    return all_targets()[name] if min_runtime is None else for_release(all_targets()[name], min_runtime)
