"""A policy's part in episodes: it checks the environment before the run, and records each episode's result."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from chatflow.envs import snapshots
from chatflow.envs.adapters.trl import is_trl_class, tool_names
from chatflow.envs.env import Env
from chatflow.envs.episode import EpisodeResult
from chatflow.envs.tools import ToolServer, describe, entries_of
from chatflow.flow.call import current_call, log
from chatflow.flow.placeholder import Placeholder
from chatflow.records.errors import Refused
from chatflow.records.header import add_metric_sums


def check_env(env: Any) -> None:
    """Raises ValueError if `env` or its tools are invalid, as far as that shows without making an environment."""
    if isinstance(env, dict) and env and all(isinstance(name, str) for name in env):
        for each in env.values():
            _check_factory(each)
    else:
        _check_factory(env)


def _check_factory(env: Any) -> None:
    is_trl = isinstance(env, type) and not issubclass(env, Env) and is_trl_class(env)
    if isinstance(env, Placeholder) or not (is_trl or issubclass(env, Env) if isinstance(env, type) else callable(env)):
        raise ValueError(
            "each sample gets an environment of its own, so env must be a subclass of cf.Env, a class with a reset "
            f"method as for TRL, or a function that makes one, not {env!r:.80}"
        )
    tools = [getattr(env, name) for name in tool_names(env)] if is_trl else getattr(env, "tools", ())
    if isinstance(tools, property):
        return
    if not isinstance(tools, Sequence | ToolServer):
        raise ValueError(f"{env.__name__}.tools must be a list of functions")
    try:
        describe([each for each in entries_of(tools) if not isinstance(each, ToolServer)])
    except Refused as error:
        raise ValueError(str(error)) from None


def check_agent(agent: Any, env: Any) -> None:
    """Raises ValueError if `agent` cannot be called as one."""
    if env is not None:
        raise ValueError("give agent or env, not both: an agent runs its own tools and gives the reward")
    if isinstance(agent, Placeholder | type) or not callable(agent):
        raise ValueError(f"agent must be a function of (row, endpoint), or a cf.Command, not {agent!r:.80}")
    try:
        inspect.signature(agent).bind("row", "endpoint")
    except TypeError as error:
        raise ValueError(f"the agent is called as agent(row, endpoint), which this one rejects: {error}") from None


def episode_fields(result: EpisodeResult) -> dict[str, Any]:
    """Logs an episode's metrics, and returns the columns that it adds to its sequence or replaces there."""
    add_metric_sums(current_call().metrics, result.metrics.items())
    log("turns", result.turns)
    log("env_reward", result.reward)
    for reason in ("max_turns", "timeout", "error"):
        log(f"episodes_{reason}", result.finish_reason == reason, reduce="sum")
    return {
        "prompt": result.prompt,
        "text": result.text,  # a reward must not take the environment's words for the model's
        "finish_reason": result.finish_reason,
        "env_reward": result.reward,
        "env_transcript": result.transcript,
        "env_error": result.error,
    } | ({} if result.snapshot is None else {snapshots.COLUMN: result.snapshot})


def warn_of_failures(records: Sequence[Mapping[str, Any]]) -> None:
    for reason, verb in (("error", "failed"), ("timeout", "timed out")):
        if failed := [record for record in records if record["finish_reason"] == reason]:
            current_call().unscored_causes.append(f"an episode {verb}: {failed[0]['env_error']}")
            logging.getLogger("chatflow").warning(
                "%d of %d episodes of %s %s in step %d. The first, on prompt_index %d: %s",
                *(len(failed), len(records), failed[0]["sampled_by"], verb, current_call().step),
                *(failed[0]["prompt_index"], failed[0]["env_error"]),
            )
