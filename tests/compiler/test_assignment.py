"""Methods on other devices, weight syncs, offload, and refilled steps."""

import json
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import chatflow as cf
from chatflow import losses, ops
from chatflow.compiler.assignment import assign_calls
from chatflow.compiler.checks.models import check_syncs
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.roles.policy import Policy
from scripts.harness.runs import assert_identical_run, assert_same_run, merge, metrics, read_rows, samples, weights
from scripts.harness.tiny import save_tiny_lm
from tests import plain

ELSEWHERE = {"pools": {"main": {"devices": 1}, "gen": {"devices": 1}}}


def placed(model, method):
    return ELSEWHERE | {"models": {model: {"calls": {method: {"pool": "gen"}}}}}


def test_sampling_on_a_copy_equals_sampling_on_the_model_also_after_a_resume(shelf, tmp_path):
    held_out = {"data": {"eval": shelf.prompts}, "eval": {"every": 2}}
    cf.run(shelf.grpo(tmp_path / "one", steps=4, **held_out), local=True)
    for steps in (2, 4):
        cf.run(shelf.grpo(tmp_path / "two", steps=steps, **held_out, **placed("actor", "generate")), local=True)
    assert_identical_run(tmp_path / "two", tmp_path / "one")
    assert all(row["logprob_gap"] < 1e-5 for row in metrics(tmp_path / "two")[1:])
    assert metrics(tmp_path / "two")[-1]["eval/kl"] == metrics(tmp_path / "one")[-1]["eval/kl"]


def test_a_critics_copy_gets_its_normalisation_with_the_weights(shelf, tmp_path):
    settings = {"params": {"normalize_values": True}, "steps": 3}
    cf.run(shelf.ppo(tmp_path / "one", **settings), local=True)
    cf.run(shelf.ppo(tmp_path / "two", **settings, **placed("critic", "values")), local=True)
    assert_identical_run(tmp_path / "two", tmp_path / "one")


def train_and_sync(mix, every=1):
    def flow(models, batch):
        seqs = models.actor.generate(batch, n=3)
        advantages, ref = ops.group_advantages(models.reward.score(seqs)), models.ref.logprobs(seqs)
        models.actor.train(losses.clip, seqs, advantages=advantages, old=seqs.logprobs, ref=ref, kl_coef=0.1)
        with cf.when(every=every):
            cf.sync(models.actor, models.ref, mix=mix)
        return {"ref": ref}

    return flow


def test_a_periodic_sync_makes_the_reference_the_actor(shelf, tmp_path):
    rows = cf.run(shelf.grpo(tmp_path, params=None, steps=4), train_and_sync(1.0, every=2), local=True)
    assert [abs(row["kl"]) < 1e-4 for row in rows] == [False, False, True, False]


@pytest.mark.parametrize(
    ("sizes", "named"),
    [({"num_hidden_layers": 5}, "layers: 2 and 5"), ({"intermediate_size": 24}, "mlp width: .* and 24")],
)
def test_a_sync_between_models_of_two_shapes_is_refused_by_check(shelf, tmp_path, sizes, named):
    config = shelf.grpo(tmp_path / "run", params=None, models={"ref": {"path": save_tiny_lm(tmp_path / "lm", **sizes)}})
    with pytest.raises(cf.Refused, match=f"test_assignment.py.*cf.sync needs two models of one shape.*{named}"):
        preflight(load_config(config), train_and_sync(1.0))


@pytest.mark.parametrize(
    ("arch", "other"), [("llama", {"hidden_act": "gelu"}), ("xglm", {"max_position_embeddings": 99})]
)
def test_a_sync_works_between_configs_that_differ_in_no_weight(shelf, tmp_path, arch, other):
    paths = {"actor": save_tiny_lm(tmp_path / "a", arch), "ref": save_tiny_lm(tmp_path / "b", arch, seed=1, **other)}
    config = shelf.grpo(tmp_path / "run", params=None, models={name: {"path": path} for name, path in paths.items()})
    assert "ref.sync" in preflight(load_config(config), train_and_sync(1.0)).graph.nodes


