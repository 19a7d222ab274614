"""What every sampling engine does. vLLM starts once, and each test leaves it with the first weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from chatflow.models.language import LanguageModel
from chatflow.records.errors import Refused, RunFailed
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.request import SamplingParams
from chatflow.rollout.stop_strings import StopStrings, TokenBytes
from chatflow.rollout.vllm.arguments import vllm_arguments
from chatflow.rollout.vllm.child import Peer
from chatflow.rollout.vllm.engine import VllmEngine
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.tiny import EOS
from tests.engines import (
    cut_at,
    gap,
    needs_vllm,
    requests,
    save_lm,
    spanning_strings,
    through_one_buffer,
    tokens,
    vllm_config,
)
from tests.models.reference import CPU, plain_lm

PARAMS = SamplingParams(12, 0.6, None, 1.0, stop_ids=tuple(range(0, 300, 13)), logprob_temperature=0.6)
TOLERANCE = 1e-3


class Builtin(BuiltinEngine):
    """It samples from the trainer's own module, and holds nothing between calls."""

    def __init__(self, path):
        self.module = LanguageModel.load(path, **CPU)
        self._on_progress = lambda: None
        super().__init__(self.module, 4096, 512, lambda: self._on_progress())

    def load_weights(self, pairs):
        for name, weight in pairs:
            self.module.model.get_parameter(name).detach().copy_(weight)

    def sleep(self):
        pass

    wake = close = sleep


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Tied weights, and sampling defaults that would make every completion greedy and short."""
    path = save_lm(tmp_path_factory.mktemp("first"))
    defaults = '{"do_sample": true, "top_k": 1, "repetition_penalty": 2.0, "max_new_tokens": 2}'
    Path(path, "generation_config.json").write_text(defaults)
    return path


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_lm(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module", params=["builtin", pytest.param("vllm", marks=needs_vllm)])
def engine(request, path):
    if request.param == "builtin":
        engine = Builtin(path)
    else:
        config = vllm_config(path)
        arguments = vllm_arguments(config, config.models["actor"], "cpu", 1)
        # The embedding is larger than a bucket, and the norms share one.
        engine = VllmEngine(arguments, key="k", peer=Peer(), env={}, on_progress=int, bucket_bytes=10_000)
    yield engine
    engine.close()


@pytest.fixture
def restored(engine, path):
    yield
    engine.load_weights(through_one_buffer(path))


def first_logits(path, request):
    with torch.no_grad():
        return plain_lm(path)(torch.from_numpy(request.prompt)[None]).logits[0, -1]


@pytest.mark.parametrize(
    "changes", [{}, {"top_k": 3}, {"top_p": 0.5}, {"temperature": 0}, {"temperature": 1.9}], ids=str
)
def test_logprobs_are_the_whole_distributions_at_the_runs_temperature(engine, path, changes):
    completions = engine.sample(requests(), replace(PARAMS, **changes))
    assert gap(path, requests(), completions, 0.6) < TOLERANCE
    assert {(c.tokens.dtype, c.logprobs.dtype) for c in completions} == {(np.dtype("int64"), np.dtype("f4"))}


@pytest.mark.parametrize("changes", [{}, {"temperature": 1.9}, {"top_k": 3}, {"top_p": 0.5}], ids=str)
def test_tokens_follow_the_distribution_that_was_asked_for(engine, path, changes):
    params, asked = replace(PARAMS, max_new_tokens=1, **changes), requests([5], 600)
    probs, order = (first_logits(path, asked[0]).double() / params.temperature).softmax(0).sort(descending=True)
    kept = min(params.top_k or 300, int((probs.cumsum(0) - probs < params.top_p).sum()))
    expected = (probs[:kept] / probs[:kept].sum()).cumsum(0)
    counts = torch.tensor(tokens(engine.sample(asked, params)))[:, 0].bincount(minlength=300)[order]
    assert counts[kept:].sum() == 0
    # Kolmogorov's bound, which a right sampler exceeds for one set of seeds in a thousand.
    assert (counts[:kept].cumsum(0) / len(asked) - expected).abs().max() < 1.95 / len(asked) ** 0.5


def test_a_row_depends_on_its_seed_and_not_on_its_batch(engine):
    asked = requests()
    together = tokens(engine.sample(asked, PARAMS))
    order = np.random.default_rng(0).permutation(len(asked))
    assert tokens(engine.sample([asked[i] for i in order], PARAMS)) == [together[i] for i in order]
    assert tokens(engine.sample(asked[4:5], PARAMS)) == together[4:5]
    assert len({tuple(ids) for ids in together}) > 2 * len(asked) / 3


def test_greedy_decoding_takes_the_likeliest_token(engine, path):
    (request,) = requests([6], 1)
    (ids,) = tokens(engine.sample([request], replace(PARAMS, temperature=0, stop_ids=())))
    with torch.no_grad():
        logits = plain_lm(path)(torch.tensor([[*request.prompt, *ids]])).logits[0, 5:-1]
    assert len(ids) == 12
    assert ids == logits.argmax(-1).tolist()


def test_any_of_several_stop_ids_ends_a_row_and_is_kept(engine):
    asked, hot = requests([5], 1), replace(PARAMS, temperature=1.9, stop_ids=())
    (free,) = tokens(engine.sample(asked, hot))
    for last, limit in ((1, 12), (1, 2), (0, 1)):
        (done,) = engine.sample(asked, replace(hot, stop_ids=(free[5], free[last]), max_new_tokens=limit))
        assert (done.tokens.tolist(), done.finish_reason) == (free[: last + 1], "stop")


def test_a_stop_string_cuts_a_row_and_ends_the_work_on_it(engine, path, monkeypatch):
    tokenizer, long = Tokenizer.load(path), replace(PARAMS, max_new_tokens=40, temperature=1.5, stop_ids=())
    free = tokens(engine.sample(requests(), long))
    strings = spanning_strings(tokenizer.hf, free[::2])
    params = replace(long, stop=StopStrings(strings, TokenBytes(tokenizer)))
    completions = engine.sample(requests(), params)
    expected = [cut_at(tokenizer.hf, ids, strings) for ids in free]
    assert [(done.tokens.tolist(), done.finish_reason) for done in completions] == expected
    assert {reason for _, reason in expected} == {"stop", "length"}
    assert gap(path, requests(), completions, 0.6) < TOLERANCE

    shortest, passes = min(range(len(free)), key=lambda at: len(expected[at][0])), []
    monkeypatch.setattr(getattr(engine, "_child", engine), "_on_progress", lambda: passes.append(1))
    (ids,) = tokens(engine.sample([requests()[shortest]], params))
    assert ids == expected[shortest][0]
    assert len(ids) <= len(passes) <= len(ids) + 3 < 20  # vLLM runs a step ahead, and reports its end too


def test_the_models_end_id_stops_nothing_unless_it_is_listed(engine):
    completions = engine.sample(requests([5], 100), replace(PARAMS, temperature=9.0, stop_ids=()))
    assert any(EOS in ids[:-1] for ids in tokens(completions))
    assert {(len(done.tokens), done.finish_reason) for done in completions} == {(12, "length")}


def test_rows_stop_at_the_context(engine):
    completions = engine.sample(requests([2, 253, 256], 1), replace(PARAMS, stop_ids=()))
    assert [(len(c.tokens), c.finish_reason) for c in completions] == [(n, "length") for n in (12, 3, 0)]
    assert engine.sample([], PARAMS) == []
    for length, message in ((257, "257 tokens"), (0, "no tokens")):
        with pytest.raises(Refused, match=message):
            engine.sample(requests([length], 1), PARAMS)


@pytest.mark.usefixtures("restored")
def test_new_weights_are_used_at_once_even_for_a_cached_prompt(engine, path, other):
    before = tokens(engine.sample(requests(), PARAMS))
    engine.load_weights(through_one_buffer(other))
    assert gap(other, requests(), engine.sample(requests(), PARAMS), 0.6) < TOLERANCE
    engine.load_weights(through_one_buffer(path))
    assert tokens(engine.sample(requests(), PARAMS)) == before


@pytest.mark.usefixtures("restored")
def test_sleep_keeps_the_weights_and_takes_new_ones(engine, other):
    before = tokens(engine.sample(requests(), PARAMS))
    engine.sleep()
    engine.sleep()
    engine.wake()
    assert tokens(engine.sample(requests(), PARAMS)) == before
    engine.sleep()
    engine.load_weights(through_one_buffer(other))
    engine.sleep()
    assert gap(other, requests(), engine.sample(requests(), PARAMS), 0.6) < TOLERANCE


@pytest.mark.usefixtures("restored")
def test_diverged_weights_are_an_error(engine, path):
    weights = through_one_buffer(path)
    engine.load_weights((name, w * torch.nan if name == "model.norm.weight" else w) for name, w in weights)
    for stop in (None, StopStrings(["never"], TokenBytes(Tokenizer.load(path)))):
        with pytest.raises(RunFailed, match="not finite"):
            engine.sample(requests(), replace(PARAMS, stop=stop))
