"""Stop strings, and the settings of one call of `generate`, from the flow to the samples."""

import shutil
from functools import partial

import numpy as np
import pytest

import chatflow as cf
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.config.schema import ModelConfig, SamplingConfig
from chatflow.flow.trace import trace_flow
from chatflow.planner.from_job import workload_of
from chatflow.rollout.engine import SamplingEngine
from scripts.harness.driven_roles import DrivenRole
from scripts.harness.ranks import as_if_large, run_ranks
from scripts.harness.runs import samples
from scripts.harness.tiny import EOS
from tests.engines import ALONE, INSTANT, assert_exact, assert_same, cut_at, drain, prompts, spanning_strings, whole
from tests.models.architectures import save
from tests.test_docs import example
from tests.verify.verdicts import assert_agrees, verify, with_flow

BATCH = prompts("one two three", "four", "a long one " * 3)


def start(path, mesh=ALONE, sampling=None, **settings):
    driven = DrivenRole(mesh, "policy", path, **settings)
    resample(driven, **sampling or {})
    return driven


def resample(driven, **sampling):
    settings = SamplingConfig(**{"max_new_tokens": 20, "temperature": 0.8, "stop_ids": []} | sampling)
    driven.role.generator.run_config = driven.role.run_config.model_copy(update={"sampling": settings})


def completions(seqs):
    return [ids.tolist() for ids in seqs["completion_ids"]]


def stops_cut_the_free_samples(mesh, path, **settings):
    if settings.get("parallel"):
        as_if_large()
    driven = start(path, mesh, **settings)
    hf, free = driven.role.tokenizer.hf, completions(whole(driven, 1, BATCH, 3))
    stop = spanning_strings(hf, free[::2])
    seqs = whole(driven, 1, BATCH, 3, stop=stop)
    assert list(zip(completions(seqs), seqs["finish_reason"], strict=True)) == [cut_at(hf, ids, stop) for ids in free]
    assert set(seqs["finish_reason"]) == {"stop", "length"}
    assert_exact(path, seqs)

    # The same prompts share a queue under other settings, in slices of one token, and lose their cache in between.
    calls = [{"stop": stop}, {"max_new_tokens": 25, "top_k": 3}, {"stop": stop[0], "top_p": 0.5, "max_new_tokens": 9}]
    alone = [whole(driven, 1, BATCH, 3, **call) for call in calls]
    for key, call in enumerate(calls):
        driven.call(1, "begin_rollouts", key, BATCH, 3, **call)
        driven.call(1, "advance_rollouts", INSTANT)
        driven.role.generator.reset_cache()
    drain(driven)
    for key, expected in enumerate(alone):
        assert_same(driven.call(1, "collect_rollouts", key), expected)


@pytest.mark.parametrize(("name", "budget"), [("llama", 4096), ("llama", 150), ("bloom", 200)])
def test_stop_strings_cut_what_would_be_sampled_without_them(tmp_path, name, budget):
    stops_cut_the_free_samples(ALONE, save(tmp_path, name), kv_cache_tokens=budget)


def test_all_stages_of_a_pipeline_stop_a_row_together(shelf):
    run_ranks(partial(stops_cut_the_free_samples, parallel={"pp": 2}), 2, shelf.lm, pp=2)


@pytest.mark.parametrize(
    ("name", "value", "off"), [("max_new_tokens", 3, 20), ("stop", "e", ()), ("top_k", 2, 0), ("top_p", 0.3, 1)]
)
def test_a_calls_setting_acts_as_the_runs_would_and_can_switch_that_off(shelf, name, value, off):
    driven = start(shelf.lm)
    free, by_call = whole(driven, 1, BATCH, 3), whole(driven, 1, BATCH, 3, **{name: value})
    assert completions(by_call) != completions(free)
    resample(driven, **{name: value})
    assert_same(whole(driven, 1, BATCH, 3), by_call)
    assert_same(whole(driven, 1, BATCH, 3, **{name: off}), free)


