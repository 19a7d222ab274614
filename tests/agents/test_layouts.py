"""Agents' episodes on several ranks, against one rank."""

import functools

import pytest
import torch

from chatflow import losses
from chatflow.data.batch import ids_of
from chatflow.data.branches import BRANCHES
from chatflow.flow.call import Call, running
from chatflow.parallel.rendezvous import local_mesh
from scripts.harness.driven_roles import SGD, DrivenRole, combined
from scripts.harness.ranks import run_ranks
from scripts.harness.runs import assert_same_update
from tests.agents.test_invariant import Wanderer


def one_step(mesh, path, zero=0, budget=100, in_slices=False):
    """At the lower budget some episodes take several passes, and the replicas have different numbers of those."""
    driven = DrivenRole(
        mesh,
        "policy",
        path,
        optimizer=SGD,
        parallel={"zero": zero},
        micro_batch_tokens=budget,
        run={"episodes": {"max_turns": 64}},
    )
    before, prompts, agent = driven.weights(), driven.prompts(3), Wanderer(pauses=mesh.size)
    if in_slices:
        with running(Call("generate", 1)):  # whose name seeds the samples
            driven.role.begin_rollouts("key", prompts, agent=agent)
        while driven.role.unfinished_rollouts()["key"]:
            driven.call(1, "advance_rollouts", 0.01)
            driven.role.generator.reset_cache()  # as new weights in mid-turn do
        seqs = driven.call(1, "collect_rollouts", "key")
    else:
        seqs = driven.call(1, "generate", prompts, agent=agent)
    logprobs = driven.call(1, "logprobs", seqs)
    for row, branches, own in zip(ids_of(seqs), seqs[BRANCHES], logprobs, strict=True):
        driven.outputs[row] = [torch.tensor(branch.tokens) for branch in branches.each], own
    advantages = [reward - 3 for reward in seqs["env_reward"]]
    driven.call(1, "train", losses.clip_sequence, seqs, rows=ids_of(seqs), advantages=advantages, old=logprobs)
    return driven.report() | {"before": before}


@functools.cache
def on_one_rank(path):
    return one_step(local_mesh(torch.device("cpu")), path, budget=10**6)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [({"tp": 2}, {"in_slices": True}), ({"pp": 2}, {}), ({"cp": 2}, {}), ({}, {"zero": 3})],
    ids=["tp2 in slices", "pp2", "cp2", "zero3"],
)
def test_a_step_matches_one_rank(shelf, layout, settings):
    ours = combined(run_ranks(one_step, 2, shelf.lm, **layout, **settings), 2 if layout else 1)
    expected = on_one_rank(shelf.lm)
    assert sum(len(branches) for branches, _ in expected["outputs"].values()) > 12
    torch.testing.assert_close(ours["outputs"], expected["outputs"], rtol=0, atol=1e-4)
    assert_same_update(expected["before"], ours["weights"], expected["weights"])
