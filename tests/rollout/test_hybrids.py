"""Cached sampling from a Gated DeltaNet hybrid, whose rows have recurrent states beside their keys and values."""

from dataclasses import replace

import numpy as np
import pytest

from chatflow.models.info import shape_of
from chatflow.models.language import LanguageModel
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.engine import Rollout
from chatflow.rollout.request import SampleRequest
from scripts.harness.families import save_family
from tests.models.reference import CPU
from tests.rollout.sampled import PARAMS, assert_exact_logprobs, counting_tokens, requests, tokens

ENDLESS = replace(PARAMS, stop_ids=())


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return LanguageModel.load(save_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5"), **CPU)


def decode(engine, rows, go_on=None):
    with engine.running():
        engine.decode(rows, go_on)


@pytest.mark.parametrize(("name", "prefill"), [("qwen3_5_moe", 2), ("qwen3_next", 16)])
def test_a_prompt_is_fed_once_for_its_group_in_passes_of_any_size(tmp_path, name, prefill):
    model = LanguageModel.load(save_family(tmp_path, name), **CPU)
    engine = BuiltinEngine(model, 4096, prefill)
    rows = [Rollout(request, PARAMS, engine) for request in requests((9, 1, 2, 13), 2)]
    with counting_tokens(model) as fed:
        decode(engine, rows)
    assert sum(fed) == 9 + 1 + 2 + 13 + sum(len(row.tokens) - 1 for row in rows)
    assert_exact_logprobs(model, rows)


def test_prompts_that_begin_one_another_have_states_of_their_own(hybrid):
    longest, engine = np.random.default_rng(0).integers(3, 300, 17), BuiltinEngine(hybrid, 4096, 512)
    rows = [Rollout(SampleRequest(longest[:n], (n,)), PARAMS, engine) for n in (8, 16, 4, 17)]
    decode(engine, rows)
    assert_exact_logprobs(hybrid, rows)


def test_states_count_against_the_budget_and_preempted_rows_give_the_same_samples(hybrid):
    longer, held = replace(ENDLESS, max_new_tokens=24), []
    expected = tokens(BuiltinEngine(hybrid, 4096, 512).sample(requests([4], 6), longer))

    def measure():
        blocks, runner = engine.decoder.scheduler.blocks, engine.decoder.runner
        state = sum(tensor[0].nbytes for tensor in runner.states.tensors)
        assert state == shape_of(hybrid.model.config).state_bytes(4)
        running = engine.decoder.scheduler.running.values()
        block = sum(tensor[0].nbytes for layer in runner.cache.layers for tensor in layer)
        used = (1 + len(running)) * state + len({each for row in running for each in row.blocks}) * block
        held.append(used / block * blocks.block_size)

    engine = BuiltinEngine(hybrid, 80, 512, measure)
    with counting_tokens(hybrid) as fed:
        assert tokens(engine.sample(requests([4], 6), longer)) == expected
    assert sum(fed) > 4 + 6 * 23 and 60 < max(held) <= 80


def test_a_fork_has_the_state_of_its_own_tokens_and_not_that_of_its_source(hybrid):
    engine = BuiltinEngine(hybrid, 4096, 512)
    source, fork = (Rollout(request, ENDLESS, engine) for request in requests([5], 2))
    source.in_episode = True
    decode(engine, [source])
    fork._copy_beginning(source, 9)
    fork.begin_turn([7, 8], 3)
    source.begin_turn([9], 3)
    decode(engine, [source, fork])
    assert_exact_logprobs(hybrid, [source, fork])


@pytest.mark.parametrize(("seed", "budget"), [(0, 4096), (1, 150), (2, 1)])
def test_states_last_across_turns_time_slices_and_other_queues(hybrid, seed, budget):
    numbers, engine = np.random.default_rng(seed), BuiltinEngine(hybrid, budget, 7)
    short, training, evaluation = replace(ENDLESS, max_new_tokens=3), engine.for_queue(), engine.for_queue()
    rows, held_out = ([Rollout(each, short, engine) for each in requests([9, 2], count)] for count in (3, 1))
    for row in rows:
        row.in_episode = True
    with counting_tokens(hybrid) as fed:
        while not all(row.finished for row in rows):
            decode(training, rows, lambda: False)
            if numbers.random() < 0.3 and not all(row.finished for row in held_out):
                decode(evaluation, held_out, lambda: False)
            for row in rows:
                if row.in_episode and not row.remaining_tokens and numbers.random() < 0.4:
                    row.begin_turn(numbers.integers(3, 300, numbers.integers(6)).tolist(), 2)
                    row.in_episode = len(row.tokens) < 10
    sampled = [row for row in rows + held_out if row.tokens]
    assert (sum(fed) == 9 + 2 + sum(len(row.tokens) - 1 for row in sampled)) == (budget == 4096)
    assert_exact_logprobs(hybrid, sampled)