def scripted(path, text):
    """A policy that writes `text`, a letter at a time, and then ends each turn at once."""
    driven = start(path, sampling={"stop_ids": [EOS], "max_new_tokens": 2})
    ids = [driven.role.tokenizer.encode_bare(letter)[0] for letter in text]

    class Script(SamplingEngine):
        def decode(self, rows, go_on):
            for row in rows:
                if row.remaining_tokens:
                    row.add([*ids, EOS][min(len(row.logprobs), len(ids))], -1.0)

    driven.role.generator.engine = Script()
    return driven


def test_nothing_matches_in_the_prompt_and_a_match_at_the_limit_is_a_stop(shelf):
    seqs = whole(scripted(shelf.lm, "yzxyz"), 1, prompts("xy x"), stop="xy", max_new_tokens=4)
    assert (seqs["text"], seqs["finish_reason"]) == (("yzxy",), ("stop",))


class Repeats(cf.Env):
    turns = 3

    def step(self, text):
        self.turns -= 1
        return "xy x" if self.turns else None, 0.0


@pytest.mark.parametrize(("last", "reason"), [("zxy", "stop"), ("zzzz", "length")])
def test_a_stop_string_ends_a_turn_and_never_spans_two(shelf, last, reason):
    seqs = whole(scripted(shelf.lm, f"zzzxyxy{last}zz"), 1, prompts("go"), env=Repeats, stop="xy", max_new_tokens=4)
    turns = [message["content"] for message in seqs["env_transcript"][0] if message["role"] == "assistant"]
    assert (turns, seqs["finish_reason"]) == (["zzzx", "yxy", last], (reason,))


def traced(role=cf.Policy, **settings):
    def flow(models, batch):
        models.actor.generate(batch, **{key: each(batch) if callable(each) else each for key, each in settings.items()})

    return trace_flow(flow, {"actor": (role, ModelConfig(role="policy", path="lm"))}, {})


@pytest.mark.parametrize(
    ("name", "values", "advice"),
    [
        ("max_new_tokens", [0, -1, 2.0, True, "8"], "a whole number from 1"),
        ("stop", ["", ["a", ""], [2], 2, b"a", {"a": 1}, [["a"]], "\ud800", False], r"\[\] for no stop strings"),
        ("temperature", [-0.5, float("nan"), "1"], "0 for greedy"),
        ("top_k", [-1, 0.5, False], "0 to keep every token"),
        ("top_p", [0, 1.5, float("nan"), True, "0.9"], "1 keeps every token"),
        ("stop", [lambda batch: batch.ending, lambda batch: ["a", batch.ending]], "known before the run"),
        ("max_new_tokens", [lambda batch: batch.budget], "known before the run"),
    ],
)
def test_a_bad_value_is_refused_at_the_flows_line(name, values, advice):
    for value in values:
        with pytest.raises(cf.Refused, match=rf"test_call_sampling.py:\d+: actor.generate: {name} must .*{advice}"):
            traced(**{name: value})


def test_numpys_numbers_are_accepted(shelf):
    settings = {"max_new_tokens": np.int64(3), "top_k": np.int32(2), "top_p": np.float32(0.5)}
    traced(**settings)
    assert whole(start(shelf.lm), 1, BATCH, **settings)["length"] == (3, 3, 3)


RELEASED = """
import chatflow as cf

class Policy(cf.Policy):
    def generate(self, batch, n=1, *, prompt=None, temperature=None, env=None):
        return super().generate(batch, n, prompt=prompt, temperature=temperature, env=env)
"""


def test_an_override_with_the_released_signature_follows_the_runs_stop_strings(shelf, tmp_path):
    (tmp_path / "roles.py").write_text(RELEASED)
    changes = {"models": {"actor": {"role": f"{tmp_path}/roles.py:Policy"}}, "sampling": {"stop": ["e", "t"]}}
    cf.run(shelf.grpo(tmp_path / "run", steps=1, **changes), local=True)
    stopped = [row for row in samples(tmp_path / "run") if {"e", "t"} & set(row["completion"])]
    assert stopped and all(row["finish_reason"] == "stop" for row in stopped)
    assert not any({"e", "t"} & set(row["completion"][:-2]) for row in stopped)  # a token has at most two letters


