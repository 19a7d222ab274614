"""Every shipped recipe, as `chatflow init` writes it, with tiny models in place of those on the hub."""

from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoTokenizer

import chatflow as cf
from chatflow.cli.recipes import recipe_names, write_recipe
from chatflow.compiler.checks.plausibility import implausible_settings
from chatflow.compiler.flows import built_in_flows, find_flow
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.flow.trace import trace_flow
from chatflow.roles.registry import role_class
from scripts.harness.runs import assert_same_update, read_rows, samples, weights, write_rows
from tests import plain

CONFIGS = Path(__file__).parents[2] / "configs"


def written(shelf, folder, name):
    """The recipe's config, and the overrides that keep it from downloading."""
    path = write_recipe(name, folder)
    recipe = yaml.safe_load(path.read_text())
    overrides = [f"output_dir={folder / 'run'}", "sampling.max_new_tokens=4"]
    overrides += [
        f"models.{key}.path={shelf.classifier if 'label' in model else shelf.lm}"
        for key, model in recipe["models"].items()
        if "path" in model
    ]
    if isinstance(recipe["data"]["train"], dict):
        rows = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(4)]
        overrides.append(f"data.train={write_rows(folder / 'rows.jsonl', rows)}")
    return path, overrides


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_comes_with_its_files_and_traces(shelf, vision_model, tmp_path, name):
    if name == "agent":
        pytest.importorskip("openai")
    path, overrides = written(shelf, tmp_path, name)
    if name == "shapes":  # the tiny model's patches are smaller, so that a picture has more tokens
        tile = "data.image_processor_kwargs.max_image_size.longest_edge=16"
        overrides += [f"models.actor.path={vision_model('idefics3')}", tile]
    config = load_config(path, overrides)
    roles = {key: (role_class(key, model), model) for key, model in config.models.items()}
    graph = trace_flow(find_flow(config.compute_flow), roles, config.params)
    trained = {node.model for node in graph.nodes.values() if node.method == "train"}
    assert trained and trained == {key for key, model in config.models.items() if model.optimizer}
    assert implausible_settings(config, graph, train_rows=1000) == []
    if config.device != "cuda":  # a tiny model cannot be split as the recipes for GPUs split theirs
        if name.startswith("gsm8k"):
            pytest.importorskip("math_verify")
        assert preflight(config).warnings == []


@pytest.mark.parametrize("flow", ["gspo", "cispo", "sapo", "dppo"])
def test_a_recipe_for_a_treatment_of_the_ratio_has_ratios_other_than_1(flow):
    assert yaml.safe_load((CONFIGS / f"{flow}-sentiment.yaml").read_text())["params"]["mini_batches"] > 1


def test_every_built_in_flow_has_a_recipe():
    flows = {yaml.safe_load(path.read_text())["compute_flow"] for path in CONFIGS.glob("*.yaml")}
    assert flows >= set(built_in_flows())


@pytest.mark.parametrize("name", ["duel", "judge"])
def test_an_example_is_under_40_lines(name):
    assert len((CONFIGS / "examples" / f"{name}.py").read_text().splitlines()) < 40


def run_example(shelf, folder, name, *more):
    path, overrides = written(shelf, folder, name)
    small = ["steps=1", "data.prompts_per_step=2", "params.samples_per_prompt=3", "eval.max_prompts=2"]
    return cf.run(path, overrides=[*overrides, *small, *more], local=True)


def test_the_duels_players_learn_from_opposite_rewards_for_one_text(shelf, tmp_path):
    players = ("attacker", "defender")
    sgd = [f"models.{name}.optimizer={{name: sgd, lr: 0.05, max_grad_norm: null}}" for name in players]
    rows = run_example(shelf, tmp_path, "duel", *sgd)

    assert rows[1]["reward"] + rows[1]["defender/reward"] == pytest.approx(1)
    assert rows[0]["eval/reward"] + rows[0]["eval/defender/reward"] == pytest.approx(1)
    attacks, defences = ([row for row in samples(tmp_path / "run") if row["model"] == name] for name in players)
    assert [row["prompt"] for row in defences] == [row["prompt"] + row["completion"] for row in attacks]
    scores = torch.tensor([row["reward"] for row in defences], dtype=torch.float64).view(2, 3)
    advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).view(-1, 1)
    for name, own, sign in zip(players, (attacks, defences), (-1, 1), strict=True):
        model, (ids, attention, mask) = plain.load_lm(shelf.lm), plain.pad(own)
        gain = plain.masked_mean(sign * advantages * plain.logprobs(model, ids, attention), mask)
        plain.sgd(model.parameters(), -gain, 0.05)
        assert_same_update(weights(shelf.lm), weights(tmp_path / "run/export" / name), plain.named_weights(model))


def test_the_judges_answer_is_the_reward(shelf, tmp_path):
    run_example(shelf, tmp_path, "judge")

    model, tokenizer = plain.load_lm(shelf.lm), AutoTokenizer.from_pretrained(shelf.lm)
    yes, no = tokenizer.convert_tokens_to_ids(["Y", "N"])
    rows = read_rows(tmp_path / "run/samples/step-000001.jsonl")
    assert len(rows) == 6
    for row in rows:
        question = f'"{row["prompt"]}{row["completion"]}"\n\nIs this review positive? Answer Yes or No.'
        ids = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        logits = model(torch.tensor([ids])).logits[0, -1]
        assert row["reward"] == pytest.approx((logits[yes] - logits[no]).sigmoid().item(), abs=1e-5)
    assert weights(tmp_path / "run/export/actor")["model.norm.weight"].ne(model.model.norm.weight).any()