class FirstLayers(Policy):
    def load_weights(self, weights, mix=1.0):
        super().load_weights(((name, weight) for name, weight in weights if ".layers.1." not in name), mix)


def test_a_role_that_loads_the_weights_itself_may_have_another_shape(shelf, tmp_path):
    ref = {"role": f"{__name__}:FirstLayers", "path": save_tiny_lm(tmp_path / "lm", num_hidden_layers=1)}
    config = shelf.grpo(tmp_path / "run", params=None, steps=1, models={"ref": ref})
    assert cf.run(config, train_and_sync(1.0), local=True)[-1]["step"] == 1


def test_a_sync_into_weights_that_stay_quantized_is_refused_by_check(shelf, tmp_path):
    job = preflight(load_config(shelf.grpo(tmp_path, params=None)), train_and_sync(1.0))
    quantized = replace(job.model_info["ref"], quantization=SimpleNamespace(method="gptq", dequantizes=False))
    with pytest.raises(cf.Refused, match="needs plain weights, and ref is quantized with gptq"):
        check_syncs(job.graph, job.roles, {**job.model_info, "ref": quantized})


@pytest.mark.needs("peft")
@pytest.mark.parametrize(("revision", "served_by"), [("v1", "actor"), ("v2", "ref")])
def test_a_lora_actor_stands_in_only_for_a_reference_of_its_own_revision(shelf, tmp_path, revision, served_by):
    job = preflight(
        load_config(shelf.grpo(tmp_path, models={"actor": {"lora": {"rank": 2}}, "ref": {"path": shelf.lm}}))
    )
    revisions = {"actor": "v1", "ref": revision}
    models = {name: job.config.models[name].model_copy(update={"revision": at}) for name, at in revisions.items()}
    config = job.config.model_copy(update={"models": job.config.models | models})
    assigned = assign_calls(list(job.graph.nodes.values()), config, job.roles, ["actor"])
    assert [node.model for node in assigned if node.name == "ref.logprobs"] == [served_by]


def test_a_moving_average_reference_is_saved_and_resumed(shelf, tmp_path):
    cf.run(shelf.grpo(tmp_path, params=None, steps=1), train_and_sync(0.25), local=True)
    actor, expected = weights(tmp_path / "export/actor"), plain.load_lm(shelf.other_lm)
    cf.run(shelf.grpo(tmp_path, params=None, steps=2), train_and_sync(0.25), local=True)

    with torch.no_grad():
        for name, parameter in expected.named_parameters():
            parameter.copy_(0.75 * parameter + 0.25 * actor[name])
        rows = samples(tmp_path, 2)
        ids, attention, mask = plain.pad(rows)
        wanted = plain.logprobs(expected, ids, attention, 0.8)[mask.bool()]
    torch.testing.assert_close(torch.tensor([x for row in rows for x in row["ref"]]), wanted, rtol=0, atol=1e-4)


