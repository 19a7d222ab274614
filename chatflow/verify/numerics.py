"""Compares what a real network computed, its outputs, gradients and synced weights, with the plain one's."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from chatflow.data.batch import Batch
from chatflow.models.rows import unbranched
from chatflow.roles.sequences import token_rows
from chatflow.verify.distances import TOLERANCES, gradient_distance, output_distance, value_distance, weights_distance
from chatflow.verify.findings import Comparison
from chatflow.verify.networks import NetworkKind
from chatflow.verify.observer import Observation, ObservedUpdate, RowOutput, Snapshot, tokens_key
from chatflow.verify.plain import PlainNetwork
from chatflow.verify.playback import LossGradient
from chatflow.verify.sketches import Sketches, sketch_all

_SAMPLER = (
    "The sampler computes another distribution than the model: it loses precision in attention or the head, its KV "
    "cache is wrong, or its weights are. Try the other engine, or dtype: float32 for this model."
)
_FORWARD = (
    "The forward pass differs from transformers' own: rows of a pack may see each other, or the split over ranks, "
    "or a kernel, may be wrong. Try micro_batch_tokens: 1, which packs no rows together, and then tp, pp, cp and ep "
    "of 1."
)
_LOSS = (
    "The loss depends on which rows share a micro-batch: it takes a mean, a deviation or a maximum over them, draws "
    'random numbers, or keeps state. Compute such a figure in an op with scope="batch" and pass it in, or declare '
    '@cf.loss(scope="group") if it needs only one prompt\'s rows.'
)
_GRADIENT = (
    "The gradient that the optimizer got on rank {rank} is not the loss's, above all in {weight}. It may not have "
    "been summed over all ranks, or the backward pass is wrong. Try one device, and then another parallel.zero."
)
_SENSITIVE = (
    "bfloat16 alone moves its {what} far from float32's, in plain transformers too, so the tolerance is twice that "
    "distance. With dtype: float32 the check is sharper."
)
_ROUNDINGS = 12
"""One token can make most of a result's rounding error, so the errors of two roundings may differ tenfold."""


def compare_samples(network: PlainNetwork, seqs: Batch, trainers: Sequence[RowOutput]) -> Iterator[Comparison]:
    """The sampler's log-probs of the tokens that it drew. `trainers` are the run's own, by the same weights."""
    rows = unbranched(token_rows(seqs, next(iter(seqs["sampled_by"]), None)))
    logprobs = torch.cat([torch.zeros(0), *map(torch.tensor, seqs["logprobs"])])
    outputs = NetworkKind.POLICY.split(torch.stack([logprobs, torch.zeros_like(logprobs)]), rows)
    sampled = list(map(RowOutput, rows, outputs))
    yield (plain := compare_outputs(network, sampled, causes=_SAMPLER))
    # Where rounding moves a model far, only the trainer rounds as the sampler does, and those two must still agree.
    by_row, tolerance = {tokens_key(each.row): each.output for each in trainers}, TOLERANCES[network.dtype].outputs
    if plain.tolerance > tolerance and (shared := [each for each in sampled if tokens_key(each.row) in by_row]):
        ours, theirs = [each.output[:1] for each in shared], [by_row[tokens_key(each.row)][:1] for each in shared]
        yield Comparison(
            "log-probs, with the trainer's", output_distance(network.kind, ours, theirs), tolerance, _SAMPLER
        )


def compare_outputs(
    network: PlainNetwork,
    recorded: Sequence[RowOutput],
    expected: Sequence[Tensor] | None = None,
    causes: str = _FORWARD,
) -> Comparison:
    """The run's outputs against the plain network's, which are `expected` if they are known in float32 already."""
    kind, tolerance = network.kind, TOLERANCES[network.dtype].outputs
    recorded = list(map(_by_value, recorded))
    rows, actual = [each.row for each in recorded], [each.output for each in recorded]
    entropy = _has_entropy(kind, actual)
    expected = expected or network.outputs(rows, torch.float32, entropy)

    def rounded(draw: int) -> tuple[float, float]:
        outputs = network.outputs(rows, network.dtype, entropy, draw)
        return output_distance(kind, actual, outputs), output_distance(kind, outputs, expected)

    exact = Comparison(kind.value, output_distance(kind, actual, expected), tolerance, causes)
    return exact if network.dtype == torch.float32 else allow_for_rounding(exact, rounded)


def _by_value(recorded: RowOutput) -> RowOutput:
    """Rounding may swap two of the likeliest tokens, so their ids are not compared.

    Instead their log-probs must be those of the recorded ids, and must also be the largest that there are.
    """
    row, output = recorded
    if not row.top:
        return recorded
    own, logprobs, ids = output.split_with_sizes([2, row.top, row.top])
    return RowOutput(replace(row, ids=ids.T.long().numpy()), torch.cat([own, logprobs, logprobs]))


