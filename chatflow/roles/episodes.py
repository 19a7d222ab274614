"""A policy's side of episodes: what it checks of an environment, and what it records of their outcomes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from chatflow.envs.env import Env
from chatflow.envs.episode import Outcome
from chatflow.envs.tools import describe
from chatflow.flow.call import current_call, log
from chatflow.flow.placeholder import Placeholder
from chatflow.records.errors import Refused
from chatflow.records.header import add_metric_sums


def check_env(env: Any) -> None:
    """Raises ValueError for what is known to be wrong before any environment is made."""
    if isinstance(env, Placeholder) or not (issubclass(env, Env) if isinstance(env, type) else callable(env)):
        raise ValueError(
            "each sample gets an environment of its own, so env must be a subclass of cf.Env, or a function that "
            f"makes one, not {env!r:.80}"
        )
    if isinstance(tools := getattr(env, "tools", ()), property):
        return
    if not isinstance(tools, Sequence):
        raise ValueError(f"{env.__name__}.tools must be a list of functions")
    try:
        describe(tools)
    except Refused as error:
        raise ValueError(str(error)) from None


def episode_fields(outcome: Outcome) -> dict[str, Any]:
    """Logs an episode, and gives the columns in which its sequence differs from a plain one."""
    turns = [message["content"] for message in outcome.transcript if message["role"] == "assistant"]
    add_metric_sums(current_call().metrics, outcome.metrics.items())
    log("turns", len(turns))
    log("env_reward", outcome.reward)
    for reason in ("max_turns", "timeout", "error"):
        log(f"episodes_{reason}", outcome.finish_reason == reason, reduce="sum")
    return {
        "prompt": outcome.prompt,
        "text": turns[-1] if turns else "",  # a reward must not take the environment's words for the model's
        "finish_reason": outcome.finish_reason,
        "env_reward": outcome.reward,
        "env_transcript": outcome.transcript,
        "env_error": outcome.error,
    }


def warn_of_failures(records: Sequence[Mapping[str, Any]]) -> None:
    for reason, verb in (("error", "failed"), ("timeout", "timed out")):
        if failed := [record for record in records if record["finish_reason"] == reason]:
            logging.getLogger("chatflow").warning(
                "%d of %d episodes of %s %s in step %d. The first, on prompt_index %d: %s",
                *(len(failed), len(records), failed[0]["sampled_by"], verb, current_call().step),
                *(failed[0]["prompt_index"], failed[0]["env_error"]),
            )
