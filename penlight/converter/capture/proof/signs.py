"""Singular vectors and eigenvectors have no defined sign, so a model converts only if its results do without one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from penlight.converter.capture.paths import coverage
from penlight.converter.capture.program import Captured
from penlight.converter.capture.proof.forced import SameNoise, differ, scripts
from penlight.converter.locations import traced_source
from penlight.errors import Problem, UnsupportedOpsError

aten = torch.ops.aten

_VECTORS = {
    **dict.fromkeys((aten.linalg_svd.default, aten._linalg_svd.default, aten.svd.default), (0, 2)),
    **dict.fromkeys((aten.linalg_eigh.default, aten._linalg_eigh.default), (1,)),
}
"""Which of an op's results they are."""
_ADVICE = (
    "Its vectors are defined only up to sign, and the results {}, so no file could promise PyTorch's. Fix each "
    "vector's sign, as v * v[..., :1, :].sign() does for columns, or use torch.linalg.svdvals or eigvalsh."
)


class _Turning(TorchDispatchMode):
    """Gives other vectors that are as valid."""

    def __init__(self, is_flipped: Callable[[int], bool | None]) -> None:
        super().__init__()
        self._is_flipped, self.count = is_flipped, 0

    def _signs(self, like: Tensor) -> Tensor:
        first, self.count = self.count, self.count + like.numel()
        signs = [-1 if self._is_flipped(number) else 1 for number in range(first, self.count)]
        return like.new_tensor(signs).reshape(like.shape).unsqueeze(-2)

    def _columns(self, vectors: Tensor, signs: Tensor) -> Tensor:
        """Those beyond the singular values are any basis of what is left."""
        paired, rest = vectors.tensor_split([signs.shape[-1]], -1)
        rest = rest.roll(1, -1) if self._is_flipped(0) else rest
        return torch.cat([paired * signs, rest * self._signs(rest.sum(-2))], -1)

    def __torch_dispatch__(
        self,
        func: Callable[..., Sequence[Tensor]],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        results = func(*args, **(kwargs or {}))
        if func is aten._linalg_eigh.default and results[1].numel():
            return results[0], results[1] * self._signs(results[0])
        if func is aten._linalg_svd.default and results[0].numel():
            signs = self._signs(results[1])
            return self._columns(results[0], signs), results[1], self._columns(results[2].mT, signs).mT
        return results


def _first_use(body: fx.GraphModule) -> fx.Node | None:
    nodes = (node for module in body.modules() if isinstance(module, fx.GraphModule) for node in module.graph.nodes)
    picks = (node.args for node in nodes if node.target is operator.getitem and node.users)
    return next((op for op, index in picks if index in _VECTORS.get(op.target, ())), None)  # type: ignore[union-attr,misc]


def _run(model: Captured, inputs: Sequence[Tensor], turning: _Turning) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), SameNoise(), turning:
        outputs = coverage.run_body(model.body, model.feed(inputs), lambda _, outcome: outcome)
    return [torch.as_tensor(outputs[index]) for index in (*model.results, *model.updates.values())]


def _matter(model: Captured, inputs: Sequence[Tensor]) -> bool | None:
    """None if PyTorch gives no answer on these inputs."""
    run = functools.partial(_run, model, inputs)
    try:
        expected = run(plain := _Turning(lambda _: False))
    except Exception:
        return None
    try:
        return any(any(map(differ, run(_Turning(script)), expected)) for script in scripts(range(plain.count)))
    except Exception:
        return True


def refuse_results_with_signs(model: Captured, signature: str) -> None:
    if (node := _first_use(model.body)) is None:
        return
    samples = model.samples.tensors
    tried = [samples, *coverage.random_variations(samples), *coverage.inputs_for_other_sides(model)]
    found = [_matter(model, inputs) for inputs in tried if inputs is samples or coverage.ends_on(model, inputs)]
    if any(found) or False not in found or coverage.unverified_sides(model, tried):
        advice = _ADVICE.format("depend on that" if any(found) else "may depend on that where no input has led")
        raise UnsupportedOpsError([Problem(traced_source(node), advice)], signature)
