"""The routers' balancing loss, the experts' load and routing replay on one rank, against plain transformers."""

import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from chatflow import losses
from chatflow.data.batch import from_records, ids_of, records_of
from chatflow.data.branches import BRANCHES, Branch, Branches
from chatflow.data.routing import Routing, routings_of, with_routing, without_routing
from chatflow.models import probe
from chatflow.parallel.rendezvous import local_mesh
from scripts.harness.driven_roles import DrivenRole
from scripts.harness.families import load_plain, save_family
from scripts.harness.runs import assert_same_update
from tests.engines import INSTANT

SGD = {"name": "sgd", "lr": 0.1, "max_grad_norm": None}
COEFFICIENT = 2.0
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def saved(family, balanced=False):
        changes = {"output_router_logits": True, "router_aux_loss_coef": COEFFICIENT} if balanced else {}
        return save_family(tmp_path_factory.mktemp(family), family, **changes, **GROUPS if "deepseek" in family else {})

    return saved


def start(path, padded=False, **settings):
    find_obstacle = (lambda _: "it is asked to") if padded else probe.find_obstacle
    with mock.patch.object(probe, "find_obstacle", find_obstacle):
        driven = DrivenRole(local_mesh(torch.device("cpu")), "policy", path, optimizer=SGD, **settings)
    assert driven.role.model.network.packed != padded
    return driven


def padded(arrays):
    return pad_sequence([torch.tensor(array) for array in arrays], batch_first=True)


def plain_nll(model, tokens, masks, **options):
    """The mean over the scored tokens at the run's temperature, with the model's whole output."""
    ids, scored = padded(tokens), padded(masks)[:, 1:]
    output = model(ids, attention_mask=padded([np.ones_like(row) for row in tokens]), **options)
    return torch.nn.functional.cross_entropy(output.logits[:, :-1][scored] / 0.8, ids[:, 1:][scored]), output


def assert_steps_by(loss, model, driven):
    loss.backward()
    before = {name: weight.detach() for name, weight in model.named_parameters()}
    expected = {name: weight.detach() - SGD["lr"] * weight.grad for name, weight in model.named_parameters()}
    after = driven.weights()
    assert_same_update(before, after, expected)
    routers = [name for name in expected if name.endswith((".gate.weight", ".router.weight"))]
    assert_same_update(before, *({name: each[name] for name in routers} for each in (after, expected)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"micro_batch_tokens": 1000}),
        ("qwen3_moe", {"micro_batch_tokens": 1, "activation_checkpointing": True}),
        ("mixtral", {"padded": True, "micro_batch_tokens": 60}),
        ("gpt_oss", {}),
        ("qwen3_next", {"activation_checkpointing": True}),
    ],
)
def test_the_balancing_loss_is_that_of_transformers_on_one_padded_batch(saved, family, settings):
    driven, model = start(saved(family, True), **settings), load_plain(saved(family, True))
    seqs = driven.call(1, "encode", driven.prompts(1), "chosen", "rejected")
    driven.call(1, "train", losses.nll, seqs, rows=ids_of(seqs))
    nll, output = plain_nll(model, seqs["tokens"], seqs["mask"])
    assert_steps_by(nll + COEFFICIENT * output.aux_loss, model, driven)

    metrics, real = driven.metrics[1], padded([np.ones_like(mask) for mask in seqs["mask"]]).flatten()
    assert metrics["router_loss"].value == pytest.approx(output.aux_loss.item(), rel=1e-5)
    load = torch.stack([each[real].topk(2).indices.flatten().bincount(minlength=4) for each in output.router_logits])
    busiest = load.amax(1) / load.double().mean(1)
    assert metrics["expert_load"].value == pytest.approx(busiest.mean().item())
    assert metrics["expert_load_max"].value == pytest.approx(busiest.max().item())
    assert metrics["experts_idle"].value == pytest.approx((load == 0).double().mean().item())


@pytest.mark.parametrize("budget", [12, 1000])
def test_a_token_that_branches_share_counts_once(saved, budget):
    driven, model = start(saved("mixtral", True), micro_batch_tokens=budget), load_plain(saved("mixtral", True))
    trunk = np.arange(10, 19)
    tokens = [np.r_[trunk, 30, 31], np.r_[trunk[:7], 40, 41, 42], np.r_[trunk, 50]]
    masks = [np.arange(len(row)) >= first for row, first in zip(tokens, (4, 7, 9), strict=True)]
    branches = tuple(Branch(*pair, 4, None, None, [], [], "", "stop") for pair in zip(tokens, masks, strict=True))
    episode = {"tokens": tokens[-1], "mask": masks[-1], "length": 11, "sampled_by": None, BRANCHES: Branches(branches)}
    driven.call(1, "train", losses.nll, from_records([(0,)], [episode]), rows=[(0,)])

    nll, output = plain_nll(model, tokens, masks)
    counted = padded([np.ones_like(masks[0]), *masks[1:]])
    assert_steps_by(nll + COEFFICIENT * load_balancing_loss_func(output.router_logits, 4, 2, counted), model, driven)


