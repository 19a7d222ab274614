"""chatflow's models under the backend on two ranks, against plain transformers on one row at a time."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from chatflow.config.schema import OptimizerConfig
from chatflow.models.language import LanguageModel
from chatflow.models.rows import TokenRow
from chatflow.models.scoring import Classifier, ValueModel
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.request import SampleRequest, SamplingParams
from chatflow.training.deepspeed.backend import DeepSpeedBackend
from scripts.harness.ranks import as_if_large, run_ranks
from scripts.harness.tiny import save_tiny_classifier, save_tiny_lm
from tests.kernels.cpu import use_onednn
from tests.training import passes

SGD = OptimizerConfig(name="sgd", lr=0.02, max_grad_norm=None)
TEMPERATURE = 0.8
DUMMY = [TokenRow(np.array([5]), np.array([False]))]
PROMPTS = [np.array([7, 8, 9]), np.array([20, 21]), np.array([30])]
STEPS = 3  # ZeRO-3 records the order of modules in one pass, and prefetches by it in later ones
CLASSES = {"policy": LanguageModel, "critic": ValueModel, "reward": Classifier}
CASES = [
    # kind, architecture, ZeRO stage, activation checkpointing
    *(("policy", "gpt2", zero, True) for zero in (1, 3)),
    *(("policy", "llama", zero, zero == 2) for zero in (0, 2, 3)),
    ("policy", "bloom", 3, False),  # the padded path
    ("critic", "gpt2", 2, False),
    ("critic", "llama", 3, True),
    ("reward", "distilbert", 3, False),
]
IN_BFLOAT16 = [("policy", 0), ("policy", 3), ("critic", 3)]


def batches_of(step):
    """Three micro-batches, then one, so that a rank has fewer than the other and then none."""
    random = np.random.default_rng(step)
    batches = []
    for _ in range((3, 1, 2)[step]):
        prompt = random.integers(4, 100, random.integers(1, 5))
        rows = [np.append(prompt, random.integers(4, 100, random.integers(1, 5))) for _ in range(2)]
        batches.append([TokenRow(tokens, np.arange(len(tokens)) >= len(prompt)) for tokens in rows])
    return batches


def outputs(kind, output):
    return output[0] if kind == "policy" else output.flatten()


def plain_outputs(kind, model, row):
    tokens = torch.from_numpy(row.tokens)[None]
    if kind == "reward":
        return model(tokens).logits[0]
    if kind == "critic":
        return model.score(model.base_model(tokens).last_hidden_state)[0, row.predictors, 0]
    logprobs = (model(tokens).logits[0] / TEMPERATURE).log_softmax(-1)
    return logprobs[row.predictors, row.tokens[row.mask]]


def objective(values):
    return (values - 1).square().sum() / 100


def train(mesh, folder, kind, zero, checkpointing, dtype=torch.float32):
    model = CLASSES[kind].load(folder, device=mesh.device, dtype=torch.float32, activation_checkpointing=checkpointing)
    backend = DeepSpeedBackend(model, SGD, zero=zero, mesh=mesh, dtype=dtype, timeout_seconds=30)
    completions, options = [], [TEMPERATURE] * (kind == "policy")
    for step in range(STEPS):
        own = batches_of(step)[mesh.rank :: mesh.size]
        passes.update(backend, own, lambda output: objective(outputs(kind, output)), DUMMY, SGD.lr, *options)
        if kind == "policy" and step:
            requests = [SampleRequest(prompt, (0,)) for prompt in PROMPTS[mesh.rank :: mesh.size]]
            params = SamplingParams(2 + 2 * mesh.rank, 1.0, logprob_temperature=TEMPERATURE)
            with backend.gathered():
                completions = BuiltinEngine(model, 1024, 1024).sample(requests, params)
        if step:
            own = batches_of(0)[mesh.rank :: mesh.size]
            scores = [outputs(kind, output) for output in passes.infer(backend, own, DUMMY, *options)]
    return dict(backend.weights()), scores, completions


def train_all(mesh, folders):
    as_if_large()
    if mesh.rank:  # as on another processor, or with other shapes
        use_onednn()
    seen = {case: train(mesh, folders[case[:2]], case[0], *case[2:]) for case in CASES}
    for kind, zero in IN_BFLOAT16:
        seen["bfloat16", kind, zero] = train(mesh, folders[kind, "llama"], kind, zero, True, torch.bfloat16)
    return seen


def train_plainly(kind, folder):
    """The trained model, and its weights before."""
    model = (AutoModelForCausalLM if kind == "policy" else AutoModelForSequenceClassification).from_pretrained(folder)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=SGD.lr)
    for step in range(STEPS):
        optimizer.zero_grad()
        sum(objective(plain_outputs(kind, model, row)) for rows in batches_of(step) for row in rows).backward()
        optimizer.step()
    return model.requires_grad_(False), before


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def save(kind, arch):
        folder = tmp_path_factory.mktemp(arch)
        return save_tiny_lm(folder, arch) if kind == "policy" else save_tiny_classifier(folder, ["SCORE"], arch)

    return {pair: save(*pair) for pair in dict.fromkeys(case[:2] for case in CASES)}


@pytest.fixture(scope="module")
def ranks(folders):
    return run_ranks(train_all, 2, folders)


@pytest.fixture(scope="module")
def references(folders):
    return {(kind, arch): train_plainly(kind, folder) for (kind, arch), folder in folders.items()}


def error_of_update(weights, model, before):
    expected = dict(model.named_parameters())
    assert set(weights) == {f"model.{name}" for name in expected}
    error = torch.cat([(weights[f"model.{name}"] - expected[name]).flatten() for name in expected])
    return error.norm() / torch.cat([(expected[name] - before[name]).flatten() for name in expected]).norm()


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_updates_scores_and_samples_match_plain_transformers(ranks, references, case):
    kind, (model, before) = case[0], references[case[:2]]
    for index, rank in enumerate(ranks):
        weights, scores, completions = rank[case]
        assert error_of_update(weights, model, before) < 1e-4
        for rows, actual in zip(batches_of(0)[index::2], scores, strict=True):
            expected = torch.cat([plain_outputs(kind, model, row) for row in rows])
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
        for prompt, completion in zip(PROMPTS[index::2] if kind == "policy" else [], completions, strict=True):
            tokens = np.append(prompt, completion.tokens)
            expected = plain_outputs(kind, model, TokenRow(tokens, np.arange(len(tokens)) >= len(prompt)))
            assert len(completion.tokens) == 2 + 2 * index
            np.testing.assert_allclose(completion.logprobs, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("kind", "zero"), IN_BFLOAT16)
def test_bfloat16_training_follows_float32(ranks, references, kind, zero):
    for rank in ranks:
        assert error_of_update(rank["bfloat16", kind, zero][0], *references[kind, "llama"]) < 0.1
