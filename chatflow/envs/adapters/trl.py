"""TRL's environment classes, which have `reset`, a tool for each other public method, and perhaps `get_reward`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from chatflow.envs.adapters.base import Adapter
from chatflow.envs.calls import EpisodeFailed, current_calls
from chatflow.envs.content import Content, appended
from chatflow.envs.given_content import image_content, result_content, server_content
from chatflow.envs.returns import read_reward
from chatflow.envs.snapshots import take_snapshot
from chatflow.envs.tools import Tool, function_schema
from chatflow.records.scores import WITHIN_RANGE, quoted


def is_trl_class(kind: type) -> bool:
    return callable(getattr(kind, "reset", None))


def tool_names(kind: type) -> list[str]:
    """The names of the methods that are tools. They are looked up on the class, where no property is evaluated."""
    names = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
    return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]


def factory_for(factories: Mapping[str, Callable[[], Any]], row: Mapping[str, Any]) -> Callable[[], Any]:
    """Of several environments by name, the one that the row's column `environment` names."""
    name = row.get("environment")
    if not (isinstance(name, str) and name in factories):
        raise EpisodeFailed(f"its row's environment is {quoted(name)}, but env has only {', '.join(factories)}")
    return factories[name]


class TrlEnv(Adapter):
    """An instance of a class that was written for TRL's `environment_factory`. A turn without calls ends it."""

    def __init__(self, instance: Any, is_routed: bool) -> None:
        """`is_routed` says that the row's column `environment` chose it, in which case `reset` does not get that."""
        self._instance, self._is_routed, self._is_scored = instance, is_routed, False

    async def start(self, row: dict[str, Any]) -> Any:
        self.tools = [self._tool(name) for name in tool_names(type(self._instance))]
        declared = inspect.signature(self._instance.reset).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in declared.values())
        withheld = {"self", "environment"} if self._is_routed else {"self"}
        given = {name: value for name, value in row.items() if (takes_all or name in declared) and name not in withheld}
        observation = await current_calls.get().run(self._instance.reset, **given)
        if observation is None:
            return None
        if not (isinstance(observation, str | list) or image_content(observation)):
            raise EpisodeFailed(
                f"reset returned {quoted(observation)}; return text or a list of parts to add to the prompt, or None"
            )
        return appended(row["prompt"], server_content(observation if isinstance(observation, list) else [observation]))

    async def step(self, text: str) -> Any:
        return None, 0.0

    async def final_reward(self) -> float:
        has_reward = callable(getattr(type(self._instance), "get_reward", None))
        reward = await current_calls.get().run(self._instance.get_reward) if has_reward else 0.0
        if (value := read_reward(reward)) is None:
            raise EpisodeFailed(f"get_reward returned {quoted(reward)}; return {WITHIN_RANGE}, or None")
        self._is_scored = True
        return value

    async def close(self) -> None:
        await current_calls.get().run(self._release)

    def _release(self) -> None:
        """Takes the snapshot, and drops the instance.

        Such a class has no `close`, so its `__del__` is what frees a connection. This makes that run on its thread.
        """
        self.snapshot = take_snapshot(self._instance) if self._is_scored else ""
        self._instance = None

    def _tool(self, name: str) -> Tool:
        async def call(**arguments: Any) -> Content:
            result = await current_calls.get().run(getattr(self._instance, name), **arguments)
            if isinstance(result, list) and result and all(map(_is_block, result)):
                return server_content(result)
            with suppress(TypeError, ValueError):  # JSON cannot hold it
                if isinstance(content := result_content(result), list):
                    return content
            return str(result)

        return Tool(function_schema(getattr(self._instance, name)), call)


def _is_block(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("text", "image") and part["type"] in part
