"""Copies as little of a model as it takes to replace some of its layers."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable

import torch
from torch import nn

Model = Callable[..., object]


def shallow_copy(module: nn.Module, **members: object) -> nn.Module:
    """With tables of its own, and the same things in them. `members` override those of its class."""
    kind = type(module)
    twin: nn.Module = object.__new__(type(kind.__name__, (kind,), members) if members else kind)
    tables = {name: copy.copy(vars(module)[name]) for name in vars(nn.Module()) if name in vars(module)}
    vars(twin).update(vars(module) | tables)
    return twin


def rebuilt(model: Model, replace: Callable[[nn.Module], nn.Module | None]) -> Model:
    """`replace` gives a layer's substitute or None. The result is `model` itself if nothing was replaced."""
    done: dict[int, nn.Module] = {}

    def module_of(module: nn.Module) -> nn.Module:
        if id(module) not in done:
            done[id(module)] = module  # a module may hold its parent
            twin = module if (substitute := replace(module)) is None else substitute
            children = {} if isinstance(twin, torch.jit.ScriptModule) else dict(vars(twin)["_modules"])
            for name, child in children.items():
                if child is not None and (new := module_of(child)) is not child:
                    twin = shallow_copy(module) if twin is module else twin
                    vars(twin)["_modules"][name] = new
            done[id(module)] = twin
        return done[id(module)]

    def named(value: object) -> object:
        return module_of(value) if isinstance(value, nn.Module) else value

    if isinstance(model, nn.Module):
        return module_of(model)
    if inspect.ismethod(model) and isinstance(owner := model.__self__, nn.Module):
        return model if (twin := module_of(owner)) is owner else getattr(twin, model.__name__)
    if isinstance(model, functools.partial):
        function, args = rebuilt(model.func, replace), tuple(map(named, model.args))
        keywords = {name: named(value) for name, value in model.keywords.items()}
        same = function is model.func and all(id(twin) == key for key, twin in done.items())
        return model if same else functools.partial(function, *args, **keywords)
    return _with_names(model, named) if inspect.isfunction(model) else model


def _with_names(function: types.FunctionType, replace: Callable[[object], object]) -> Model:
    """A copy of the function in whose closure and globals `replace` has had its way."""
    try:
        found = inspect.getclosurevars(function)
    except ValueError:  # a closure cell that is still empty
        return function
    changed = {
        name: new for name, old in {**found.globals, **found.nonlocals}.items() if (new := replace(old)) is not old
    }
    if not changed:
        return function
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(types.CellType(changed[name]) if name in changed else cell for name, cell in cells)
    names = function.__globals__ | changed
    twin = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
