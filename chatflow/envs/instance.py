"""One episode's environment, from its construction to its `close`."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from chatflow.config.scrubbing import scrub
from chatflow.data.images import ImageRef, image_part, images_in, text_part
from chatflow.envs.adapters.base import Adapter
from chatflow.envs.adapters.trl import TrlEnv, factory_for, is_trl_class
from chatflow.envs.call_formats import ToolCall
from chatflow.envs.calls import CodeRaised, EnvCalls, EpisodeFailed
from chatflow.envs.content import Content, image_parts, joined, valid_text
from chatflow.envs.env import Env
from chatflow.envs.given_content import image_content, result_content
from chatflow.envs.image_reader import UnusableImage
from chatflow.envs.returns import read_start, read_step
from chatflow.envs.tools import Tool, ToolFailed, ToolServer, describe, entries_of, functions_of
from chatflow.envs.turns import Turn
from chatflow.flow.call import log
from chatflow.flow.leaves import replace_leaves
from chatflow.records.errors import Refused, suggest
from chatflow.tokenization.tokenizer import Messages, Prompt

EnvSource = Callable[[], Any] | Mapping[str, Callable[[], Any]]
"""What `generate` takes as `env`: a class or a factory, or a dict of those by a row's `environment` column."""
_OVERDUE_SECONDS = 5.0  # how long an ended episode waits for a call that has timed out, so that `close` can follow it
_RESOURCE_SECONDS = 10.0  # the least time to close a resource, since an MCP server's process may have to be killed


