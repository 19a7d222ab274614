"""What the tests of sampling engines share: a model that vLLM can run, requests, an environment, and the reference."""

import os
from itertools import pairwise

import numpy as np
import pytest
import torch

import chatflow as cf
from chatflow.config.schema import Config
from chatflow.data.batch import from_records, ids_of
from chatflow.models.rows import TokenRow
from chatflow.parallel.mesh import Mesh
from chatflow.rollout.engine import Rollout, SamplingEngine
from chatflow.rollout.request import SampleRequest, SamplingParams
from scripts.harness.tiny import save_tiny_lm
from tests.models.reference import assert_close, plain_lm, plain_scores, row

INSTANT = 1e-9  # seconds: a slice of one forward pass
ALONE = Mesh(torch.device("cpu"))
needs_vllm = pytest.mark.skipif(
    not os.environ.get("CHATFLOW_VLLM_PYTHON"),
    reason="set CHATFLOW_VLLM_PYTHON to the Python of an environment with vLLM (see docs/placement.md)",
)


def save_lm(folder, arch="llama", seed=0, **overrides):
    """vLLM has no attention kernel for heads narrower than 32."""
    return save_tiny_lm(folder, arch, seed, head_dim=32, **overrides)


def vllm_config(path, call=None, model=None, **changes):
    actor = {"role": "policy", "path": path, "calls": {"generate": {"engine": "vllm", **(call or {})}}}
    config = {"steps": 1, "output_dir": "run", "data": {"train": "rows.jsonl"}, **changes}
    return Config.model_validate(config | {"models": {"actor": actor | (model or {})}})


def requests(lengths=(9, 1, 4, 9, 200), samples=3):
    """The longest prompt fills a block of vLLM's prefix cache."""
    prompts = [np.random.default_rng(i).integers(3, 300, length) for i, length in enumerate(lengths)]
    for prompt in prompts:
        prompt[2:3] = 1  # the pad id, which is also the model's end id
    return [SampleRequest(prompt, (7, i, k)) for i, prompt in enumerate(prompts) for k in range(samples)]


def seeded_rows(count):
    """Rollouts that differ only in their seeds."""
    params, engine = SamplingParams(10**6, 1.0), SamplingEngine()
    return [Rollout(SampleRequest(np.ones(1), (3, i)), params, engine) for i in range(count)]


def tokens(completions):
    return [completion.tokens.tolist() for completion in completions]


def through_one_buffer(path):
    """A model's weights, each valid only until the next is read."""
    buffer = torch.empty(2**16)
    for name, weight in plain_lm(path).named_parameters():
        yield name, buffer[: weight.numel()].view(weight.shape).copy_(weight.detach())
        buffer.fill_(torch.nan)


def gap(path, asked, completions, temperature):
    """The largest distance of a sampled log-prob from plain transformers'."""
    rows = [row(request.prompt, done.tokens) for request, done in zip(asked, completions, strict=True)]
    with torch.no_grad():
        expected = plain_scores(plain_lm(path), rows, temperature)[0]
    return float((torch.from_numpy(np.concatenate([c.logprobs for c in completions])) - expected).abs().max())


def spanning_strings(hf, rows):
    """Stop strings that begin in one token of a row and end in the next, at most one for each row."""
    found = []
    for ids in rows:
        texts = [hf.decode([token], skip_special_tokens=True) for token in ids[3:]]
        found += [a[-1] + b[0] for a, b in pairwise(texts) if a and b and (a + b).isascii()][:1]
    return tuple(found)


def cut_at(hf, ids, strings):
    """The tokens up to the first of `strings`, and the finish reason."""
    for count in range(1, len(ids) + 1):
        if any(string in hf.decode(ids[:count], skip_special_tokens=True) for string in strings):
            return ids[:count], "stop"
    return ids, "length"


def drain(driven, between=lambda: None):
    while driven.mesh.max([sum(driven.role.unfinished_rollouts().values())])[0]:
        driven.call(1, "advance_rollouts", INSTANT)
        between()


def prompts(*texts, **columns):
    records = [{"prompt": text, "prompt_index": i, "_epoch": 0, **columns} for i, text in enumerate(texts)]
    return from_records([(i,) for i in range(len(texts))], records)


def whole(driven, step, *args, **kwargs):
    """`generate` under the name that `begin_rollouts` has here, and so with its seeds."""
    begin, driven.role.begin_rollouts = driven.role.begin_rollouts, driven.role.generate
    try:
        return driven.call(step, "begin_rollouts", *args, **kwargs)
    finally:
        driven.role.begin_rollouts = begin


def assert_same(ours, theirs):
    assert ids_of(ours) == ids_of(theirs)
    assert [ids.tolist() for ids in ours["tokens"]] == [ids.tolist() for ids in theirs["tokens"]]
    assert ours["finish_reason"] == theirs["finish_reason"]
    for first, second in zip(ours["logprobs"], theirs["logprobs"], strict=True):
        assert_close(first, torch.from_numpy(second))


def assert_exact(path, seqs, temperature=0.8):
    rows = [TokenRow(*pair) for pair in zip(seqs["tokens"], seqs["mask"], strict=True)]
    with torch.no_grad():
        assert_close(np.concatenate(seqs["logprobs"]), plain_scores(plain_lm(path), rows, temperature)[0])


class Echo(cf.Env):
    """Tells the model how much it wrote, and gives 0.5 a turn."""

    turns = 3

    def step(self, text):
        self.turns -= 1
        return f" {len(text)}?" if self.turns else None, 0.5
