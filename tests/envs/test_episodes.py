"""Episodes through one policy, against transformers' own templates and log-probs."""

import asyncio
import math
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import chatflow as cf
from chatflow.config.schema import EpisodeConfig, FaultConfig
from chatflow.config.source import import_file
from chatflow.rollout.engine import SamplingEngine
from scripts.harness.driven_roles import DrivenRole
from scripts.harness.ranks import run_ranks
from scripts.harness.tiny import CHAT_TEMPLATE, EOS, save_tiny_lm
from tests.engines import ALONE, Echo, assert_exact, assert_same, drain, prompts, whole
from tests.models.architectures import save

CHAT = [{"role": "user", "content": "go"}]
# As Qwen's does, it lists tools, writes calls as JSON, and drops the thoughts of earlier turns.
TOOL_TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|im_start|>tools\n{{ tools | tojson }}{{ eos_token }}\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content.split('</think>')[-1] }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def start_policy(path, mesh=ALONE, limits=None, **settings):
    driven = DrivenRole(mesh, "policy", path, **settings)
    driven.role.run_config = driven.role.run_config.model_copy(update={"episodes": EpisodeConfig(**limits or {})})
    return driven


def scripted(path, *turns, template=CHAT_TEMPLATE, **limits):
    """A policy that writes these turns, letter by letter, which is not how its tokenizer would split them."""
    driven = start_policy(path, limits=limits)
    hf, run = driven.role.tokenizer.hf, driven.role.run_config
    hf.chat_template = template
    sampling = run.sampling.model_copy(update={"max_new_tokens": 200, "stop_ids": None})
    driven.role.generator.run_config, scripts = run.model_copy(update={"sampling": sampling}), {}

    class Script(SamplingEngine):
        def decode(self, rows, go_on):
            for row in rows:
                script = scripts.setdefault(row, iter([token for turn in turns for token in spelled(hf, turn)]))
                while row.remaining_tokens:
                    row.add(next(script), -1.0)

    driven.role.generator.engine = Script()
    return driven


def spelled(hf, text):
    return [*(hf.encode(letter, add_special_tokens=False)[0] for letter in text), EOS]


def text_of(driven, seqs):
    return driven.role.tokenizer.hf.decode(seqs["tokens"][0])


@pytest.mark.parametrize("name", ["llama", "gemma2", "bloom"])
def test_logprobs_are_exact_across_observations_under_any_budget_and_in_slices(tmp_path, name):
    path, batch = save(tmp_path, name), prompts("one two three", CHAT)
    roomy, tight = start_policy(path), start_policy(path, kv_cache_tokens=130)
    seqs = whole(roomy, 1, batch, 3, env=Echo)
    assert_exact(path, seqs)
    assert seqs["env_reward"] == (1.5,) * 6
    assert all(np.diff(mask).sum() == 5 for mask in seqs["mask"])  # three turns
    tight.call(1, "begin_rollouts", "key", batch, 3, env=Echo)
    drain(tight)
    assert_same(tight.call(1, "collect_rollouts", "key"), seqs)


def test_no_token_is_fed_twice_on_the_packed_path(shelf):
    driven, fed = start_policy(shelf.lm), []
    embedding = driven.role.model.network.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel())):
        seqs = driven.call(1, "generate", prompts(CHAT), 4, env=Echo)
    assert sum(fed) == len(seqs["prompt_ids"][0]) + sum(len(ids) - 1 for ids in seqs["completion_ids"])


def play_on_ranks(mesh, path):
    driven, made = start_policy(path, mesh, kv_cache_tokens=400), []
    driven.call(1, "begin_rollouts", "key", prompts("one two three", CHAT), 3, env=lambda: made.append(1) or Echo())
    drain(driven)
    return driven.call(1, "collect_rollouts", "key"), len(made)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
def test_one_rank_of_a_replica_runs_the_environment(shelf, layout):
    expected, _ = play_on_ranks(ALONE, shelf.lm)
    results = run_ranks(play_on_ranks, 2, shelf.lm, **layout)
    assert [made for _, made in results] == [6, 0]
    for seqs, _ in results:
        assert_same(seqs, expected)
        assert seqs["env_transcript"] == expected["env_transcript"]


