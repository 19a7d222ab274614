"""An adapter at a model's path, in a run of an earlier release, in vLLM and in `verify`."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import chatflow as cf
from chatflow.roles.base import NetworkRole
from chatflow.rollout.vllm.engine import VllmEngine
from scripts.harness.runs import assert_identical_run
from tests.verify.verdicts import assert_agrees, verify

pytest.importorskip("peft")

from tests.models.adapters import assert_same_logits, save_adapter


def test_a_run_that_trained_an_attached_adapter_goes_on_with_it(shelf, tmp_path):
    """Its rank and layers are those of the run's own adapters, so no shape tells the two kinds of checkpoint apart."""
    save_adapter(shelf.lm, path := str(shutil.copytree(shelf.lm, tmp_path / "both")))
    models = {"actor": {"path": path, "lora": {"rank": 4}}, "ref": {"path": path}}
    config = shelf.grpo(tmp_path / "resumed", models=models)
    with mock.patch.object(NetworkRole, "_merge_adapter", False):
        cf.run(config | {"steps": 3, "output_dir": str(tmp_path / "straight")}, local=True)
        cf.run(config | {"steps": 1}, local=True)
    for steps in (2, 3):
        cf.run(config | {"steps": steps}, local=True)

    assert_identical_run(tmp_path / "resumed", tmp_path / "straight")
    export = tmp_path / "resumed/export/actor"
    assert_same_logits(*(AutoModelForCausalLM.from_pretrained(each) for each in (export, export / "adapter")))


def test_vllm_starts_on_the_merged_weights(shelf, tmp_path):
    expected = save_adapter(shelf.lm, path := str(tmp_path / "adapter")).merge_and_unload().state_dict()
    found = {}

    def read_and_stop(_engine, arguments, **_options):
        found.update(load_file(f"{arguments['model']}/model.safetensors"))
        raise cf.Refused("far enough")

    actor = {"path": path, "calls": {"generate": {"engine": "vllm"}}}
    with mock.patch.object(VllmEngine, "__init__", read_and_stop), pytest.raises(cf.Refused, match="far enough"):
        cf.run(shelf.grpo(tmp_path / "run", models={"actor": actor}), local=True)
    torch.testing.assert_close(found | {"lm_head.weight": found["model.embed_tokens.weight"]}, dict(expected))


@pytest.mark.parametrize("options", [(), ("--layers", "1")])
def test_verify_agrees(shelf, tmp_path, options):
    save_adapter(shelf.lm, path := str(tmp_path / "adapter"))
    models = {"actor": {"path": path, "lora": {"rank": 2}}, "ref": {"path": path}}
    assert_agrees(verify(shelf.grpo(tmp_path / "run", models=models), tmp_path, *options))