def allow_for_rounding(comparison: Comparison, rounded: Callable[[int], tuple[float, float]]) -> Comparison:
    """Repeats a failed comparison with the reference in the run's own dtype, until one of its roundings explains it.

    `rounded(draw)` gives the distances of one such result from the run's result and from float32's.
    """
    for draw in range(_ROUNDINGS):
        if comparison.difference <= comparison.tolerance:
            break
        from_run, from_float32 = rounded(draw)
        comparison = replace(comparison, difference=min(comparison.difference, from_run))
        if comparison.tolerance < 2 * from_float32 < math.inf:
            comparison = replace(comparison, tolerance=2 * from_float32, note=_SENSITIVE.format(what=comparison.what))
    return comparison


def compare_update(
    network: PlainNetwork, loss: LossGradient, ranks: Sequence[ObservedUpdate], max_norm: float | None
) -> Iterator[Comparison]:
    """One optimizer step, in the order in which it is computed."""
    kind, tolerance = network.kind, TOLERANCES[network.dtype].gradient
    rows, entropy = [each.row for each in loss.outputs], _has_entropy(kind, [each.output for each in loss.outputs])
    upstream = [kind.with_probe(gradient) for gradient in loss.apart]

    def plain(dtype: torch.dtype, draw: int = 0) -> tuple[list[Tensor], Sketches, float]:
        outputs, gradients = network.gradients(rows, upstream, dtype, entropy, draw)
        norm = math.hypot(*(float(each.norm(dim=-1).double().norm()) for each in gradients.values()))
        clip = min(1.0, (max_norm or math.inf) / (norm + 1e-6))
        return outputs, {name: clip * each for name, each in sketch_all(gradients.items()).items()}, norm

    def distance(expected: Sketches, norm: float) -> tuple[float, str, int]:
        """Clipping hides a wrong scale, so the norm from before it counts too."""
        found = []
        for rank, update in enumerate(ranks):
            error, weight = gradient_distance(update.gradients, expected)
            found.append((max(error, abs(update.result.grad_norm - norm) / max(norm, 1e-30)), weight, rank))
        return max(found, key=lambda each: each[0])

    outputs, expected, norm = plain(torch.float32)
    yield compare_outputs(network, loss.outputs, outputs)
    yield _compare_micro_batches(kind, loss)
    if not math.isfinite(norm):
        skipped = all(update.result.skipped for update in ranks)
        note = "its gradient was not finite, so an update was not compared."
        causes = "The gradient is not finite, and the run did not skip the update."
        yield Comparison("gradient", 0.0 if skipped else math.inf, tolerance, causes, note=note)
        return

    def rounded(draw: int) -> tuple[float, float]:
        _, gradients, own_norm = plain(network.dtype, draw)
        return distance(gradients, own_norm)[0], gradient_distance(gradients, expected)[0]

    difference, weight, rank = distance(expected, norm)
    exact = Comparison("gradient", difference, tolerance, _GRADIENT.format(rank=rank, weight=weight))
    yield exact if network.dtype == torch.float32 else allow_for_rounding(exact, rounded)
    yield compare_ranks([update.after for update in ranks])


def _compare_micro_batches(kind: NetworkKind, loss: LossGradient) -> Comparison:
    apart, together = kind.join(loss.apart), kind.join(loss.together)
    size = float(torch.cat([apart, together]).nan_to_num(0, 0, 0).abs().max())
    note = None if size else "its loss had no gradient in an update, as when all rewards are equal."
    difference = value_distance(apart / (size or 1), together / (size or 1))
    return Comparison("loss in other micro-batches", difference, TOLERANCES[torch.float32].gradient, _LOSS, note=note)


def compare_ranks(snapshots: Sequence[Snapshot]) -> Comparison:
    """After a change, all ranks must hold the same bits. The difference is the number of entries that do not."""
    first = snapshots[0].checksums
    odd = sorted({name for each in snapshots for name, own in each.checksums.items() if first.get(name, own) != own})
    causes = f"The ranks no longer hold the same {', '.join(odd[:3])}: a change was not summed over all of them."
    return Comparison("state across ranks", len(odd), 0, causes)


def compare_sync(
    source: PlainNetwork, target: PlainNetwork, mix: float, ranks: Sequence[Observation], merges: bool
) -> Comparison:
    """The receivers' weights against the sender's. `merges` says that the sender adds adapters in."""
    expected: Mapping[str, Tensor] = source.merged()
    if mix != 1:
        expected = {name: own.lerp(expected[name], mix) for name, own in target.merged().items()}
    sketches = sketch_all((name, weight.to(target.dtype)) for name, weight in expected.items())
    difference, weight, rank = max((*weights_distance(seen.synced, sketches), at) for at, seen in enumerate(ranks))
    rounded = merges or mix != 1
    coarsest = max(TOLERANCES[each.dtype].rounded_weights for each in (source, target))
    tolerance = coarsest if rounded else TOLERANCES[torch.float32].rounded_weights
    causes = f"After a weight sync, rank {rank} of the copy does not hold the sender's {weight}: the sync missed it."
    return Comparison("synced weights", difference, tolerance, causes)


def _has_entropy(kind: NetworkKind, outputs: Sequence[Tensor]) -> bool:
    return kind is NetworkKind.POLICY and any(bool(output[1].any()) for output in outputs)