@pytest.mark.parametrize("is_async", [False, True])
def test_slow_episodes_hold_up_no_other_even_when_they_fill_the_cache(shelf, is_async):
    """The first two go on only once all the others have finished."""
    released = threading.Event()

    class Slow(Echo):
        def start(self, row):
            self.slow = row["sample_index"] < 2

        def step(self, text):
            assert not self.slow or released.wait(60)
            return super().step(text)

    class SlowAsync(Slow):
        async def step(self, text):
            while self.slow and not released.is_set():
                await asyncio.sleep(0.01)
            return Echo.step(self, text)

    driven = start_policy(shelf.lm, kv_cache_tokens=70, limits={"max_seconds": 60})
    driven.call(1, "begin_rollouts", "key", prompts("a"), 5, env=SlowAsync if is_async else Slow)
    drain(driven, lambda: driven.role.unfinished_rollouts()["key"] == 2 and released.set())
    seqs = driven.call(1, "collect_rollouts", "key")
    assert seqs["env_reward"] == (1.5,) * 5
    assert_exact(shelf.lm, seqs)


def test_each_failure_has_its_reason_and_cause_and_is_counted(shelf, caplog):
    released = threading.Event()

    async def cancelled():
        raise asyncio.CancelledError

    steps = [
        (lambda: (None, 2), "stop", None),
        (lambda: {}["boom"], "error", "KeyError: 'boom'"),
        (lambda: sys.exit(3), "error", "SystemExit: 3"),
        (lambda: next(iter([])), "error", "StopIteration"),
        (cancelled, "error", "CancelledError"),
        (lambda: "no", "error", "step returned 'no'; return (text, reward)"),
        (lambda: (None, math.inf), "error", "step returned (None, inf)"),
        (None, "error", "start returned 7"),
        (released.wait, "timeout", "waiting for step after 1 s in all (episodes.max_seconds)"),
        (lambda: asyncio.sleep(60), "timeout", "episodes.max_seconds"),
    ]

    class Faulty(cf.Env):
        def start(self, row):
            cf.log("started", 1, reduce="sum")
            self.act = steps[row["sample_index"]][0]
            return None if self.act else 7

        def step(self, text):
            return self.act()

    driven = scripted(shelf.lm, "ab", max_seconds=1)
    seqs = driven.call(1, "generate", prompts("a"), len(steps), env=Faulty)
    released.set()
    assert list(seqs["finish_reason"]) == [reason for _, reason, _ in steps]
    assert seqs["env_reward"][0] == 2 and seqs["env_error"][0] is None and seqs.env_reward[1:].isnan().all()
    for (_, _, cause), error in zip(steps[1:], seqs["env_error"][1:], strict=True):
        assert cause in error
    assert [driven.metrics[1][name].value for name in ("episodes_error", "episodes_timeout", "started")] == [7, 2, 10]
    assert driven.metrics[1]["abandoned_threads"].value == 1 and "in a subprocess" in caplog.text
    assert "7 of 10 episodes of it failed in step 1" in caplog.text and 'lambda: {}["boom"]' in caplog.text


def test_a_late_answer_of_code_that_blocks_the_loop_is_not_scored(shelf):
    class Blocking(cf.Env):
        async def step(self, text):
            time.sleep(0.3)
            return None, 1.0

    seqs = scripted(shelf.lm, "a", max_seconds=0.2).call(1, "generate", prompts("a"), env=Blocking)
    assert seqs["finish_reason"] == ("timeout",) and seqs.env_reward.isnan().all()