class EnvInstance:
    """The environment of one episode. A failure of its code raises `EpisodeFailed`."""

    _env: Env

    def __init__(self, source: EnvSource, calls: EnvCalls) -> None:
        self._source, self.calls = source, calls
        self._served: dict[ToolServer, list[Tool]] = {}
        self.snapshot: str | None = None

    @property
    def is_over(self) -> bool:
        return isinstance(self._env, Adapter) and self._env.is_over

    async def start(self, row: dict[str, Any], seed: int) -> Prompt | None:
        """Makes the environment and starts it. Returns the prompt that replaces the row's, if any."""
        await self._make(row)
        env = self._env
        env.seed = seed
        own = list(images_in(row["prompt"]))
        prompt = read_start(await self._call(env.start, replace_leaves(row, ImageRef, ImageRef.lazy)))
        if prompt and not isinstance(prompt, str):
            prompt = await self._with_images(prompt, own)
        for entry in entries_of(env.tools):
            if isinstance(entry, ToolServer):
                self._served[entry] = await entry.open(self.calls)
        if not self._has_sync_code():
            self.calls.release_thread()
        return prompt

    def describe_tools(self) -> list[dict[str, Any]]:
        return describe(self._tools())

    async def step(self, turn: Turn) -> tuple[Content | None, float]:
        if isinstance(self._env, Adapter):
            self._env.after_reasoning = turn.after_reasoning
        observation, reward = read_step(await self._call(self._env.step, turn.text))
        return observation and await self._readable(observation, "an observation"), reward

    async def use_tool(self, call: ToolCall) -> Content:
        """Calls a tool, and returns its result. A failure is most often the model's mistake, so the model reads it."""
        tools, failed = functions_of(self._tools()), True
        content: Content
        if call.error is not None:
            content = f"Error: the tool call cannot be read: {call.error}"
        elif call.name not in tools:
            content = f'Error: there is no tool "{call.name}"; {suggest(call.name, tools)}'
        else:
            try:
                # A copy, so that a tool which changes an argument does not change the transcript.
                result = await self._call(tools[call.name], **copy.deepcopy(call.arguments))
                content, failed = result_content(result), False
            except CodeRaised as raised:
                content = _error_content(raised.__cause__)
            except EpisodeFailed:
                raise
            except Exception as error:  # of a result that JSON cannot hold
                content = _error_content(error)
        log("tool_calls", 1, reduce="sum")
        log("tool_errors", failed, reduce="sum")
        return await self._readable(content, f"the result of {call.name}")

    async def final_reward(self) -> float:
        return await self._env.final_reward() if isinstance(self._env, Adapter) else 0.0

    async def close(self) -> None:
        """Closes the environment. If its thread is stuck in a call, that is left for when the call returns."""
        host = self.calls.host
        patience = min(_OVERDUE_SECONDS, host.config.episodes.max_seconds) if self.calls.is_busy else None
        closing = host.finish(self._close())
        await asyncio.wait([closing], timeout=patience)
        if not (closing.done() or self.calls.is_busy):
            await asyncio.wait([closing])

    async def _with_images(self, chat: Messages, own: Sequence[ImageRef]) -> Messages:
        """Reads the images of a prompt. A part without an image takes the next of the row's `own`, as in the data."""
        unused, messages = iter(own), []
        for message in chat:
            parts = message["content"] if isinstance(message["content"], list) else []
            if any(map(image_content, parts)):
                for part in image_parts(parts):
                    part["image"] = next(unused, None) if part["image"] is None else part["image"]
                message = {**message, "content": await self._readable(parts, "its prompt", own)}
            messages.append(message)
        return messages

    async def _readable(self, content: Content, where: str, own: Sequence[ImageRef] = ()) -> Content:
        """The content with text that a tokenizer takes, and with a reference for each image."""
        if isinstance(content, str):
            return valid_text(content)
        read = self.calls.host.images.read
        try:
            return [
                text_part(valid_text(part["text"])) if "text" in part else image_part(await read(part["image"], own))
                for part in content
            ]
        except UnusableImage as error:
            raise EpisodeFailed(f"an image in {where} cannot be used: {error}") from None

    async def _make(self, row: Mapping[str, Any]) -> None:
        source = self._source
        factory = factory_for(source, row) if isinstance(source, Mapping) else source

        def keep(made: Any) -> None:
            if not (isinstance(made, Env) or is_trl_class(type(made))):
                raise _NoEnv(
                    f"generate: env made {made!r:.80}; pass a subclass of cf.Env, a class with a reset method as for "
                    "TRL, or a function that makes one"
                )
            self._env = made if isinstance(made, Env) else TrlEnv(made, isinstance(source, Mapping))

        def make() -> Any:
            # It is stored on the thread, so that an environment which is made after the timeout is closed too.
            return made if inspect.isawaitable(made := factory()) else keep(made)

        make.__name__ = getattr(factory, "__name__", "its environment")
        try:
            if (awaited := await self.calls.run(make)) is not None or not hasattr(self, "_env"):
                keep(awaited)
        except _NoEnv as error:
            raise Refused(str(error)) from None

    async def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method or a tool of the environment. An adapter's are not timed here: see `Adapter`."""
        if not isinstance(self._env, Adapter):
            return await self.calls.run(function, *args, **kwargs)
        try:
            return await function(*args, **kwargs)
        except (EpisodeFailed, Refused):
            raise
        except Exception as error:  # an adapter may fail in any way on what a server has sent
            raise CodeRaised(f"{type(error).__name__}: {error}") from error

    def _tools(self) -> list[Callable[..., Any] | Tool]:
        """The current tools. They are read anew each time, since an environment may change them as it goes."""
        entries = entries_of(self._env.tools)
        lists = (self._served.get(each, []) if isinstance(each, ToolServer) else [each] for each in entries)
        return [tool for tools in lists for tool in tools]

    def _has_sync_code(self) -> bool:
        functions = [each.function if isinstance(each, Tool) else each for each in self._tools()]
        functions += [self._env.step] if type(self._env).step is not Env.step else []
        functions += filter(None, [_closer(self._env)])
        return isinstance(self._env, TrlEnv) or not all(map(inspect.iscoroutinefunction, functions))

    async def _close(self) -> None:
        await self.calls.wait_for_thread()
        env = getattr(self, "_env", None)
        if env is not None and (closer := _closer(env)):
            await self._try_to_close(self._call(closer))
        for resource in self.calls.resources.values():
            await self._try_to_close(self.calls.run(resource.close), _RESOURCE_SECONDS)
        self.snapshot = env.snapshot if isinstance(env, Adapter) else None
        self.calls.release_thread()

    async def _try_to_close(self, closing: Awaitable[Any], least_seconds: float = 0.0) -> None:
        self.calls.restart_clock(least_seconds)
        try:
            await closing
        except EpisodeFailed as failure:
            self.calls.host.note_close_error(scrub(str(failure)))


class _NoEnv(EpisodeFailed):
    """What `env` made is no environment."""


def _closer(env: Env) -> Callable[[], Any] | None:
    """The environment's `close`, unless the name means something else to it: a value, a tool or a move."""
    found = inspect.getattr_static(env, "close")
    if found is Env.close or not (callable(found) or isinstance(found, classmethod)):
        return None
    with suppress(Exception):  # of a `tools` property, after a `start` that failed
        tools = [each.function if isinstance(each, Tool) else each for each in entries_of(env.tools)]
        if any(getattr(each, "func", each) in (env.close, found) for each in tools):
            return None
    try:
        inspect.signature(env.close).bind()
    except TypeError:
        return None
    except ValueError:  # it has no signature, as when it is a connection's own method
        pass
    return env.close


def _error_content(error: BaseException | None) -> Content:
    content = joined(
        ["Error: ", error.content if isinstance(error, ToolFailed) else f"{type(error).__name__}: {error}"]
    )
    if isinstance(content, str):
        return scrub(content)
    return [text_part(scrub(part["text"])) if "text" in part else part for part in content]
