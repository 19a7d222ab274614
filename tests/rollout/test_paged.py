"""What the paged KV cache computes and holds, on a real model."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from chatflow.rollout.builtin import eager_attention
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.engine import Rollout
from chatflow.rollout.request import SampleRequest
from tests.rollout.sampled import PARAMS, assert_exact_logprobs, counting_tokens, requests, tokens

ENDLESS = replace(PARAMS, stop_ids=())


def cached_tokens(engine):
    return sum(keys.shape[0] * keys.shape[2] for keys, _ in engine.decoder.runner.cache.layers[:1])


def decode(engine, rows, go_on=None):
    with engine.running():
        engine.decode(rows, go_on)


def test_a_prompt_is_fed_once_and_a_finished_row_never(llama):
    passes = []
    with counting_tokens(llama) as fed:
        completions = BuiltinEngine(llama, 4096, 16, lambda: passes.append(1)).sample(requests()[::-1], PARAMS)
    assert sum(fed) == 9 + 1 + 4 + 9 + 30 + sum(len(completion.tokens) - 1 for completion in completions)
    assert len(passes) == len(fed) and max(fed) <= 16


@pytest.mark.parametrize("budget", [4096, 64], ids=["all at once", "one after another"])
def test_a_system_prompt_is_fed_once_for_all_prompts(llama, budget):
    system = np.random.default_rng(0).integers(3, 300, 40)
    engine, params = BuiltinEngine(llama, budget, 16), replace(ENDLESS, max_new_tokens=5)
    prompts = [np.append(system, [10 + i] * 9) for i in range(5)]
    rows = [Rollout(SampleRequest(prompt, (i, k)), params, engine) for i, prompt in enumerate(prompts) for k in (0, 1)]
    with counting_tokens(llama) as fed:
        decode(engine, rows)
    assert sum(fed) == 40 + 5 * 9 + 10 * 4
    assert_exact_logprobs(llama, rows)


def test_prompts_that_begin_one_another_are_exact(llama):
    longest, engine = np.random.default_rng(0).integers(3, 300, 17), BuiltinEngine(llama, 4096, 5)
    rows = [Rollout(SampleRequest(longest[:n], (n,)), PARAMS, engine) for n in (8, 16, 4, 17, 12, 1, 9, 8)]
    decode(engine, rows)
    assert_exact_logprobs(llama, rows)


def test_preempted_rows_give_the_same_samples(llama):
    expected = tokens(BuiltinEngine(llama, 4096, 512).sample(requests([4], 10), ENDLESS))
    with counting_tokens(llama) as fed:
        assert tokens(BuiltinEngine(llama, 48, 512).sample(requests([4], 10), ENDLESS)) == expected
    assert sum(fed) > 4 + 10 * 11


def test_rows_that_are_gathered_in_several_groups_are_exact(llama, monkeypatch):
    monkeypatch.setattr(eager_attention, "_GATHERED_ON_CPUS", 20)
    engine = BuiltinEngine(llama, 4096, 512)
    rows = [Rollout(request, PARAMS, engine) for request in requests()]
    decode(engine, rows)
    assert_exact_logprobs(llama, rows)


def test_waiting_rows_take_the_place_of_finished_ones(llama):
    with counting_tokens(llama) as passes:
        completions = BuiltinEngine(llama, 4 + 4 * 12, 16).sample(requests([4], 40), PARAMS)
    assert len(passes) <= sum(len(completion.tokens) for completion in completions) / 4 + 12


def test_memory_follows_the_tokens_that_exist_and_not_the_limits(llama):
    sizes = []
    engine = BuiltinEngine(llama, 2**30, 512, lambda: sizes.append(cached_tokens(engine)))
    completions = engine.sample(requests(), replace(PARAMS, max_new_tokens=200, stop_ids=tuple(range(0, 300, 4))))
    assert max(sizes) < 2 * (53 + sum(len(completion.tokens) + 3 for completion in completions))


@pytest.mark.parametrize("budget", [45, 100, 160])
def test_the_cache_stays_in_budget_and_is_freed(llama, budget):
    sizes, tensors = [], []

    def measure():
        sizes.append(cached_tokens(engine))
        tensors.append(weakref.ref(engine.decoder.runner.cache.layers[0][0]))

    gc.disable()
    try:
        engine = BuiltinEngine(llama, budget, 16, measure)
        engine.sample(requests(), ENDLESS)
        assert all(tensor() is None for tensor in tensors)
    finally:
        gc.enable()
    assert budget / 2 < max(sizes) <= budget


def test_the_cache_stays_in_budget_when_rows_arrive_as_others_finish(llama):
    sizes = []
    engine = BuiltinEngine(llama, 128, 512, lambda: sizes.append(cached_tokens(engine)))
    long, short, late = requests([60, 4, 56], 1)
    rows = [Rollout(long, replace(ENDLESS, max_new_tokens=1), engine)]
    rows += [Rollout(each, replace(ENDLESS, max_new_tokens=3), engine) for each in (short, late)]
    decode(engine, rows[:2], lambda: False)
    decode(engine, rows[1:])
    assert max(sizes) <= 128
    assert_exact_logprobs(llama, rows)


@pytest.mark.parametrize("budget", [4096, 120])
def test_an_evaluation_between_slices_uses_the_same_blocks(llama, budget):
    sizes = []
    engine = BuiltinEngine(llama, budget, 512, lambda: sizes.append(cached_tokens(engine)))
    training, evaluation = engine.for_queue(), engine.for_queue()
    rows, held_out = ([Rollout(each, ENDLESS, engine) for each in requests([30, 9], count)] for count in (3, 4))
    with counting_tokens(llama) as fed:
        for _ in range(6):
            decode(training, rows, lambda: False)
        decode(evaluation, held_out)
        evaluation.close_queue()
        decode(training, rows)
    assert max(sizes) <= budget
    assert (sum(fed) == 30 + 9 + 14 * 11) == (budget == 4096)  # with room, nothing is computed twice
    assert_exact_logprobs(llama, rows + held_out)


def test_a_step_that_broke_off_leaves_nothing_in_the_cache(llama):
    def fail(*_):
        raise MemoryError

    engine = BuiltinEngine(llama, 4096, 512)
    rows = [Rollout(request, PARAMS, engine) for request in requests()]
    with llama.model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(MemoryError):
        decode(engine, rows)
    decode(engine, rows)
    assert_exact_logprobs(llama, rows)
