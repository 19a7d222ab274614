"""Which jobs run with vision, what `train_vision` needs, and what the planner counts of a tower."""

import pytest

from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.job.shipping import portable
from chatflow.planner.memory import held_bytes
from chatflow.planner.network import NetworkShare
from chatflow.records.errors import Refused
from chatflow.roles.loaded_model import vision_settings
from scripts.harness.runs import merge
from scripts.harness.vision import save_vision_model
from tests.verify.verdicts import assert_agrees, verify, with_flow

FLOW = """
class Quiet(cf.Env):
    def step(self, action):
        return None, 1.0

def compute_flow(models, prompts):
    actor, ref = models.actor, models.ref
    seqs = actor.generate(prompts, 2, env=Quiet)
    ref.logprobs(seqs)
    actor.train(losses.nll, seqs)
    cf.sync(actor, ref, mix=0.5)
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), "qwen3_5")


@pytest.fixture
def on_text(shelf, path, tmp_path):
    return shelf.grpo(tmp_path / "run", models={"actor": {"path": path}, "ref": {"path": path}})


@pytest.fixture
def episodes(on_text, tmp_path):
    return with_flow(merge(on_text, {"models": {"reward": None}}), tmp_path, FLOW)


def checked(config, **models):
    return preflight(load_config(merge(config, {"models": models})))


def test_episodes_turn_vision_on_and_a_synced_model_follows_a_trained_tower(on_text, episodes):
    assert vision_settings(checked(on_text).config, "actor") is None
    for trained in (False, True):
        config = portable(checked(episodes, actor={"train_vision": trained}).config)
        assert [vision_settings(config, name).trained for name in ("actor", "ref")] == [trained] * 2


def test_a_language_model_on_the_padded_path_reads_no_images(episodes, tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 2.0, **factors}
    path = {"path": save_vision_model(tmp_path / "model", "idefics3", rope_parameters=rope)}
    with pytest.raises(Refused, match="reads no images, because its language model takes the padded path"):
        checked(episodes, actor=path | {"train_vision": True}, ref=path)


def test_train_vision_is_refused_where_it_cannot_work(shelf, on_text, episodes):
    trained, two = {"train_vision": True}, {"pools": {"main": {"devices": 2}}}
    for config, models, message in [
        (on_text, {"actor": trained}, "actor.train_vision: the data has no images"),
        (episodes, {"ref": trained}, "ref.train_vision: this model is frozen"),
        (episodes, {"actor": trained | {"path": shelf.lm}}, "reads no images, because it is a text model"),
        (episodes, {"actor": trained | {"lora": {"rank": 2}}}, "remove either this key or lora"),
        (episodes | two, {"actor": trained, "ref": {"parallel": {"pp": 2}}}, "ref.parallel.pp: .* tower changes"),
    ]:
        with pytest.raises(Refused, match=message):
            checked(config, **models)


def test_the_planner_counts_a_tower_only_where_it_may_run(on_text, episodes):
    def held(job):
        settings, info = job.config.models["actor"], job.model_info["actor"]
        return held_bytes(NetworkShare(info, settings, False, True, None, dp=1, tp=2, pp=1, zero=0))

    adamw = {"optimizer": {"name": "adamw"}}
    jobs = [checked(config, actor=adamw) for config in (on_text, episodes)]
    jobs.append(checked(episodes, actor=adamw | {"train_vision": True}))
    tower = jobs[1].model_info["actor"].tower.parameters
    assert [held(job) - held(jobs[0]) for job in jobs[1:]] == pytest.approx([4 * tower, 12 * tower])


def test_verify_agrees_on_episodes_with_a_trained_tower_and_a_cut_model(episodes, tmp_path):
    assert_agrees(verify(merge(episodes, {"models": {"actor": {"train_vision": True}}}), tmp_path, "--layers", "2"))
