"""`OpenEnv`, an environment that an OpenEnv server runs."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from chatflow.envs.adapters.base import Adapter
from chatflow.envs.adapters.openenv_session import Session
from chatflow.envs.adapters.openenv_text import ActionReader, observation_content
from chatflow.envs.calls import EpisodeFailed, current_calls
from chatflow.envs.content import Content, appended, joined
from chatflow.envs.given_content import given_content, server_content
from chatflow.envs.tools import Tool, ToolFailed
from chatflow.records.errors import Refused
from chatflow.records.scores import quoted

_NOT_SENT = ("prompt", "prompt_index", "sample_index")


class OpenEnv:
    """An OpenEnv server, to pass as `env`. Each episode has a session of its own there.

        seqs = models.actor.generate(batch, n=8, env=cf.OpenEnv("http://localhost:8000"))

    `reset(row)` gives the arguments of the server's `reset`, `action(text)` the action for a turn, and
    `observation(fields)` the text or images that the model reads. Each has a default. `headers` go with every request.
    An episode fails if other clients hold all of the server's sessions for `max_wait` seconds.
    """

    def __init__(
        self,
        url: str,
        *,
        reset: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        action: Callable[[str], Mapping[str, Any]] | None = None,
        observation: Callable[[dict[str, Any]], Any] | None = None,
        headers: Mapping[str, str] | None = None,
        max_wait: float = 600.0,
    ) -> None:
        if not (isinstance(url, str) and re.match(r"(http|ws)s?://[^/]", url)) or urlsplit(url).query:
            raise Refused(f"cf.OpenEnv takes a server's address, such as http://localhost:8000, not {url!r:.80}")
        for name, function in {"reset": reset, "action": action, "observation": observation}.items():
            if not (function is None or callable(function)):
                raise Refused(f"cf.OpenEnv: {name} must be a function, not {function!r:.80}")
        if not (isinstance(max_wait, int | float) and max_wait > 0):
            raise Refused(f"cf.OpenEnv: max_wait must be a number of seconds above 0, not {max_wait!r:.80}")
        self.url = re.sub("^ws", "http", url).rstrip("/").removesuffix("/ws")
        self.reset, self.action, self.observation = reset, action, observation
        self.headers, self.max_wait = dict(headers or {}), max_wait

    def __call__(self) -> Adapter:
        return _RemoteEnv(self)


class _RemoteEnv(Adapter):
    """One episode on the server. If that has tools, the model calls them, and a turn without calls ends the episode."""

    def __init__(self, settings: OpenEnv) -> None:
        self._settings, self._reward = settings, 0.0

    async def start(self, row: dict[str, Any]) -> Any:
        settings, calls = self._settings, current_calls.get()
        self._session = calls.resources[self] = Session(settings.url, settings.headers, settings.max_wait, calls)
        self._reader = ActionReader(await self._session.action_schema())
        arguments = await self._call_hook("reset", row) if settings.reset else _sendable(row)
        first = self._observation_in(await self._session.ask("reset", {"seed": self.seed} | arguments))
        if self._reader.may_be_tool_call:
            await self._list_tools()
        instruction = "" if self.tools or settings.action else self._reader.instruction
        if not (texts := [text for text in (await self._as_content(first), instruction) if text]):
            return None
        prompt = row["prompt"]
        if not isinstance(prompt, str) and prompt[-1]["role"] != "user":
            return [*prompt, {"role": "user", "content": joined(texts, "\n\n")}]
        has_text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        return appended(prompt, joined(["", *texts] if has_text else texts, "\n\n"))

    async def step(self, text: str) -> Any:
        if self.tools and not self._settings.action:
            return None, 0.0
        if self._settings.action:
            action: dict[str, Any] | None = await self._call_hook("action", text)
        elif self.after_reasoning is None:  # an action inside reasoning is only a draft
            return "Error: that is no action, since the turn ended inside its reasoning. End that first.", 0.0
        else:
            action = self._reader.read(self.after_reasoning)
        if action is None:
            return f"Error: that is no action. {self._reader.instruction}", 0.0
        reply = await self._session.ask("step", action)
        if problem := _validation_error(reply):
            return f"Error: that is no valid action: {problem}", 0.0
        observation = self._record_step(reply)
        return None if self.is_over else await self._as_content(observation), 0.0

    async def final_reward(self) -> float:
        return self._reward

    async def close(self) -> None:
        """Does nothing, since the session is closed with the episode's other resources."""

    async def _list_tools(self) -> None:
        reply = await self._session.ask("step", {"type": "list_tools"})
        if not _validation_error(reply):
            observation = self._observation_in(reply)
            if problem := (observation.get("metadata") or {}).get("error"):
                raise self._session.failure(f"it could not list its tools: {problem}")
            self.tools = [Tool(each, self._caller(each["name"])) for each in observation.get("tools") or ()]

    def _caller(self, name: str) -> Callable[..., Any]:
        async def call(**arguments: Any) -> Any:
            reply = await self._session.ask("step", {"type": "call_tool", "tool_name": name, "arguments": arguments})
            if problem := _validation_error(reply):
                raise ToolFailed(problem)
            observation = self._record_step(reply)
            if error := observation.get("error"):
                raise ToolFailed(str(error.get("message") if isinstance(error, dict) else error))
            if self._settings.observation or "result" not in observation:
                return await self._as_content(observation)
            result = observation["result"]
            if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
                return result
            if result.get("is_error") or result.get("isError"):
                raise ToolFailed(server_content(result["content"]))
            return server_content(result["content"])

        return call

    def _observation_in(self, reply: Mapping[str, Any]) -> dict[str, Any]:
        data = reply["data"]
        if reply.get("type") != "observation":
            raise self._session.failure(f"{_validation_error(reply) or data.get('message')} ({data.get('code')})")
        if not isinstance(observation := data.get("observation") or {}, dict):
            raise self._session.failure(f"its observation is {quoted(observation)}, and not an object")
        return observation

    def _record_step(self, reply: Mapping[str, Any]) -> dict[str, Any]:
        """Adds a step's reward to the episode's, notes whether it was the last, and returns its observation."""
        observation, reward = self._observation_in(reply), reply["data"].get("reward") or 0
        try:
            self._reward += reward
        except (TypeError, OverflowError):
            raise self._session.failure(f"its reward is {quoted(reward)}, and not a number") from None
        self.is_over = bool(reply["data"].get("done"))
        return observation

    async def _as_content(self, observation: dict[str, Any]) -> Content:
        if self._settings.observation is None:
            return observation_content(observation)
        made = await current_calls.get().run(self._settings.observation, json.loads(json.dumps(observation)))
        if (content := given_content(made)) is None:
            raise EpisodeFailed(f"cf.OpenEnv: observation returned {quoted(made)}; return text, or texts and images")
        return content

    async def _call_hook(self, name: str, given: Any) -> dict[str, Any]:
        """Calls the user's `reset` or `action` function, and returns its result as JSON for the server."""
        made = await current_calls.get().run(getattr(self._settings, name), given)
        with suppress(Exception):  # whatever the result's own methods raise
            return dict(
                json.loads(json.dumps(made.model_dump(mode="json") if hasattr(made, "model_dump") else {**made}))
            )
        raise EpisodeFailed(f"cf.OpenEnv: {name} returned {quoted(made)}; return a dict that JSON can hold")


def _sendable(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row's own columns, as far as JSON can hold them. The server drops those that its `reset` does not take."""
    columns = {}
    for name, value in row.items():
        with suppress(TypeError, ValueError):
            if name not in _NOT_SENT and value is not None:
                columns[name] = json.loads(json.dumps(value))
    return columns


def _validation_error(reply: Mapping[str, Any]) -> str | None:
    """What the server found wrong with a message, if that is its reply."""
    data = reply["data"]
    if reply.get("type") != "error" or data.get("code") != "VALIDATION_ERROR":
        return None
    problems = (f"{'.'.join(map(str, each.get('loc', ())))}: {each.get('msg')}" for each in data.get("errors") or ())
    return "; ".join(problems) or str(data.get("message"))
