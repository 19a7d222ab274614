"""`cf.keep_groups`, DAPO's dynamic sampling, as a gate: which groups pass, and when a step has enough of them."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from chatflow.data.batch import Batch, group_runs
from chatflow.flow.call import current_call
from chatflow.flow.graph import Node
from chatflow.records.errors import RunFailed
from chatflow.records.header import MetricSum


def as_gate(keep: Node) -> Node:
    """The node that runs for a traced `cf.keep_groups`."""
    passes, max_rounds = keep.args
    return replace(
        keep, kind="system", function=passing_groups, args=(passes,), gate=KeepGroups(max_rounds, keep.where)
    )


def passing_groups(passes: Any) -> Batch:
    """A row for each group in which every row passes. It runs on an op worker."""
    if not isinstance(passes, torch.Tensor) or passes.dtype != torch.bool:
        raise RunFailed("cf.keep_groups needs True or False for each row")
    (ids,) = current_call().mini_batches
    return Batch([ids[run[0]][:1] for run in group_runs(ids) if passes[run].all()], {})


@dataclass(frozen=True)
class KeepGroups:
    """The `Gate` that samples new prompts until a step has as many groups as prompts, for at most `max_rounds`."""

    max_rounds: int
    where: str  # the user's file and line

    def wants_more(self, passed: int, wanted: int, rounds: int) -> bool:
        return passed < wanted and rounds < self.max_rounds

    def close(self, step: int, passed: int, wanted: int, rounds: int, unscored_cause: str = "") -> dict[str, MetricSum]:
        shortfall = f"{self.where}: {passed} of {rounds * wanted} groups passed cf.keep_groups in step {step}"
        if not passed:
            unscored = f"\nSamples were left unscored: {unscored_cause}" if unscored_cause else ""
            raise RunFailed(
                f"{shortfall}. Check the reward and the prompts' difficulty, or raise max_rounds.{unscored}"
            )
        if passed < wanted:
            logging.getLogger("chatflow").warning("%s, so it trains on fewer than %d", shortfall, wanted)
        return {"rounds": MetricSum(rounds, 1, "sum"), "passed": MetricSum(passed, rounds * wanted)}