def routers_of(model):
    found = {
        i: getattr(each.mlp, "gate", getattr(each.mlp, "router", None)) for i, each in enumerate(model.model.layers)
    }
    return {index: router for index, router in found.items() if router is not None}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"kv_cache_tokens": 32, "micro_batch_tokens": 5}),  # preempts, and prefills in parts
        ("deepseek_v3", {}),
        ("qwen3_next", {}),
        ("mixtral", {"padded": True, "kv_cache_tokens": 60}),
    ],
)
def test_the_sampler_records_the_experts_that_transformers_chooses(saved, family, settings):
    driven, model = start(saved(family), routing_replay=True, **settings), load_plain(saved(family))
    prompts = driven.prompts(1)
    own_column = from_records(ids_of(prompts), [row | {"_routing": "kept"} for row in records_of(prompts)])
    seqs, chosen = driven.call(1, "generate", own_column, 3, max_new_tokens=12), {}
    assert set(seqs["_routing"]) == {"kept"}
    for index, router in routers_of(model).items():
        router.register_forward_hook(lambda _, __, output, index=index: chosen.update({index: output[2].sort()[0]}))
    for tokens, routing in zip(seqs["tokens"], routings_of(seqs), strict=True):
        model(torch.tensor(tokens[None, :-1]))
        (choice,) = routing.each
        assert choice.dtype == np.uint8 and choice.shape == (len(tokens) - 1, 4, 2)
        assert all(choice[:, index].tolist() == expected.tolist() for index, expected in chosen.items())


@pytest.mark.parametrize("replays", [False, True])
def test_an_update_in_the_middle_of_a_hybrids_rows_leaves_no_gap(saved, replays):
    """No recurrent state outlives its weights. A replay has the older choice of experts, so such rows do not count."""
    driven = start(saved("qwen3_next"), routing_replay=replays)
    driven.call(1, "begin_rollouts", "older", driven.prompts(3), 2)
    driven.call(1, "advance_rollouts", INSTANT), driven.call(1, "advance_rollouts", INSTANT)
    pairs = driven.call(1, "encode", driven.prompts(2), "chosen")
    driven.call(1, "train", losses.nll, pairs, rows=ids_of(pairs))
    driven.call(1, "begin_rollouts", "newer", driven.prompts(2), 2)
    driven.call(1, "advance_rollouts", math.inf)
    for step, key in enumerate(("older", "newer"), 2):
        seqs = driven.call(step, "collect_rollouts", key)
        assert set(np.concatenate(seqs["token_versions"])) == ({0, 1} if key == "older" else {1})
        driven.call(step, "logprobs", seqs)
        gap = driven.metrics[step].get("logprob_gap")
        assert gap is None if replays and key == "older" else gap.value < 1e-4


def normalized(scores):
    return scores / scores.sum(1, keepdim=True)


GATES = {
    "qwen3_moe": lambda logits, choice: normalized(logits.softmax(1).gather(1, choice)),
    "gpt_oss": lambda logits, choice: logits.gather(1, choice).softmax(1),
    "deepseek_v3": lambda logits, choice: 2.5 * normalized(logits.sigmoid().gather(1, choice)),
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"activation_checkpointing": True, "micro_batch_tokens": 60}),
        ("gpt_oss", {"padded": True}),
        ("deepseek_v3", {"micro_batch_tokens": 1000}),
    ],
)
def test_the_trainer_takes_the_recorded_experts_and_weighs_them_itself(saved, family, settings):
    """The choices are random, and a prompt's rows agree in only their first ones."""
    driven, model = start(saved(family), routing_replay=True, **settings), load_plain(saved(family))
    sampled, random = driven.call(1, "generate", driven.prompts(1), 3), np.random.default_rng(0)
    experts, longest = driven.role.model.network.routers.experts, max(map(len, sampled["tokens"]))
    choices = random.random((len(sampled), longest, 4, experts)).argsort()[..., :2].astype(np.uint8)
    choices[:, :2] = choices[0, :2]
    rows = zip(records_of(sampled), choices, strict=True)
    records = [with_routing(without_routing(row), Routing((own[: len(row["tokens"]) - 1],))) for row, own in rows]
    seqs = from_records(ids_of(sampled), records)
    for index, router in routers_of(model).items():
        choice = torch.tensor(choices[:, :, index]).flatten(0, 1).long()
        router.register_forward_hook(lambda _, __, out, choice=choice: (out[0], GATES[family](out[0], choice), choice))

    nll, _ = plain_nll(model, seqs["tokens"], seqs["mask"])
    assert -torch.cat(driven.call(1, "logprobs", seqs)).mean() == pytest.approx(nll.item(), rel=1e-5)
    assert -torch.cat(driven.call(1, "logprobs", sampled)).mean() != pytest.approx(nll.item(), rel=1e-3)
    driven.call(1, "train", losses.nll, seqs, rows=ids_of(seqs))
    assert_steps_by(nll, model, driven)
