"""A policy's export has the class, the names and the layout of its source, and the weights that were not trained."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import chatflow as cf
from chatflow.cli.main import main
from chatflow.models.language import LanguageModel
from chatflow.records.errors import RunFailed
from scripts.harness.families import IMAGE_TOWER, LOCAL_EXPERTS, TEXT, load_plain, save_family
from scripts.harness.runs import assert_same_update, write_rows
from scripts.harness.tiny import EOS, tiny_tokenizer
from tests.models.reference import CPU

HEADS = ("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight", "model.layers.4.eh_proj.weight")
UNTRAINED = ("mtp.", "layers.4.", "visual", "vision", "projector")
PROCESSOR = {"preprocessor_config.json": '{"do_resize": false}', "chat_template.json": '{"chat_template": "own"}'}


def stored(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


def settings(folder):
    return json.loads(Path(folder, "config.json").read_text())


def save_source(folder, family, **options):
    """A checkpoint in several files, one of which has prediction heads that transformers does not load."""
    save_family(folder, family, max_shard_size="100KB", **options)
    add_file(folder, {name: torch.randn(4, 4) for name in HEADS})
    for name, text in PROCESSOR.items() if "vision_config" in settings(folder) else ():
        (folder / name).write_text(text)
    return str(folder)


def add_file(folder, tensors):
    save_file(tensors, folder / "heads.safetensors", metadata={"format": "pt"})
    index = json.loads((file := folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(tensors, "heads.safetensors")
    file.write_text(json.dumps(index))


def train(path, folder, **model):
    rows = write_rows(folder / "rows.jsonl", [{"text": "one two three"}])
    optimizer = {"name": "sgd", "lr": 0.1, "max_grad_norm": None, "weight_decay": 0.1}
    models = {"actor": {"role": "policy", "path": str(path), "optimizer": optimizer, **model}}
    config = {"compute_flow": "sft", "steps": 1, "output_dir": str(folder / "run"), "models": models}
    cf.run(config | {"data": {"train": rows, "prompts_per_step": 1}}, local=True)
    return folder / "run/export/actor"


def assert_whole(export, source):
    ours, theirs = stored(export), stored(source)
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    for name in (name for name in theirs if any(part in name for part in UNTRAINED)):
        assert torch.equal(ours[name], theirs[name].to(ours[name].dtype)), name
    assert all(settings(export)[key] == settings(source)[key] for key in ("architectures", "model_type"))
    assert all((export / name).read_text() == text for name, text in PROCESSOR.items() if Path(source, name).exists())


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(3, 20)[None]).logits


def export_as_loaded(model, folder):
    model.export(folder, ((name, weight.detach()) for name, weight in model.named_parameters()))
    return folder


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "deepseek_v3"])
def test_an_export_has_the_update_and_all_that_was_not_trained(tmp_path, family):
    """Weight decay would shrink a tower that is loaded and gets no gradient."""
    export = train(path := save_source(tmp_path / "source", family), tmp_path)
    assert_whole(export, path)
    plain, ids = load_plain(path), torch.tensor([[*tiny_tokenizer()("one two three")["input_ids"], EOS]])
    before = {name: weight.detach().clone() for name, weight in plain.named_parameters()}
    plain(input_ids=ids, labels=ids).loss.backward()
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.ndim > 1)} for weight in plain.parameters()]
    torch.optim.SGD(groups, 0.1).step()
    assert_same_update(before, dict(load_plain(export).named_parameters()), dict(plain.named_parameters()))

    options = "--dtype", "bfloat16", "--shard-size", "1"
    assert main(["export", str(tmp_path / "run"), "-o", str(tmp_path / "out"), *options]) == 0
    assert_whole(tmp_path / "out/actor", path)
    assert stored(tmp_path / "out/actor")["mtp.fc.weight"].dtype == torch.bfloat16


@pytest.mark.needs("peft")
def test_an_adapter_is_merged_into_the_whole_model_and_so_is_a_run_that_starts_from_it(tmp_path):
    path = save_source(tmp_path / "source", "qwen3_5")
    first = train(path, tmp_path, lora={"rank": 2})
    assert_whole(first, path)
    assert (logits(load_plain(first)) - logits(load_plain(path))).abs().max() > 1e-2
    started = LanguageModel.load(str(first / "adapter"), **CPU)
    assert_whole(second := export_as_loaded(started, tmp_path / "second"), path)
    torch.testing.assert_close(stored(second), stored(first))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "mixtral"])
def test_experts_that_the_source_stores_fused_stay_fused(tmp_path, family):
    plain = load_plain(save_family(tmp_path / "source", family))
    save_file(plain.state_dict(), tmp_path / "source/model.safetensors", metadata={"format": "pt"})
    export = export_as_loaded(LanguageModel.load(str(tmp_path / "source"), **CPU), tmp_path / "out")
    torch.testing.assert_close(stored(export), plain.state_dict(), rtol=0, atol=0)


def test_a_wrapper_whose_prefix_transformers_drops_gets_it_back(tmp_path):
    text = TEXT | LOCAL_EXPERTS | {"head_dim": 8, "intermediate_size_mlp": 48, "num_hidden_layers": 1}
    config = AutoConfig.for_model("llama4", text_config=text, vision_config=IMAGE_TOWER | {"vision_output_dim": 16})
    for key in ("projector_input_dim", "projector_output_dim"):
        setattr(config.vision_config, key, 16)
    AutoModelForImageTextToText.from_config(config).save_pretrained(path := tmp_path / "source")
    assert_whole(export_as_loaded(LanguageModel.load(str(path), **CPU), tmp_path / "out"), path)


def test_the_heads_of_an_fp8_checkpoint_become_plain_weights_like_the_rest(tmp_path):
    plain = stored(save_family(path := tmp_path / "source", "glm4_moe", moe_intermediate_size=32))
    plain["model.layers.4.eh_proj.weight"] = torch.randn(32, 32)
    files = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        files[name] = plain[name].to(torch.float8_e4m3fn)
        scales = files[f"{name}_scale_inv"] = torch.rand([size // 16 for size in plain[name].shape])
        plain[name] = files[name].float() * torch.kron(scales, torch.ones(16, 16))
    save_file(files, path / "model.safetensors", metadata={"format": "pt"})
    quantization = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}
    (path / "config.json").write_text(json.dumps(settings(path) | quantization))
    export = export_as_loaded(LanguageModel.load(str(path), **CPU), tmp_path / "out")
    torch.testing.assert_close(stored(export), plain)
    assert "quantization_config" not in settings(export)


def test_a_source_may_be_removed_during_a_run_but_not_written_to(tmp_path):
    path = save_source(tmp_path / "source", "qwen3")
    copy = shutil.copytree(path, tmp_path / "copy")
    removed, overwritten = (LanguageModel.load(str(folder), **CPU) for folder in (copy, path))
    shutil.rmtree(copy)
    assert_whole(export_as_loaded(removed, tmp_path / "out"), path)
    Path(path, "heads.safetensors").write_bytes(b"")
    with pytest.raises(RunFailed, match=r"heads\.safetensors has been written to since the model was loaded"):
        export_as_loaded(overwritten, tmp_path / "other")


def test_a_pickled_source_keeps_its_heads_and_loses_the_constants_of_old_releases(tmp_path):
    weights = stored(path := save_family(tmp_path / "source", "llama")) | {HEADS[0]: torch.randn(4, 4)}
    Path(path, "model.safetensors").unlink()
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(weights | stale, Path(path, "pytorch_model.bin"))
    export = export_as_loaded(LanguageModel.load(path, **CPU), tmp_path / "out")
    torch.testing.assert_close(stored(export), weights, rtol=0, atol=0)
