"""Whole runs of a mixture of experts with its balancing loss and routing replay, and what `check` refuses of them."""

from unittest import mock

import pytest

import chatflow as cf
from chatflow.cli.main import main
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.models.routers import Routers
from chatflow.records.errors import Refused
from scripts.harness.families import save_family
from scripts.harness.runs import merge, samples
from scripts.harness.vision import save_vision_model
from tests.compiler.test_model_files import save_config
from tests.verify.verdicts import assert_agrees, verify, with_flow

FORKING = """
from tests.agents.clients import ask, user

async def agent(row, endpoint):
    chat = [user(row["prompt"])]
    chat += [await ask(endpoint, chat)]
    replies = [await ask(endpoint, [*chat, user(ending)]) for ending in ("go on", "again")]
    return len(str(replies))

def compute_flow(models, batch):
    seqs = models.actor.generate(batch, n=2, agent=agent)
    models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs, epochs=2)
    return {"reward": seqs.env_reward}
"""


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_family(
        tmp_path_factory.mktemp("mixture"), "qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5
    )


def replaying(shelf, folder, path, **actor):
    """Its steps are large, so that the second epoch's routers would choose other experts."""
    actor = {"path": path, "routing_replay": True, "optimizer": {"name": "sgd", "lr": 0.5}} | actor
    return shelf.grpo(folder / "run", models={"actor": actor, "ref": {"path": path}}, params={"epochs": 2})


def test_verify_follows_both_through_an_agent_s_branches_and_sees_a_missing_replay(shelf, tmp_path, mixture):
    config = merge(replaying(shelf, tmp_path, mixture), {"models": {"ref": None, "reward": None}})
    config = with_flow(merge(config, {"data": {"prompts_per_step": 2}}), tmp_path, FORKING)
    assert_agrees(verify(config, tmp_path))
    with mock.patch.object(Routers, "_replayed", lambda *_: (None, None)):
        assert verify(config, tmp_path)["first_difference"] is not None


@pytest.mark.parametrize("balanced", [False, True])
def test_a_model_that_is_cut_keeps_a_layer_with_experts_to_replay_or_balance(shelf, tmp_path, balanced):
    path = save_family(tmp_path / "model", "qwen3_moe", mlp_only_layers=[0], output_router_logits=balanced)
    config = merge(replaying(shelf, tmp_path, path, routing_replay=not balanced), {"steps": 1})
    verdict = verify(config, tmp_path, "--layers=1")
    assert_agrees(verdict)
    assert "actor was cut to the first 2 of its 4 layers, on both sides." in verdict["notes"]


EPISODES = """
from tests.engines import Echo

def compute_flow(models, batch):
    seqs = models.actor.generate(batch, n=2, env=Echo)
    advantages = ops.group_advantages(models.reward.score(seqs))
    models.actor.train(losses.clip, seqs, advantages=advantages, old=seqs.logprobs, epochs=2)
"""


def test_verify_follows_a_hybrid_over_several_turns_though_its_folder_has_no_image_processor(shelf, tmp_path):
    path = save_vision_model(tmp_path / "model", "qwen3_5_moe", output_router_logits=True, router_aux_loss_coef=0.5)
    for file in (tmp_path / "model").glob("*processor_config.json"):
        file.unlink()
    config = replaying(shelf, tmp_path, path, activation_checkpointing=True)
    config = merge(config, {"steps": 1, "models": {"ref": None}, "data": {"prompts_per_step": 2}})
    assert_agrees(verify(with_flow(config, tmp_path, EPISODES), tmp_path))


def columns(prompts, completions, **others):
    return [float(any("routing" in name for name in others))] * len(prompts)


def test_the_choice_reaches_no_reward_no_samples_file_and_no_recording(shelf, tmp_path, mixture, capsys):
    config = merge(replaying(shelf, tmp_path, mixture), {"steps": 1, "debug": {"record": "actor.train"}})
    config["models"]["reward"] = {"role": "reward", "functions": [columns]}
    (metrics,) = cf.run(config, local=True)
    assert metrics["reward"] == 0 and metrics["logprob_gap"] < 1e-5
    assert metrics["actor/router_loss"] > 1.9 and metrics["actor/expert_load_max"] >= metrics["actor/expert_load"] > 1
    assert "routing" not in str(samples(tmp_path / "run")).lower()
    assert main(["replay", str(tmp_path / "run"), "actor.train", f"models.reward.functions={shelf.letters}"]) == 0
    assert "its routers choose their experts afresh" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("kind", "actor", "refusal"),
    [
        ("llama", {}, "routing_replay: .* is no mixture of experts"),
        ("phimoe", {}, "routing_replay: .* its routers do not choose the experts with the highest scores"),
        ("llama4_text", {}, "routing_replay: .* common interface"),
        ("llama4_text", {"routing_replay": False, "parallel": {"ep": 2}}, r"parallel\.ep: .* common interface.*ep: 1"),
        ("mixtral", {"parallel": {"ep": 2, "zero": 3}}, r"parallel\.zero: .* different experts.*A layout that works"),
    ],
)
def test_check_refuses_what_a_family_cannot_do(shelf, tmp_path, kind, actor, refusal):
    path = save_config(tmp_path / "model", kind, "AnyForCausalLM", num_hidden_layers=2)
    with pytest.raises(Refused, match=refusal):
        preflight(load_config(replaying(shelf, tmp_path, path, **actor)))


def test_ranks_of_ep_and_cp_agree_on_ray_with_a_sampler_of_another_layout(shelf, tmp_path, mixture, shared_ray):
    placed = {"parallel": {"ep": 2, "cp": 2}, "calls": {"generate": {"parallel": {}, "devices": [0, 1]}}}
    changes = {"pools": {"main": {"devices": 4}}, "models": {"ref": {"devices": [1, 2]}}}
    assert_agrees(verify(merge(replaying(shelf, tmp_path, mixture, **placed), changes), tmp_path, local=False))