@pytest.mark.parametrize(
    ("is_async", "message"),
    [
        (False, "has left 3 threads running .* faults.max_abandoned_threads is 2"),
        (True, r"(?s)has run for 0.4 s .* without an await.*test_episodes.py.* in step"),
    ],
)
def test_environments_that_never_end_stop_the_run(shelf, is_async, message):
    released = threading.Event()

    class Stuck(cf.Env):
        def step(self, text):
            released.wait()

    class StuckAsync(cf.Env):
        async def step(self, text):
            released.wait()

    driven = scripted(shelf.lm, "a", max_seconds=0.3)
    faults, generator = FaultConfig(max_abandoned_threads=2, hang_seconds=0.1), driven.role.generator
    generator.run_config = generator.run_config.model_copy(update={"faults": faults})
    with pytest.raises(cf.RunFailed, match=message):
        driven.call(1, "generate", prompts("a"), 3, env=StuckAsync if is_async else Stuck)
    released.set()


def test_sync_calls_keep_to_their_concurrency_and_abandoned_episodes_end(shelf):
    pair, inside, counts, ended = threading.Barrier(2, timeout=60), [], [], threading.Event()

    class Paired(cf.Env):
        def step(self, text):
            inside.append(1)
            pair.wait()
            counts.append(len(inside))
            inside.pop()
            return None, 1.0

    class Endless(cf.Env):
        async def step(self, text):
            inside.append(1)
            try:
                await asyncio.sleep(60)
            finally:
                ended.set()

    driven = scripted(shelf.lm, "a", concurrency=2)
    assert driven.call(1, "generate", prompts("a"), 8, env=Paired)["env_reward"] == (1.0,) * 8
    assert max(counts) == 2
    driven.call(1, "begin_rollouts", "key", prompts("a"), env=Endless)
    while not inside:
        driven.call(1, "advance_rollouts", 0.01)
    driven.role.abandon_rollouts()
    assert ended.wait(30)


@pytest.mark.parametrize(
    ("limits", "reason", "text"),
    [
        ({"max_turns": 2}, "max_turns", "ab<|im_end|> 2?c<|im_end|>"),
        ({"max_tokens": 6}, "length", "ab<|im_end|>"),
        ({"max_tokens": 7}, "length", "ab<|im_end|> 2?c"),
        ({}, "stop", "ab<|im_end|> 2?c<|im_end|> 1?d<|im_end|>"),
    ],
)
def test_an_episode_ends_within_its_limits_and_with_the_models_words(shelf, limits, reason, text):
    seqs = scripted(shelf.lm, "ab", "c", "d", **limits).call(1, "generate", prompts("a"), env=Echo)
    assert (seqs["finish_reason"], seqs["raw_text"]) == ((reason,), (text,))
    assert seqs["env_transcript"][0][-1] == {"role": "assistant", "content": seqs["text"][0]}


def test_an_episode_stops_at_the_context_and_fails_on_a_prompt_beyond_it(tmp_path):
    class Endless(cf.Env):
        def start(self, row):
            return "?" * 20 * row["sample_index"] or None

        def step(self, text):
            return "", 0.0

    path = save_tiny_lm(tmp_path, "gpt2", n_positions=16)
    seqs = start_policy(path, limits={"max_turns": 99}).call(1, "generate", prompts("a"), 2, env=Endless)
    assert (seqs["finish_reason"], seqs["length"]) == (("length", "error"), (14, 0))
    assert "has 21 tokens" in seqs["env_error"][1]
    assert_exact(path, seqs)


def test_a_chat_reads_as_its_template_writes_it_and_keeps_the_sampled_ids(shelf):
    driven = scripted(shelf.lm, "ab", "the", "end")
    seqs, hf = driven.call(1, "generate", prompts(CHAT), env=Echo), AutoTokenizer.from_pretrained(shelf.lm)
    assert [message["content"] for message in seqs["env_transcript"][0]] == ["ab", " 2?", "the", " 3?", "end"]
    assert text_of(driven, seqs) + "\n" == hf.apply_chat_template(CHAT + seqs["env_transcript"][0], tokenize=False)
    assert seqs["tokens"][0][seqs["mask"][0]].tolist() == spelled(hf, "ab") + spelled(hf, "the") + spelled(hf, "end")


