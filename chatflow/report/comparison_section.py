"""Puts comparisons into words, which the page and the terminal share."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from chatflow.report.bootstrap import FEW_CHANGES, FEW_PROMPTS, LEVEL
from chatflow.report.comparison import Comparison, Comparisons, PromptPair
from chatflow.report.sample_text import size_in_page

_SHOWN_BYTES = 512 << 10  # of the prompts that changed most, in all comparisons


def comparison_lines(comparisons: Comparisons) -> Iterator[str]:
    for each in comparisons.results:
        yield _title(each)
        yield from (f"  {line}" for line in (_figures(each), _verdict(each), *_cautions(each)))
    yield from _notes(comparisons)


def comparison_section(comparisons: Comparisons) -> dict[str, Any]:
    room = _SHOWN_BYTES / max(len(comparisons.results), 1)
    return {"results": [_describe(each, room) for each in comparisons.results], "notes": _notes(comparisons)}


def _describe(comparison: Comparison, room: float) -> dict[str, Any]:
    difference, prompts = comparison.difference, list(map(_side_by_side, comparison.most_changed))
    return {
        "set": comparison.set_name,
        "runs": comparison.runs,
        "steps": comparison.steps,
        "mean": difference.mean,
        "interval": [difference.low, difference.high] if difference.has_spread else None,
        "within_noise": difference.is_within_noise,
        "changed": difference.higher + difference.lower,
        "title": _title(comparison),
        "figures": _figures(comparison),
        "verdict": _verdict(comparison),
        "cautions": list(_cautions(comparison)),
        "prompts": prompts[: sum(size <= room for size in accumulate(map(size_in_page, prompts)))],
    }


def _side_by_side(pair: PromptPair) -> dict[str, Any]:
    sides = [
        {"mean": each.reward, "scored": each.scored, "sample": each.typical | {"prompt": None}}
        for each in (pair.baseline, pair.other)
    ]
    return {"prompt": pair.baseline.typical["prompt"], "difference": pair.difference, "sides": sides}


def _title(comparison: Comparison) -> str:
    baseline, other = (f"{run} at step {step:,}" for run, step in zip(comparison.runs, comparison.steps, strict=True))
    return f"Held-out set {comparison.set_name}: {other} against {baseline}"


def _figures(comparison: Comparison) -> str:
    difference, (before, after) = comparison.difference, comparison.rewards
    interval = f"{LEVEL:.0%} interval {_signed(difference.low)} to {_signed(difference.high)}"
    equal = difference.prompts - difference.higher - difference.lower
    return (
        f"Reward {after:.4g} against {before:.4g}, a difference of {_signed(difference.mean)} "
        f"({interval if difference.has_spread else 'no interval'}) on {_count(difference.prompts, 'prompt')}: "
        f"{difference.higher:,} higher, {difference.lower:,} lower, {equal:,} equal."
    )


def _verdict(comparison: Comparison) -> str:
    difference = comparison.difference
    if not difference.higher + difference.lower:
        return "Within noise: every prompt has the same reward in both runs."
    if difference.p_value is None:
        return "Within noise: the interval includes 0, so these prompts do not show that either run is better."
    if difference.is_within_noise:
        although = "although the interval leaves out 0, " if difference.has_spread else ""
        return (
            f"Within noise: {although}swapping the runs at random, prompt by prompt, gives as large a difference "
            f"{difference.p_value:.1%} of the time."
        )
    baseline, other = comparison.runs
    return f"Beyond noise: {other} scores {'higher' if difference.mean > 0 else 'lower'} than {baseline}."


def _cautions(comparison: Comparison) -> Iterator[str]:
    def by_run(counts: tuple[int, int], noun: str) -> str:
        return " and ".join(
            f"{_count(count, noun)} of {run}" for count, run in zip(counts, comparison.runs, strict=True) if count
        )

    difference = comparison.difference
    changed = difference.higher + difference.lower
    if comparison.steps[0] != comparison.steps[1]:
        yield "These are the runs' last evaluations, whose steps differ, so one run has had more training."
    if not difference.has_spread:
        yield "All prompts have the same difference, so a bootstrap gives no interval. Others may not have it."
    elif difference.prompts < FEW_PROMPTS:
        yield f"With fewer than {FEW_PROMPTS} prompts the interval is unreliable, and usually too narrow."
    elif changed < FEW_CHANGES:
        yield f"With only {_count(changed, 'prompt')} changed the interval is unreliable, and usually too narrow."
    if any(comparison.unshared):
        yield f"Left out, since the other run lacks them: {by_run(comparison.unshared, 'prompt')}."
    if any(comparison.unscored_prompts):
        yield f"Left out of both runs, for having no scored sample: {by_run(comparison.unscored_prompts, 'prompt')}."
    if any(comparison.unscored_samples):
        yield f"Left out of their prompts' means, for being unscored: {by_run(comparison.unscored_samples, 'sample')}."


def _notes(comparisons: Comparisons) -> list[str]:
    notes, count = list(comparisons.notes), len(comparisons.results)
    if count:
        notes.append(
            "The interval is over prompts, not over training seeds: training again could give another difference."
        )
    if count > 1:
        notes.append(
            f"Each of the {count} comparisons is judged alone, and may pass for a real difference by chance "
            f"{1 - LEVEL:.0%} of the time."
        )
    return notes


def _signed(value: float) -> str:
    return f"{value:+.3g}" if value else "0"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
