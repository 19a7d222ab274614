"""Rows with common prefixes, through a role's micro-batches and in each kind of layout, against plain transformers."""

import pytest
import torch

from chatflow.data.batch import from_records, ids_of
from chatflow.flow.declare import loss
from chatflow.parallel.rendezvous import local_mesh
from chatflow.roles.sequences import sequence_record
from scripts.harness.driven_roles import DrivenRole
from scripts.harness.ranks import run_ranks
from scripts.harness.tiny import save_tiny_classifier, save_tiny_lm
from tests.models.reference import assert_close, count_fed_tokens, plain_lm, plain_scores, row, tree_rows

LR, TEMPERATURE = 0.1, 0.8
SYSTEM_PROMPTS = ["Answer in a single word, please. ", "You are a pirate; talk like one. "]


@loss(per="row")
def weighted_sum(logprobs, weights, rows):
    return rows.sum(logprobs) * weights


def sequences(driven, rows, indices):
    records = [sequence_record({}, rows[i].tokens, rows[i].mask, driven.role.tokenizer) for i in indices]
    return from_records([(i,) for i in indices], records)


def score_and_train(mesh, path, zero):
    settings = {"optimizer": {"name": "sgd", "lr": LR, "max_grad_norm": None}, "parallel": {"zero": zero}}
    driven = DrivenRole(mesh, "policy", path, micro_batch_tokens=40, activation_checkpointing=zero == 3, **settings)
    rows = tree_rows(0, 30)
    own = range(len(rows))[mesh.dp_rank :: mesh.dp_size]
    seqs = sequences(driven, rows, own)
    scores = driven.call(1, "logprobs", seqs)
    driven.call(1, "train", weighted_sum, seqs, rows=ids_of(seqs), weights=[i / 30 for i in own])
    return dict(zip(own, scores, strict=True)), driven.weights()


@pytest.mark.parametrize(("size", "tp", "pp", "zero"), [(1, 1, 1, 0), (4, 2, 2, 0), (2, 1, 1, 3)])
def test_a_random_tree_is_scored_in_the_rows_order_and_trained_as_in_plain_transformers(tmp_path, size, tp, pp, zero):
    path, rows = save_tiny_lm(tmp_path), tree_rows(0, 30)
    plain = plain_lm(path)
    expected = [plain_scores(plain, [one], TEMPERATURE)[0] for one in rows]
    (sum(i / 30 * each.sum() for i, each in enumerate(expected)) / len(rows)).backward()
    if size == 1:
        ranks = [score_and_train(local_mesh(torch.device("cpu")), path, zero)]
    else:
        ranks = run_ranks(score_and_train, size, path, zero, tp=tp, pp=pp)
    for scores, weights in ranks:
        for index, each in scores.items():
            assert_close(each, expected[index])
        for name, parameter in plain.named_parameters():
            torch.testing.assert_close((parameter - weights[name]) / LR, parameter.grad, rtol=1e-3, atol=1e-5)


def test_alternating_system_prompts_are_each_computed_once(tmp_path):
    driven = DrivenRole(local_mesh(torch.device("cpu")), "policy", save_tiny_lm(tmp_path), micro_batch_tokens=40)
    rows = [row([3 + i % 2] * 30 + [10 + i], [5, 6]) for i in range(8)]
    fed = count_fed_tokens(driven.role.model.network.model)
    driven.call(1, "logprobs", sequences(driven, rows, range(8)))
    assert fed == [30 + 4 * 2] * 2


def test_a_reward_model_shares_system_prompts_and_keeps_the_rows_order(tmp_path):
    path = save_tiny_classifier(tmp_path, ["REWARD"], "llama")
    driven = DrivenRole(local_mesh(torch.device("cpu")), "reward", path, micro_batch_tokens=1000)
    records = [{"prompt": SYSTEM_PROMPTS[i % 2] + "why"[: 3 - i // 2], "completion": " so"} for i in range(6)]
    fed = count_fed_tokens(driven.role.model.network.model)

    def scores(indices):
        prompts = from_records([(i,) for i in indices], [records[i] | {"_epoch": 0} for i in indices])
        return driven.call(1, "score", driven.call(1, "encode", prompts))

    alone = torch.cat([scores([i]) for i in range(6)])
    assert_close(scores(range(6)), alone)
    assert fed[-1] < sum(fed[:-1]) / 2
