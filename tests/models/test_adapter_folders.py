"""A PEFT folder as a model's path, against plain peft with nothing merged."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import chatflow as cf
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.models.info import read_model_info
from chatflow.models.language import LanguageModel
from chatflow.models.merging import plain_folder
from chatflow.models.scoring import Classifier, ValueModel
from chatflow.models.weight_files import weights_digest
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.driven_roles import SGD, DrivenRole
from scripts.harness.ranks import run_ranks
from scripts.harness.runs import assert_identical_run, assert_same_run, assert_same_update, weights
from scripts.harness.tiny import EOS, save_tiny_classifier, save_tiny_lm
from tests.models.reference import CPU

peft = pytest.importorskip("peft")

from tests.models.adapters import IDS, assert_same_logits, lora, save_adapter  # noqa: E402

TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}}
UNTIED = {"tie_word_embeddings": False}
# The base's settings, the adapter's, and the rows of a resized vocabulary.
KINDS = {
    "lora": ({}, lora(), None),
    "dora": ({}, lora(use_dora=True), None),
    "rslora with patterns": ({}, lora(**PATTERNS), None),
    "pissa": ({}, lora(init_lora_weights="pissa"), None),
    "biases": ({"attention_bias": True}, lora(bias="all"), None),
    "ia3": ({}, peft.IA3Config(), None),
    "vera": ({}, peft.VeraConfig(r=4), None),
    "one of two tied tables": ({}, lora(target_modules=TABLES[:1]), None),
    "both tied tables": ({}, lora(target_modules=TABLES), None),
    "a whole tied head": ({}, lora(modules_to_save=TABLES[1:]), None),
    "resized": ({}, lora(), 304),
    "resized and trained whole": (UNTIED, lora(modules_to_save=TABLES), 304),
    "resized with trained tokens": ({}, lora(trainable_token_indices=[7, 302]), 304),
    "gpt2": ({"arch": "gpt2"}, lora(target_modules=["c_attn"]), None),
    "experts": ({"arch": "mixtral", "num_local_experts": 4}, lora(target_modules="all-linear"), None),
}


@pytest.fixture
def own_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


def edit_settings(folder, **changes):
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_merged(adapted, base, folder):
    adapted.merge_and_unload().save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_loads_as_the_adapted_model(tmp_path, kind):
    shape, settings, rows = KINDS[kind]
    base, folder = save_tiny_lm(tmp_path / "base", **shape), str(tmp_path / "adapter")
    adapted = save_adapter(base, folder, settings, rows=rows)

    module = LanguageModel.load(folder, **CPU)
    module.export(tmp_path / "export", module.named_parameters())

    ids = torch.cat([IDS, torch.tensor([[302 if rows else 9]])], dim=1)
    assert_same_logits(module.model, adapted, ids)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "export"), adapted, ids)
    assert read_model_info(folder, "path").vocabulary == (rows or 300)
    assert module.packed and module.model.name_or_path == folder


def test_an_adapter_beside_weights_adapts_those_and_not_the_base_that_it_names(shelf, tmp_path):
    folder = shutil.copytree(shelf.lm, tmp_path / "both")
    adapted = save_adapter(shelf.lm, folder)
    edit_settings(folder, base_model_name_or_path=shelf.other_lm)
    assert_same_logits(LanguageModel.load(str(folder), **CPU).model, adapted)


@pytest.mark.parametrize(("arch", "labels"), [("llama", 1), ("llama", 3), ("distilbert", 2)])
def test_a_classifier_takes_its_head_from_the_adapter(shelf, tmp_path, arch, labels):
    base = shelf.lm if arch == "llama" else save_tiny_classifier(tmp_path / "base")
    settings = lora(task_type="SEQ_CLS", target_modules="all-linear")
    folder = str(tmp_path / "adapter")
    adapted = save_adapter(base, folder, settings, AutoModelForSequenceClassification, num_labels=labels)

    info = read_model_info(folder, "path")
    assert info.is_classifier and len(info.labels) == labels
    assert_same_logits(Classifier.load(folder, **CPU).model, adapted)
    if labels == 1:
        assert_same_logits(ValueModel.load(folder, **CPU).model, adapted)


def test_the_tokenizer_is_the_adapters_or_else_its_bases_and_the_end_tokens_are_the_bases(tmp_path):
    base = save_tiny_lm(tmp_path / "base", eos_token_id=[EOS, 7])
    save_adapter(base, folder := tmp_path / "tuned")
    assert len(Tokenizer.load(folder).hf) == 300

    own = AutoTokenizer.from_pretrained(base)
    own.add_tokens(["<new>"])
    own.save_pretrained(folder)
    tokenizer = Tokenizer.load(folder)
    assert len(tokenizer.hf) == 301 and tokenizer.stop_ids == (EOS, 7)


@pytest.mark.parametrize(
    ("settings", "trained"), [(lora(**PATTERNS), None), (lora(**PATTERNS), "lora"), (lora(use_dora=True), "lora")]
)
def test_every_role_runs_resumes_and_exports_as_from_the_model_that_peft_merges(shelf, tmp_path, settings, trained):
    start, scorer = str(tmp_path / "start"), str(tmp_path / "scorer")
    plain = save_merged(save_adapter(shelf.lm, start, settings), shelf.lm, tmp_path / "plain")
    head = lora(task_type="SEQ_CLS"), AutoModelForSequenceClassification
    plain_scorer = save_merged(save_adapter(shelf.lm, scorer, *head, num_labels=1), shelf.lm, tmp_path / "plain-scorer")

    def config(name, policy, reward):
        own = {"path": policy} | ({"lora": {"rank": 2, "targets": ["q_proj", "up_proj"]}} if trained else {})
        models = {"actor": own, "critic": own, "ref": {"path": policy}, "reward": {"path": reward, "label": None}}
        return shelf.ppo(tmp_path / name, models=models)

    cf.run(config("expected", plain, plain_scorer), local=True)
    cf.run(config("straight", start, scorer), local=True)
    for steps in (1, 2):
        cf.run(config("resumed", start, scorer) | {"steps": steps}, local=True)

    assert_same_run(tmp_path / "straight", tmp_path / "expected", plain)
    assert_identical_run(tmp_path / "resumed", tmp_path / "straight")
    for name, kind, ours in (
        ("actor", AutoModelForCausalLM, LanguageModel),
        ("critic", AutoModelForSequenceClassification, ValueModel),
    ):
        export = tmp_path / "straight/export" / name
        if trained:
            whole, options = kind.from_pretrained(export), {"num_labels": 1} if name == "critic" else {}
            assert_same_logits(kind.from_pretrained(export / "adapter", **options), whole)
            assert_same_logits(ours.load(str(export / "adapter"), **CPU).model, whole)
            assert (export / "adapter/model.safetensors").exists() == settings.use_dora
        if trained and not settings.use_dora:
            base = kind.from_pretrained(shelf.lm, **options)
            assert_same_logits(peft.PeftModel.from_pretrained(base, export / "adapter"), whole)


def sharded_weights(mesh, path, layout):
    role = DrivenRole(mesh, "policy", path, optimizer=SGD, parallel=layout).role
    return {name: weight.clone() for name, weight in role.named_weights()}


@pytest.mark.parametrize("layout", [{"zero": 3}, {"tp": 2}, {"pp": 2}], ids=str)
def test_each_rank_of_a_sharded_model_gets_the_adapted_weights(shelf, tmp_path, layout):
    folder = str(tmp_path / "adapter")
    plain = save_merged(save_adapter(shelf.lm, folder), shelf.lm, tmp_path / "plain")
    shape = {key: size for key, size in layout.items() if key != "zero"}
    for found in run_ranks(sharded_weights, 2, folder, layout, **shape):
        assert_same_update(weights(shelf.lm), found, weights(plain))


def test_the_merged_folder_is_shared_and_lasts_until_its_last_reader_leaves(shelf, tmp_path, own_temporary_folder):
    save_adapter(shelf.lm, folder := str(tmp_path / "adapter"))
    with plain_folder(folder) as first:
        with plain_folder(folder) as second:
            assert second == first
        assert Path(first, "model.safetensors").exists()
        save_adapter(shelf.lm, folder, lora(r=2))
        with plain_folder(folder) as changed:
            assert changed != first
    assert not list((tmp_path / "tmp").rglob("*.safetensors"))


def test_the_digest_follows_the_adapter_its_settings_and_its_base_but_not_their_places(shelf, tmp_path):
    save_adapter(shelf.lm, folder := tmp_path / "adapter")
    digests = [weights_digest(folder)]
    edit_settings(folder, base_model_name_or_path=str(shutil.copytree(shelf.lm, tmp_path / "moved")))
    assert weights_digest(folder) == digests[0]
    for change in ({"lora_alpha": 1}, {"base_model_name_or_path": shelf.other_lm}):
        edit_settings(folder, **change)
        digests.append(weights_digest(folder))
    save_adapter(shelf.lm, folder, lora(r=2))
    assert len({*digests, weights_digest(folder)}) == 4


def drop_a_weight(folder, _):
    file = folder / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), file)


def on_base(**shape):
    return lambda folder, other: edit_settings(folder, base_model_name_or_path=save_tiny_lm(other, **shape))


def learn_a_prompt(folder, other):
    save_adapter(save_tiny_lm(other), folder, peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))


FAULTS = {
    "PROMPT_TUNING learns a prompt": learn_a_prompt,
    "an activated LoRA": lambda folder, _: edit_settings(folder, alora_invocation_tokens=[7], task_type="CAUSAL_LM"),
    "is not on this machine": lambda folder, other: edit_settings(folder, base_model_name_or_path=str(other)),
    "names no base model": lambda folder, _: edit_settings(folder, base_model_name_or_path=None),
    "is an adapter too": lambda folder, _: edit_settings(folder, base_model_name_or_path=str(folder)),
    "no adapter_model.safetensors": lambda folder, _: (folder / "adapter_model.safetensors").unlink(),
    "cannot be read": lambda folder, _: (folder / "adapter_model.safetensors").write_text("cut off"),
    "not valid JSON": lambda folder, _: (folder / "adapter_config.json").write_text("{"),
    "has no weights for": drop_a_weight,
    "size mismatch": on_base(hidden_size=16),
    "has no place for model.layers.1": on_base(num_hidden_layers=1),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_an_adapter_that_cannot_start_a_run_is_refused_before_it(shelf, tmp_path, cause):
    save_adapter(shelf.lm, folder := tmp_path / "adapter")
    FAULTS[cause](folder, tmp_path / "other")
    with pytest.raises(cf.Refused, match=f"models.actor.path: .*{cause}"):
        preflight(load_config(shelf.grpo(tmp_path / "run", models={"actor": {"path": str(folder)}})))


def test_new_rows_that_the_adapter_did_not_save_are_not_made_up(tmp_path):
    base, folder = save_tiny_lm(tmp_path / "base", **UNTIED), str(tmp_path / "adapter")
    save_adapter(base, folder, lora(target_modules=TABLES[:1]), rows=304)
    with pytest.raises(cf.Refused, match=r"has all of lm_head\.weight"):
        LanguageModel.load(folder, **CPU)
