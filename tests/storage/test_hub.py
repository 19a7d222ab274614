"""Against a stand-in hub on the loopback."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants
from transformers import AutoTokenizer

import chatflow as cf
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.storage import hub as pinning
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.runs import assert_identical_run


def test_a_resume_keeps_its_commit_after_a_push(shelf, hub, tmp_path):
    hub.push("own/lm", shelf.lm, "v1")
    commit = hub.push("own/lm", shelf.other_lm)
    models = {"actor": {"path": "own/lm", "revision": "v1"}, "ref": {"path": "own/lm"}}
    config = shelf.grpo(run := tmp_path / "run", models=models, checkpoint={"every": 1})
    cf.run(config | {"steps": 1}, local=True)
    assert len(hub.api_calls) == 2
    assert yaml.safe_load((run / "config.yaml").read_text())["models"]["ref"]["revision"] == commit

    newer = hub.push("own/lm", shelf.lm)
    shutil.rmtree(tmp_path / "cache")
    cf.run(run / "config.yaml", overrides=["steps=2"], local=True)
    cf.run(shelf.grpo(tmp_path / "from_folders"), local=True)
    assert_identical_run(run, tmp_path / "from_folders")
    assert len(cf.run(config, local=True)) == 2
    config["models"]["ref"]["revision"] = newer
    with pytest.raises(cf.Refused, match=f"models.ref.revision was '{commit}' and is now '{newer}'"):
        cf.run(config, local=True)


@pytest.mark.needs("peft")
def test_an_adapters_base_is_pinned_and_named_in_the_export(shelf, hub, tmp_path):
    def run(name, path, steps=1):
        models = {"actor": {"path": path, "lora": {"rank": 2}}}
        cf.run(shelf.grpo(tmp_path / name, steps=steps, models=models, checkpoint={"every": 1}), local=True)
        settings = json.loads((tmp_path / name / "export/actor/adapter/adapter_config.json").read_text())
        return settings, (settings["base_model_name_or_path"], settings["revision"])

    commit = hub.push("own/lm", shelf.lm)
    settings, base = run("first", "own/lm")
    assert base == ("own/lm", commit)
    (adapter := tmp_path / "first/export/actor/adapter/adapter_config.json").write_text(
        json.dumps(settings | {"revision": None})
    )
    hub.push("own/adapter", adapter.parent)
    run("second", "own/adapter")
    newer = hub.push("own/lm", shelf.other_lm)
    assert run("second", "own/adapter", steps=2)[1] == ("own/lm", commit)
    assert not any(newer in path for path in hub.downloads)


@pytest.mark.parametrize("api_status", [200, 429])
def test_many_ranks_download_each_file_once_and_never_call_the_api(shelf, hub, tmp_path, api_status):
    from transformers import AutoModelForCausalLM

    sharded = shutil.copytree(shelf.lm, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(shelf.lm).save_pretrained(sharded, max_shard_size=50_000)
    needed = {file.name for file in sharded.iterdir()}
    (sharded / "pytorch_model.bin").write_text("the same weights again")
    hub.push("own/lm", sharded)
    hub.api_status = api_status
    job = preflight(load_config(shelf.grpo(tmp_path / "run", models={"actor": {"path": "own/lm"}})))
    assert not any("safetensors" in path for path in hub.downloads)

    shutil.rmtree(tmp_path / "cache")  # as on another node
    hub.requests.clear()
    with ThreadPoolExecutor(16) as ranks:
        list(ranks.map(lambda _: pinning.fetch_weights(pinning.model_folder(job.config.models["actor"])), range(16)))
    assert sorted(Path(path).name for path in hub.downloads) == sorted(needed) and len(needed) > 6
    assert len(hub.requests) == 2 * len(needed)  # a HEAD and a GET


def test_the_cache_answers_offline_and_a_wrong_name_is_refused(shelf, hub, tmp_path, monkeypatch):
    def check(**model):
        return preflight(load_config(shelf.grpo(tmp_path / "run", models={"actor": model})))

    commit = hub.push("own/lm", shelf.lm)
    check(path="own/lm")
    with pytest.raises(cf.Refused, match=r'models.actor.path: own/lm has no revision "v9"'):
        check(path="own/lm", revision="v9")
    with pytest.raises(cf.Refused, match=r'models.actor.path: cannot load "own/other"(?s:.*)HF_TOKEN'):
        check(path="own/other")
    assert "models.actor.revision: only a hub model" in check(revision="v1").warnings[-1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert check(path="own/lm").config.models["actor"].revision == commit and not hub.requests


def test_transformers_is_told_the_name_by_which_it_corrects_a_tokenizer(shelf, hub, monkeypatch):
    hub.push("own/lm", shelf.lm)
    pinning.remember_pins({("own/lm", None): pinning.resolve("own/lm", None)})
    names, load = [], AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        AutoTokenizer, "from_pretrained", lambda *a, **k: names.append(k["config"].name_or_path) or load(*a, **k)
    )
    Tokenizer.load(pinning.pinned_folder("own/lm", None))
    assert names == ["own/lm"]
