"""What the folder of a model that reads images must hold, and what a run, a resume, a fork and an export keep of it."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import chatflow as cf
from chatflow.cli.main import main
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from scripts.harness.runs import merge, samples, write_rows
from scripts.harness.vision import picture
from tests.verify.verdicts import assert_agrees, verify, with_flow

TEXT_TEMPLATE = "{% for message in messages %}[{{ message['role'] }}]{{ message['content'] }}{% endfor %}[assistant]"
EPISODES = """
from PIL import Image

class Showing(cf.Env):
    def start(self, row):
        return [Image.new("RGB", (16, 16)), "Look."] if row["shows"] else super().start(row)

    def step(self, action):
        return None, 1.0

def compute_flow(models, prompts):
    seqs = models.actor.generate(prompts, env=Showing)
    models.ref.logprobs(seqs)
    models.actor.train(losses.nll, seqs)
"""


@pytest.fixture
def own_copy(vision_model, tmp_path):
    return lambda name: Path(shutil.copytree(vision_model(name), tmp_path / "model"))


@pytest.fixture
def episodes(shelf, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "Go."}], "shows": shows} for shows in (False, True)]
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows), "prompts_per_step": 2, "shuffle": False}

    def build(actor, ref=None, flow=EPISODES):
        models = {"actor": {"path": str(actor)}, "ref": {"path": str(ref or actor)}, "reward": None}
        return with_flow(shelf.grpo(tmp_path / "run", steps=1, data=data, models=models), tmp_path, flow)

    return build


@pytest.fixture
def on_images(shelf, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0).read())
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "What?", "image": "a.png", "completion": "Noise."}])

    def build(path, run="run", **actor):
        config = {"compute_flow": "sft", "steps": 1, "output_dir": str(tmp_path / run)}
        actor = shelf.policy(0.05, str(path), **actor)
        return config | {"data": {"train": rows, "prompts_per_step": 1}, "models": {"actor": actor}}

    return build


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_two_templates(path):
    """The tokenizer's is for text, and the processor has the family's."""
    (path / "chat_template.json").write_text(json.dumps({"chat_template": (path / "chat_template.jinja").read_text()}))
    (path / "chat_template.jinja").write_text(TEXT_TEMPLATE)


def without_processor(path):
    for name in ("preprocessor_config.json", "processor_config.json"):
        (path / name).unlink()


def without_token(path):
    edit(path / "config.json", image_token_id=318)


def with_text_template(path):
    (path / "chat_template.jinja").write_text(TEXT_TEMPLATE)


def without_tower(path):
    weights = {name: each.clone() for name, each in load_file(path / "model.safetensors").items()}
    kept = {name: each for name, each in weights.items() if "visual" not in name}
    save_file(kept, path / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gemma3", without_processor, "cannot load the image processor"),
        ("qwen3_5", without_token, "which is no added token"),
        ("qwen3_5", without_tower, "its checkpoint has no vision tower"),
        ("gemma3", with_text_template, "no chat template that writes an image"),
        ("gemma3", with_two_templates, "another chat template than its tokenizer"),
    ],
)
def test_a_model_that_cannot_be_shown_images_plays_its_episodes_on_text(
    episodes, own_copy, tmp_path, name, change, cause
):
    from transformers import AutoTokenizer

    change(path := own_copy(name))
    cf.run(episodes(path), local=True)
    on_text, with_image = samples(tmp_path / "run")
    tokenizer = AutoTokenizer.from_pretrained(path)
    written = tokenizer.apply_chat_template(on_text["prompt"], add_generation_prompt=True, tokenize=False)
    assert on_text["env_error"] is None and tokenizer.decode(on_text["prompt_ids"]).endswith(written)
    assert "the model reads no images, because" in with_image["env_error"] and cause in with_image["env_error"]


def test_episodes_on_text_need_no_tower_that_is_found_missing_only_at_the_load(episodes, own_copy, monkeypatch):
    monkeypatch.setattr("chatflow.compiler.checks.text_fallback.stored_names", lambda path: {})  # as on the hub
    without_tower(path := own_copy("qwen3_5"))
    (row,) = cf.run(merge(episodes(path), {"data": {"prompts_per_step": 1}}), local=True)
    assert row["logprob_gap"] < 1e-4


def test_the_models_that_share_episodes_run_alike(episodes, vision_model, own_copy):
    whole = vision_model("qwen3_vl")
    with_two_templates(path := own_copy("qwen3_vl"))
    assert preflight(load_config(episodes(whole, path))).config.vision_use.on_text == {}
    without_processor(path)
    for actor, ref in ((whole, path), (path, whole)):
        job = preflight(load_config(episodes(actor, ref)))
        assert not any(job.model_info[name].tower or job.tokenizers[name].image_layout for name in ("actor", "ref"))
        assert any("models.actor plays its episodes on text" in warning for warning in job.warnings)
    with pytest.raises(cf.Refused, match=r"train_vision: .* shares episodes with models\.ref"):
        preflight(load_config(merge(episodes(whole, path), {"models": {"actor": {"train_vision": True}}})))


def test_a_sync_says_what_it_does_to_the_tower(episodes, vision_model, own_copy):
    config = episodes(
        vision_model("qwen3_vl"), own_copy("qwen3_vl"), EPISODES + "    cf.sync(models.actor, models.ref)\n"
    )
    assert any("models.ref: cf.sync leaves out the frozen" in each for each in preflight(load_config(config)).warnings)
    both_learn = {"actor": {"train_vision": True}, "ref": {"optimizer": {"lr": 0.1}}}
    with pytest.raises(cf.Refused, match=r"models\.ref\.train_vision: .* would then train too"):
        preflight(load_config(merge(config, {"models": both_learn})))


@pytest.mark.needs("peft")
@pytest.mark.parametrize("name", ["idefics3", "qwen3_5"])
def test_an_adapter_reads_images_with_its_bases_processor(on_images, vision_model, tmp_path, name):
    cf.run(on_images(vision_model(name), lora={"rank": 2}), local=True)
    export = tmp_path / "run/export/actor"
    rows = [cf.run(on_images(path, path.name), local=True)[0] for path in (export, export / "adapter")]
    assert rows[1]["actor/loss"] == pytest.approx(rows[0]["actor/loss"], abs=1e-5)
    assert_agrees(verify(on_images(export / "adapter", "verified"), tmp_path))


def test_both_exports_have_the_processor_and_its_template_even_if_the_folder_is_gone(on_images, own_copy, tmp_path):
    with_two_templates(path := own_copy("qwen3_vl"))
    names = "preprocessor_config.json", "processor_config.json", "chat_template.json"
    expected = {name: (path / name).read_text() for name in names}
    expected["chat_template.jinja"] = json.loads(expected["chat_template.json"])["chat_template"]
    cf.run(on_images(path), local=True, on_step=lambda _: path.rename(tmp_path / "moved"))
    (tmp_path / "moved").rename(path)
    assert main(["export", str(tmp_path / "run"), "-o", str(tmp_path / "later")]) == 0
    for export in ("run/export", "later"):
        assert {name: (tmp_path / export / "actor" / name).read_text() for name in expected} == expected


def test_a_resume_and_a_fork_notice_another_way_of_reading_images(on_images, own_copy, tmp_path, capsys):
    cf.run(config := on_images(path := own_copy("idefics3")), local=True)
    with pytest.raises(cf.Refused, match=r"image_processor_kwargs\.do_image_splitting was None and is now False"):
        cf.run(
            merge(config, {"steps": 2, "data": {"image_processor_kwargs": {"do_image_splitting": False}}}), local=True
        )
    changes = f"output_dir={tmp_path}/fork", "steps=2", "models.actor.train_vision=true"
    assert main(["fork", str(tmp_path / "run"), *changes, "--local"]) == 2
    assert "train_vision was False and is now True" in " ".join(capsys.readouterr().err.split())
    edit(path / "preprocessor_config.json", do_normalize=False)
    with pytest.raises(cf.Refused, match=r"models\.actor\.image_processor\.do_normalize was None and is now False"):
        cf.run(config | {"steps": 2}, local=True)