def test_offloading_models_move_only_when_their_devices_change_hands(shelf, tmp_path):
    cf.run(shelf.grpo(tmp_path / "plain"), local=True)
    cf.run(shelf.grpo(tmp_path / "run", models={"actor": {"offload": True}, "ref": {"offload": True}}), local=True)
    assert_identical_run(tmp_path / "run", tmp_path / "plain")
    tasks = [task for task in read_rows(tmp_path / "run/tasks.jsonl") if task["devices"] == ["main:0"]]
    assert [task["name"] for task in tasks][:10] == [
        *("offload:ref", "onload:actor", "actor.generate", "offload:actor", "onload:ref", "ref.logprobs"),
        *("offload:ref", "onload:actor", "actor.train", "actor.generate"),
    ]
    assert all(first["end"] <= second["start"] for first, second in pairwise(tasks))


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"actor": {"calls": {"train": {"pool": "gen"}}}}, "calls.train: a method that changes the model"),
        ({"actor": {"calls": {"generat": {"pool": "gen"}}}}, 'calls.generat: .*did you mean "generate"'),
        ({"actor": {"calls": {"generate": {"pool": "gem"}}}}, 'calls.generate.pool: .*did you mean "gen"'),
        ({"actor": {"calls": {"logprobs": {"engine": "vllm"}}}}, "calls.logprobs.engine: vllm serves only"),
        ({"actor": {"devices": [0, 2]}}, r"actor.devices: \[0, 2\] is no range of a pool of 1"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(shelf, tmp_path, models, message):
    with pytest.raises(cf.Refused, match=message):
        cf.run(shelf.grpo(tmp_path, **ELSEWHERE, models=models), local=True)


@pytest.mark.ray
def test_training_in_one_layout_and_sampling_in_another_equals_one_device(shelf, tmp_path, shared_ray):
    """The trainer is on devices 0 and 1 and its sampling copy on 1 and 2, so weights go both ways of travel."""
    actor = {"devices": [0, 2], "parallel": {"zero": 3}, "offload": True}
    actor["calls"] = {"generate": {"devices": [1, 3], "parallel": {"tp": 2}}}
    layout = {"pools": {"main": {"devices": 3}}, "models": {"actor": actor, "ref": {"devices": [2, 3]}}}
    cf.run(shelf.grpo(tmp_path / "one", params=None, steps=3), train_and_sync(0.5), local=True)
    cf.run(shelf.grpo(tmp_path / "many", params=None, steps=3, **layout), train_and_sync(0.5))
    assert_same_run(tmp_path / "many", tmp_path / "one", shelf.lm)
    assert "actor.generate:sync" in json.dumps(read_rows(tmp_path / "many/tasks.jsonl"))


def refilling(rule, max_rounds=10):
    passes = cf.op(scope="row")(rule)

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=3)
        score = models.reward.score(seqs)
        cf.keep_groups(passes(seqs.answer), max_rounds=max_rounds)
        advantages = ops.whiten(ops.group_advantages(score))
        models.actor.train(losses.clip, seqs, advantages=advantages, old=models.actor.logprobs(seqs))

    return flow


def test_a_step_is_refilled_with_new_prompts_whatever_the_chunks_and_after_a_resume(shelf, tmp_path):
    flow = refilling(lambda answer: answer % 3 == 0)
    base = shelf.grpo(tmp_path / "a", params=None, data={"shuffle": False, "prompts_per_step": 3})
    rows = cf.run(base, flow, local=True)
    assert [row["keep_groups/rounds"] for row in rows] == [3, 3]
    assert [row["prompt_index"] for row in samples(tmp_path / "a")[::3]] == [0, 3, 6, 9, 0, 3]
    assert rows[0]["completion_tokens"] == sum(len(row["completion_ids"]) for row in samples(tmp_path / "a", 1))

    for steps in (1, 2):
        changes = {"output_dir": str(tmp_path / "b"), "schedule": {"chunks": 2}, "steps": steps}
        cf.run(merge(base, changes), flow, local=True)
    assert_same_run(tmp_path / "b", tmp_path / "a", shelf.lm)


def test_at_the_limit_a_step_takes_what_passed_and_fails_if_nothing_did(shelf, tmp_path, capsys):
    config = shelf.grpo(tmp_path / "a", params=None, data={"shuffle": False}, steps=1, schedule={"chunks": 4})
    cf.run(config, refilling(lambda answer: answer == 5, max_rounds=2), local=True)
    assert [row["prompt_index"] for row in samples(tmp_path / "a")] == [5, 5, 5]
    assert "1 of 8 groups passed" in capsys.readouterr().err
    with pytest.raises(cf.RunFailed, match=r"0 of 8 groups passed cf\.keep_groups in step 1"):
        cf.run(config | {"output_dir": str(tmp_path / "b")}, refilling(lambda answer: False, 2), local=True)


def test_refills_are_scored_by_a_rewards_classifier_and_its_functions(shelf, tmp_path):
    reward = {"path": shelf.classifier, "label": "POSITIVE"}
    config = shelf.grpo(tmp_path, params=None, steps=1, data={"shuffle": False}, models={"reward": reward})
    cf.run(config, refilling(lambda answer: answer % 2 == 0), local=True)
    assert [row["prompt_index"] for row in samples(tmp_path)[::3]] == [0, 2, 4, 6]
    assert all(row["reward"] > row["reward_parts"]["letters"] for row in samples(tmp_path))
