"""Runs on data with images: which models may be given them, and what the run's folder holds of them."""

import base64
import json
import pickle

import pytest

import chatflow as cf
from chatflow.cli.main import main
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.data.images import ImageRef
from chatflow.flow.leaves import replace_leaves
from chatflow.job.executors import storage_token
from chatflow.job.node_checks import check_node
from chatflow.job.shared_images import images_to_try, sharing_images
from chatflow.runtime.recordings import read_recordings
from chatflow.storage.folder import Folder
from scripts.harness.runs import merge, samples, write_rows
from tests.data.pictures import data_url, encoded, noise

FILES = [encoded(noise(seed, 24, 16)) for seed in range(2)]
REWARDS = """
def red(completions, images):
    return [sum(image.getpixel((0, 0))[0] for image in own) for own in images]

def name_length(completions, images):
    return [len(own[0]) if own else 0 for own in images]
"""


@pytest.fixture
def configure(shelf, vision_model, tmp_path):
    seeing = vision_model("qwen3_vl")
    (tmp_path / "a.png").write_bytes(FILES[0])
    (tmp_path / "rewards.py").write_text(REWARDS)

    def configure(prompt="q", reward="red", actor=seeing, ref=seeing):
        rows = [{"prompt": "p"}, *({"prompt": prompt, "images": [each]} for each in ("a.png", data_url(FILES[1])))]
        functions = [f"{tmp_path}/rewards.py:{reward}" if reward else shelf.letters]
        models = {"actor": {"path": actor}, "ref": {"path": ref}, "reward": {"functions": functions}}
        data = {"train": write_rows(tmp_path / "a.jsonl", rows), "prompts_per_step": 3, "shuffle": False}
        return shelf.grpo(tmp_path / "run", data=data, models=models, params={"samples_per_prompt": 2})

    return configure


def test_images_for_a_text_model_are_refused(configure, shelf):
    for settings, refusal in [
        ({"reward": None, "actor": shelf.lm, "ref": shelf.lm}, r"models\.actor .* text model.*\{images: null\}"),
        ({"prompt": "<image>q", "actor": shelf.lm, "ref": shelf.lm}, r"models\.actor .* remove the images"),
        ({"ref": shelf.lm}, r"models\.ref "),
    ]:
        with pytest.raises(cf.Refused, match=rf"a\.jsonl:2: this row has an image, but {refusal}"):
            preflight(load_config(configure(**settings)))


def test_a_text_models_reward_gets_the_column_as_it_is_written(configure, shelf, tmp_path, capsys):
    (tmp_path / "a.png").unlink()
    cf.run(configure(reward="name_length", actor=shelf.lm, ref=shelf.lm) | {"steps": 1}, local=True)
    found = [(row["prompt"], row["reward"]) for row in samples(tmp_path / "run")[::2]]
    assert found == [("p", 0), ("q", len("a.png")), ("q", len(data_url(FILES[1])))]
    assert 'the column "images" has images' in " ".join(capsys.readouterr().err.split())


def test_a_run_stores_references_and_thumbnails_and_notices_a_changed_image(configure, tmp_path):
    run = tmp_path / "run"
    config = merge(configure(), {"samples": {"keep": 1}, "debug": {"record": ["ref.logprobs"]}})
    cf.run(config, local=True)
    assert sorted(file.name for file in (run / "samples").iterdir()) == [
        "step-000002.jsonl",
        "step-000002.thumbnails.json",
    ]
    _, *rows = samples(run)[::2]
    assert [row["reward"] for row in rows] == [noise(seed, 24, 16).getpixel((0, 0))[0] for seed in range(2)]
    images = [row["prompt"][0]["content"][0]["image"] for row in rows]
    size, digests = {"width": 24, "height": 16}, [image.pop("digest") for image in images]
    assert images == [size | {"path": str(tmp_path / "a.png")}, size]
    assert json.loads((run / "samples/step-000002.thumbnails.json").read_text()).keys() == set(digests)
    stored = (run / "samples/step-000002.jsonl").read_bytes()
    assert not any(form[60:100] in stored for file in FILES for form in (file.hex().encode(), base64.b64encode(file)))

    (seqs,) = read_recordings(Folder(run), 2, "ref.logprobs")[0].inputs.values()
    assert [placed.each[0].image.read() for placed in seqs["_images"][2::2]] == FILES
    assert main(["replay", str(run), "ref.logprobs"]) == 0

    (tmp_path / "a.png").write_bytes(FILES[1])
    with pytest.raises(cf.Refused, match=r"data\.train"):
        cf.run(config | {"steps": 3}, local=True)


def test_kuberay_warns_that_images_do_not_travel(configure, tmp_path, capsys):
    (config := tmp_path / "config.yaml").write_text(json.dumps(configure() | {"output_dir": "run"}))
    assert main(["kuberay", str(config), "--image", "chatflow:1", "--cpu"]) == 0
    assert "a.pngdonottravel" in "".join(capsys.readouterr().err.split())


def test_a_clusters_workers_read_embedded_images_from_the_runs_folder(configure, any_folder, tmp_path, monkeypatch):
    job, folder = preflight(load_config(configure())), any_folder
    monkeypatch.setattr("chatflow.job.shared_images.joins_cluster", lambda: True)
    with storage_token(folder) as token, sharing_images(job, folder, token, local=False):
        sent = pickle.loads(pickle.dumps(job.train.dataset.rows([1, 2])))
        assert [replace_leaves(row["images"], ImageRef, ImageRef.read) for row in sent] == [[file] for file in FILES]
        assert sent[1]["images"][0].source.folder == folder
        (tmp_path / "a.png").unlink()
        with pytest.raises(cf.Refused, match=r"a\.png on .* storage that every node sees"):
            check_node(folder, token, {}, job.hub.pins, images_to_try(job))
    assert folder.names() == []