def test_a_turn_that_was_cut_off_is_closed_for_the_model(shelf):
    driven = scripted(shelf.lm, "x" * 200, max_turns=2, max_tokens=230)
    seqs = driven.call(1, "generate", prompts(CHAT), env=Echo)
    assert "x<|im_end|>\n<|im_start|>user\n" in text_of(driven, seqs) and seqs["length"] == (201,)


def halve(number: int) -> dict:
    """Halves a number.

    Args:
        number: Any.
    """
    return {"half": number / 2}


class Halving(cf.Env):
    def __init__(self):
        self.tools = [halve, self.shout]

    async def shout(self, word: str) -> str:
        """Shouts.

        Args:
            word: Any.
        """
        return word.upper()

    def step(self, text):
        return None, float(text)


CALLS = '{"name": "halve", "arguments": {"number": 5}} and {"name": "shout", "parameters": {"word": "\\ud800hi"}}'
MISTAKES = '{"name": "halv", "arguments": {}}{"name": "halve", "arguments": {"number": "x"}}'


def test_tools_go_through_a_template_that_has_them(shelf):
    driven = scripted(shelf.lm, CALLS, MISTAKES, "2.5", template=TOOL_TEMPLATE)
    seqs = driven.call(1, "generate", prompts("go"), env=Halving)
    (transcript,), hf = seqs["env_transcript"], driven.role.tokenizer.hf
    assert [message["content"] for message in transcript if message["role"] == "tool"] == [
        '{"half": 2.5}',
        "?HI",
        'Error: there is no tool "halv"; did you mean "halve"?',
        "Error: TypeError: unsupported operand type(s) for /: 'str' and 'int'",
    ]
    assert [call["function"] for call in transcript[0]["tool_calls"]] == [
        {"name": "halve", "arguments": {"number": 5}},
        {"name": "shout", "arguments": {"word": "?hi"}},
    ]
    turns = iter([CALLS, MISTAKES, "2.5"])  # which the template would not write as the model did
    chat = [each if each["role"] == "tool" else {"role": "assistant", "content": next(turns)} for each in transcript]
    assert text_of(driven, seqs) + "\n" == hf.apply_chat_template(CHAT + chat, Halving().tools, tokenize=False)
    assert (seqs["env_reward"], seqs["text"]) == ((2.5,), ("2.5",))
    assert [driven.metrics[1][name].value for name in ("tool_calls", "tool_errors", "turns")] == [4, 2, 3]


def test_tools_are_spelled_out_for_a_template_that_ignores_them(shelf):
    driven = scripted(shelf.lm, CALLS, "2.5")
    opening, rest = text_of(driven, driven.call(1, "generate", prompts(CHAT), env=Halving)).split(CALLS)
    assert '"description": "Halves a number."' in opening and opening.endswith("go<|im_end|>\n<|im_start|>assistant\n")
    assert rest == (
        '<|im_end|>\n<|im_start|>user\n<tool_response>\n{"half": 2.5}\n</tool_response>\n'
        "<tool_response>\n?HI\n</tool_response><|im_end|>\n<|im_start|>assistant\n2.5<|im_end|>"
    )
    with pytest.raises(cf.Refused, match="tools need a chat template"):
        scripted(shelf.lm, template=None).call(1, "generate", prompts("go"), env=Halving)


def test_the_recipes_calculator_does_arithmetic_and_nothing_else(shelf):
    recipe = import_file(Path(__file__).parents[2] / "configs/examples/calculator.py")
    assert recipe.calculate(" -(2 + 3) * 4 / 8 - 1") == -3.5
    for expression in ("2 ** 3", "len('a')", "'a' * 3", "x"):
        with pytest.raises(ValueError, match="only numbers"):
            recipe.calculate(expression)
    call = '<tool_call>\n{"name": "calculate", "arguments": {"expression": "100 * 34"}}\n</tool_call>'
    driven = scripted(shelf.lm, call, "It is 3,400.")
    seqs = driven.call(1, "generate", prompts("What is 100 * 34?", answer=3400), env=recipe.Calculator)
    assert seqs["env_transcript"][0][1]["content"] == "3400" and torch.equal(seqs.env_reward, torch.ones(1))