def test_an_overrides_own_argument_is_checked_only_if_it_is_passed_on(shelf):
    class Own(cf.Policy):
        def generate(self, batch, top_k=-1, stop=None, **others):
            return super().generate(batch, **others)

    traced(Own, stop=lambda batch: batch.ending)
    with pytest.raises(cf.Refused, match="top_p must be"):
        traced(Own, top_p=0)
    with pytest.raises(ValueError, match="top_k must be"):
        whole(start(shelf.lm), 1, BATCH, top_k=-1)


def judged(shelf, folder, actor, judge, contexts=(256, 256, 256), **changes):
    """A job whose `ref` reads the actor's tokens, and whose judge samples with a limit of its own."""

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=2, max_new_tokens=actor)
        models.ref.logprobs(seqs)
        models.judge.generate(seqs, prompt=seqs.text, max_new_tokens=judge)

    models = {}
    for name, context in zip(("actor", "ref", "judge"), contexts, strict=True):
        config = shutil.copytree(shelf.lm, folder / name, dirs_exist_ok=True) / "config.json"
        config.write_text(config.read_text().replace('embeddings": 256', f'embeddings": {context}'))
        models[name] = shelf.policy(path=str(folder / name))
    return preflight(load_config(shelf.grpo(folder / "run", params=None, models=models, **changes)), flow)


@pytest.mark.parametrize(
    ("actor", "judge", "contexts", "run", "limit"),
    [
        (None, None, (256, 200, 220), 8, 192),
        (100, None, (256, 200, 256), 8, 100),
        (None, 150, (256, 256, 256), 8, 106),
        (None, 900, (256, 256, 2000), 8, 248),  # the actor never reads what the judge writes
        (10, 4, (256, 256, 256), 999, 246),  # no call uses the run's limit
    ],
)
def test_the_prompt_limit_leaves_room_for_each_call(shelf, tmp_path, actor, judge, contexts, run, limit):
    job = judged(shelf, tmp_path, actor, judge, contexts, sampling={"max_new_tokens": run})
    assert job.config.data.max_prompt_tokens == limit
    rows = workload_of(job).rows(list(job.graph.nodes.values()))
    assert [rows[f"{name}.generate"].completions.most for name in ("actor", "judge")] == [actor or run, judge or run]


def test_a_call_that_cannot_fit_a_context_is_named(shelf, tmp_path):
    where = r"test_call_sampling.py:\d+: "
    with pytest.raises(cf.Refused, match=f"{where}actor.generate has max_new_tokens=200, .* 200 positions of ref.*it$"):
        judged(shelf, tmp_path, 200, None, (256, 200, 256))
    with pytest.raises(cf.Refused, match=f"{where}judge.generate .*data.max_prompt_tokens to at most 56"):
        judged(shelf, tmp_path, None, 200, data={"max_prompt_tokens": 57})


FLOW = """
def compute_flow(models, batch):
    seqs = models.actor.generate(batch, n=2, max_new_tokens=200, stop=["e", "t"], top_k=50)
    models.actor.train(losses.clip, seqs, advantages=models.reward.score(seqs), old=seqs.logprobs)
"""


@pytest.mark.parametrize(("arguments", "most"), [((), 128), (("sampling.max_new_tokens=150",), 150)])
def test_verify_shortens_a_calls_own_limit(shelf, tmp_path, arguments, most):
    verdict = verify(with_flow(shelf.grpo(tmp_path / "run"), tmp_path, FLOW), tmp_path, *arguments)
    assert_agrees(verdict)
    assert f"completions of up to {most} tokens" in str(verdict)


def test_the_example_in_the_docs_runs(shelf, tmp_path):
    config = with_flow(shelf.grpo(tmp_path / "run", steps=1), tmp_path, example("docs/flows.md", "previews ="))
    (row,) = cf.run(config, local=True)
    assert row["actor/completion_length#2"] <= 4 < row["actor/completion_length"]
