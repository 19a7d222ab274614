"""How far two results are apart, and how far rounding alone may put them. docs/troubleshooting.md says why."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chatflow.data.batch import Batch, columns_of, ids_of
from chatflow.verify.networks import NetworkKind
from chatflow.verify.sketches import Sketches


@dataclass(frozen=True)
class Tolerances:
    """The largest differences that rounding explains, in one dtype."""

    outputs: float
    gradient: float
    rounded_weights: float


TOLERANCES = {
    torch.float32: Tolerances(outputs=1e-4, gradient=1e-3, rounded_weights=1e-5),
    torch.bfloat16: Tolerances(outputs=2**-4, gradient=2**-3, rounded_weights=2**-7),
}
_SMALL_GRADIENT = 0.1  # of the whole one. A tensor's smaller gradient may be all rounding, and counts as this large
_SMALL_NUMBER = 1e-3  # likewise, for a number in a result


def output_distance(kind: NetworkKind, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The mean absolute difference: in nats for a policy, and else in units of the outputs' size, if above 1."""
    ours, theirs = kind.join(actual).double(), kind.join(expected).double()
    if not ours.numel():
        return 0.0
    errors = (ours - theirs).abs().where(ours != theirs, 0.0)
    if kind is NetworkKind.POLICY:
        return _finite(float(errors.mean(1).max()))
    return _finite(float(errors.mean() / theirs.abs().mean().clamp(min=1)))


def gradient_distance(actual: Sketches, expected: Sketches) -> tuple[float, str]:
    """The relative error of the whole gradient, or of the worst tensor's if that is larger, and that tensor."""
    errors, sizes = _errors(actual, expected)
    whole = max(math.hypot(*sizes.values()), 1e-30)
    relative = {name: error / max(sizes.get(name, 0.0), _SMALL_GRADIENT * whole) for name, error in errors.items()}
    worst = max(relative, key=relative.__getitem__)
    return _finite(max(relative[worst], math.hypot(*errors.values()) / whole)), worst


def weights_distance(actual: Sketches, expected: Sketches) -> tuple[float, str]:
    """The relative error of the worst tensor, and its name."""
    errors, sizes = _errors(actual, expected)
    return max((error / max(sizes.get(name, 0.0), _SMALL_NUMBER), name) for name, error in errors.items())


def _errors(actual: Sketches, expected: Sketches) -> tuple[dict[str, float], dict[str, float]]:
    errors = dict.fromkeys(actual.keys() ^ expected.keys(), math.inf)
    for name in expected:
        if name in actual:
            errors[name] = _finite(float(np.linalg.norm(actual[name].astype(float) - expected[name])))
    return errors, {name: float(np.linalg.norm(each.astype(float))) for name, each in expected.items()}


def batch_distance(actual: Sequence[Batch], expected: Sequence[Batch]) -> float:
    """The worst column's relative error. Each side comes in pieces, and a row may be in several of `actual`."""
    ours, theirs = _rows(actual), dict(_rows(expected))
    if {row for row, _ in ours} != theirs.keys():
        return math.inf
    names = {name for batch in (*actual, *expected) if len(batch) for name in columns_of(batch)}
    columns = (([values.get(name) for _, values in ours], [theirs[row].get(name) for row, _ in ours]) for name in names)
    return max((value_distance(*pair) for pair in columns), default=0.0)


def _rows(batches: Sequence[Batch]) -> list[tuple[Any, dict[Any, Any]]]:
    return [
        (row, {name: column[position] for name, column in columns_of(batch).items()})
        for batch in batches
        for position, row in enumerate(ids_of(batch))
    ]


def value_distance(actual: Any, expected: Any) -> float:
    """The relative error, in norm, of all the real numbers in two nested values. Infinite if all else is not equal."""
    numbers: tuple[list[Any], list[Any]] = [np.zeros(0)], [np.zeros(0)]
    if _structure(actual, numbers[0]) != _structure(expected, numbers[1]):
        return math.inf
    ours, theirs = (np.concatenate(each) for each in numbers)
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return math.inf
    size = max(float(np.linalg.norm(theirs[finite])), _SMALL_NUMBER * math.sqrt(max(finite.sum(), 1)))
    return _finite(float(np.linalg.norm(ours[finite] - theirs[finite])) / size)


def _structure(value: Any, numbers: list[Any]) -> Any:
    """What must be exactly equal in a value. Its real numbers are moved to `numbers`."""
    if isinstance(value, Tensor):
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype.kind != "f":
        return value.tolist()
    if isinstance(value, np.ndarray | np.number | int | float):
        numbers.append(np.ravel(value).astype(float))
        return np.shape(value)
    if isinstance(value, Mapping):
        return {key: _structure(value[key], numbers) for key in sorted(value, key=repr)}
    if isinstance(value, list | tuple):
        return [_structure(item, numbers) for item in value]
    has_equality = type(value).__eq__ is not object.__eq__  # type: ignore[comparison-overlap]
    return value if has_equality else (type(value).__name__, _structure(getattr(value, "__dict__", {}), numbers))


def _finite(distance: float) -> float:
    return math.inf if math.isnan(distance) else distance
