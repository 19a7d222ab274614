"""Classes that were written for TRL's `environment_factory`, and reward functions that take `environments`."""

import copy
import math
import pickle
import sqlite3
import threading

import pytest

import chatflow as cf
from chatflow import losses, ops
from scripts.harness.runs import samples
from tests.chats import message
from tests.envs.playing import call, play

END = "Done.<|im_end|>"


class Counter:
    def reset(self, target, **kwargs):
        self.target, self.count, self.db = target, 0, sqlite3.connect(":memory:")
        return f" Count to {target}."

    def add(self, step: int):
        """Adds.

        Args:
            step: How much.
        """
        self.count += self.db.execute("select ?", [step]).fetchone()[0]
        return {"count": self.count}

    async def look(self):
        """Looks."""
        return [{"type": "text", "text": f"at {self.count}"}]

    def get_reward(self):
        return self.count / self.target

    @property
    def doubled(self):
        return 2 * self.target

    def _private(self):
        pass


def test_the_prompt_and_the_tools_are_those_that_trl_shows(shelf, tmp_path, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    played = play("qwen3", call("add", step=3), call("look"), END, env=Counter, row={"target": 4})
    assert played.results == ["{'count': 3}", "at 3"]
    assert (played.result.reward, played.result.finish_reason) == (0.75, "stop")

    class Seen(Exception):
        pass

    def generate(prompts):
        raise Seen(trainer._tokenize_prompts(prompts)[0][0])

    rows = [{"prompt": [message("user", "Go.")], "target": 4}] * 2
    settings = trl.GRPOConfig(tmp_path, num_generations=2, use_cpu=True, bf16=False, report_to="none")
    trainer = trl.GRPOTrainer(
        str(shelf.lm),
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=copy.deepcopy(played.tokenizer.hf),
        environment_factory=Counter,
    )
    trainer._generate = generate
    with pytest.raises(Seen) as seen:
        trainer._generate_and_score_completions(rows)
    assert played.fed[0] == list(seen.value.args[0])


def test_get_reward_scores_an_episode_that_ran_out_of_turns():
    played = play("qwen3", call("add", step=1), call("add", step=1), env=lambda: Counter(), row={"target": 4})
    assert (played.result.reward, played.result.finish_reason) == (0.25, "max_turns")


@pytest.mark.parametrize(
    ("observation", "reward", "content", "expected"),
    [
        (None, True, "Go.", 1.0),
        ([{"type": "text", "text": "!"}], None, "Go.!", math.nan),
        (7, 1, "Go.", "reset returned 7"),
        ("", "good", "Go.", "get_reward returned 'good'"),
    ],
)
def test_what_an_async_class_returns(observation, reward, content, expected):
    class Given:
        async def reset(self):
            return observation

        async def get_reward(self):
            return reward

    result = play("qwen3", END, env=Given).result
    assert result.prompt == [message("user", content)]
    assert expected in result.error if isinstance(expected, str) else repr(result.reward) == repr(expected)


def test_a_row_chooses_among_several_and_the_instance_is_freed_on_its_thread():
    threads = []

    class Other:
        def reset(self, **row):
            threads.append(threading.current_thread())
            return str("environment" in row)

        def __del__(self):
            threads.append(threading.current_thread())

    envs = {"count": Counter, "other": Other}
    assert play("qwen3", END, env=envs, row={"environment": "other"}).result.prompt == [message("user", "Go.False")]
    assert len(threads) == 2 and threads[0] is threads[1]
    assert "env has only count, other" in play("qwen3", END, env=envs, row={"environment": "x"}).result.error


class WithoutTools:
    reset, get_reward, doubled = Counter.reset, Counter.get_reward, Counter.doubled


def doubled(environments, **kwargs):
    assert all(isinstance(env, WithoutTools) for env in environments)
    with pytest.raises(RuntimeError, match=r"lacks db: .* get_reward"):
        environments[0].db.close()
    return [env.doubled for env in pickle.loads(pickle.dumps(environments))]  # as for a pool of processes


def counted(**kwargs):
    return [env.count + 1 for env in kwargs["environments"]]


def test_reward_functions_get_copies_of_the_environments_and_skip_failed_episodes(shelf, tmp_path):
    def run(env, folder):
        def flow(models, batch):
            seqs = models.actor.generate(batch, n=2, env=env)
            reward = models.reward.score(seqs)
            models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(reward), old=seqs.logprobs)

        rows = [{"prompt": [message("user", "")], "target": target, "environment": "a"} for target in (0, 3, 5)]
        changes = {"data": {"train": rows, "prompts_per_step": 3}, "compute_flow": None, "params": None}
        models = {"ref": None, "reward": {"functions": [doubled, counted]}}
        cf.run(shelf.grpo(folder, steps=1, models=models, **changes), flow, local=True)

    run({"a": WithoutTools}, tmp_path / "trl")
    rewards = {row["prompt_index"]: row["reward"] for row in samples(tmp_path / "trl", 1)}
    assert rewards == {0: None, 1: 7, 2: 11}
    with pytest.raises(
        cf.Refused, match='needs "environments", which only the episodes of an environment class of TRL'
    ):
        run(cf.Env, tmp_path / "own")
