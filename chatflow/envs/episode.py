"""One episode, as a coroutine: the model and an environment take turns, within the run's limits."""

import asyncio
import copy
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from chatflow.config.scrubbing import scrub
from chatflow.data.images import images_in
from chatflow.envs.calls import EnvCalls, EpisodeFailed, OutOfTime, current_calls
from chatflow.envs.content import Content, valid_text
from chatflow.envs.conversation import Conversation, begin_conversation
from chatflow.envs.host import EnvHost
from chatflow.envs.instance import EnvInstance, EnvSource
from chatflow.envs.results import cut_results
from chatflow.flow.call import Call, log, running
from chatflow.records.errors import Refused
from chatflow.records.header import MetricSum
from chatflow.records.scores import WITHIN_RANGE, is_out_of_range
from chatflow.tokenization.tokenizer import FarTooLong, Messages, Prompt

_Replies = list[dict[str, Any]]


class TurnRequest(NamedTuple):
    """A request for a turn. The model reads `tokens`, which are the prompt or an observation, and then samples."""

    tokens: list[int]
    max_tokens: int


class SampledTurn(NamedTuple):
    """One turn of the model."""

    tokens: list[int]
    stopped: bool
    """Whether a stop token or a stop string ended it, and not its limit."""


SampleTurn = Callable[[TurnRequest], Awaitable[SampledTurn]]


@dataclass
class EpisodeResult:
    """The record of one episode: its prompt, its messages, its total reward and why it ended."""

    prompt: Prompt
    transcript: list[dict[str, Any]] = field(default_factory=list)
    """The messages after the prompt, up to the model's last."""
    text: str = ""
    """The model's last turn, without special tokens."""
    reward: float = 0.0
    finish_reason: str = "stop"
    error: str | None = None
    metrics: dict[str, MetricSum] = field(default_factory=dict)
    snapshot: str | None = None
    """A copy of a TRL environment, for reward functions that take `environments`."""

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.transcript)


class Episode:
    """One sample's conversation between the model and a new `Env`, which `play` runs to its end."""

    def __init__(
        self,
        host: EnvHost,
        make: EnvSource,
        row: Mapping[str, Any],
        seed: int,
        call: Call,
        built_from: Mapping[str, Any] | None = None,
    ) -> None:
        """If the flow built `row["prompt"]`, as with `generate(prompt=...)`, `built_from` is the original row."""
        self.host, self._row, self._seed, self._call = host, row, seed, call
        self._built_from, self._limits = built_from, host.config.episodes
        self._tokenizer = host.tokenizer.for_row(row, tools=built_from is None)
        self._env = EnvInstance(make, EnvCalls(host))
        self._result = EpisodeResult(row["prompt"])

    async def play(self, sample: SampleTurn, context: int | None, max_new_tokens: int) -> EpisodeResult:
        """Runs the episode. `context` is the model's context length, and `max_new_tokens` the limit of one turn.

        A failure of the environment is recorded in the result. A mistake that would fail every episode, such as a
        tool without a description, raises `Refused`. One abandoned thread too many raises `RunFailed`.
        The environment is closed however this ends, and also if it is cancelled.
        """
        result, env, task = self._result, self._env, asyncio.current_task()
        assert task is not None
        self.host.playing.add(task)
        task.add_done_callback(self.host.playing.discard)
        current_calls.set(env.calls)
        with running(replace(self._call, metrics=result.metrics, stop_reasons=None)):  # so that an environment can log
            try:
                result.finish_reason = await self._take_turns(sample, context or math.inf, max_new_tokens)
                self._add_reward(await env.final_reward())
            except EpisodeFailed as failure:
                result.finish_reason = "timeout" if isinstance(failure, OutOfTime) else "error"
                result.reward, result.error = math.nan, valid_text(scrub(str(failure)))
            finally:
                await env.close()
        result.snapshot = env.snapshot
        if result.finish_reason == "timeout":
            await self.host.abandoned.require_room()
        return result

    async def _take_turns(self, sample: SampleTurn, context: float, max_new_tokens: int) -> str:
        """Lets the model and the environment take turns, and returns the episode's finish reason."""
        result, transcript, env = self._result, self._result.transcript, self._env
        if (prompt := await env.start(copy.deepcopy(dict(self._row)), self._seed)) is not None:
            result.prompt, self._built_from = prompt, self._built_from or self._row
        conversation = self._begin_conversation(env.describe_tools(), _finite(context), max_new_tokens)
        fed = conversation.prompt_ids  # what the model reads before its next turn
        if len(fed) >= context:
            raise EpisodeFailed(
                f"its prompt, with any tools, has {len(fed)} tokens, and the model's context is {context}"
            )
        left = min(self._limits.max_tokens or math.inf, context - len(fed))
        for turns_left in reversed(range(self._limits.max_turns)):
            sampled, stopped = await sample(TurnRequest(fed, int(min(max_new_tokens, left))))
            left -= len(sampled)
            turn = conversation.read_turn(sampled, fed)
            result.text = turn.text
            transcript.append(turn.message)
            if not turn.calls:
                observation, reward = await env.step(turn)
                self._add_reward(reward)
                if observation is None:
                    return "stop" if stopped else "length"
            if not turns_left:
                break
            # The next turn keeps its whole limit, or half of what is left if that is less.
            room = None if math.isinf(left) else int(left - min(max_new_tokens, (left + 1) // 2))
            if turn.calls:
                outputs = [await env.use_tool(call) for call in turn.calls if not env.is_over]
                if env.is_over:
                    return "stop" if stopped else "length"
                replies = self._result_messages(conversation, outputs, room)
                fed = _encode_observation(conversation, replies, _finite(left))
            else:
                assert observation is not None
                replies, fed = self._observation(conversation, observation, room, _finite(left))
            left -= len(fed)
            if left <= 0:
                return "length"
            transcript += replies
        return "max_turns"

    def _add_reward(self, reward: float) -> None:
        self._result.reward += reward
        if is_out_of_range(self._result.reward):
            raise EpisodeFailed(f"its turns' rewards add up to {self._result.reward:g}, which must be {WITHIN_RANGE}")

    def _begin_conversation(
        self, tools: list[dict[str, Any]], context: int | None, max_new_tokens: int
    ) -> Conversation:
        data, prompt = self.host.config.data, self._result.prompt
        if tools:  # which take the place of the row's
            self._tokenizer = self.host.tokenizer.for_row(self._row, tools=False)
        limit = data.max_prompt_tokens if data.long_prompts == "truncate" else None
        if self._built_from is not None and prompt:
            prompt = self._tokenizer.plain_prompt(prompt, self._built_from)
            limit = limit and self._tokenizer.built_prompt_limit(prompt, context, max_new_tokens)
        try:
            return begin_conversation(self._tokenizer, prompt, tools, limit, context)
        except FarTooLong as error:
            raise EpisodeFailed(str(error)) from None
        except Refused as error:
            if limit and any(images_in(prompt)):  # images cannot be truncated, but other prompts may fit
                raise EpisodeFailed(f"its prompt cannot be written: {error}") from None
            raise

    def _result_messages(self, conversation: Conversation, outputs: list[Content], room: int | None) -> _Replies:
        """The messages for the last turn's results, which are cut so that the observation has at most `room` tokens."""

        def messages(contents: list[Content]) -> _Replies:
            return [conversation.result_message(index, content) for index, content in enumerate(contents)]

        def size(contents: list[Content]) -> int:
            return len(_encode_observation(conversation, messages(contents)))

        shown = cut_results(self._tokenizer, outputs, self._limits.max_result_tokens, room, size)
        log("tool_results_cut", sum(cut != whole for cut, whole in zip(shown, outputs, strict=True)), reduce="sum")
        return messages(shown)

    def _observation(
        self, conversation: Conversation, content: Content, room: int | None, left: int | None
    ) -> tuple[_Replies, list[int]]:
        """The message for what `step` returned, and its tokens. It is cut if they are more than `room`."""

        def encode(shown: Content) -> tuple[_Replies, list[int]]:
            replies = [{"role": "user", "content": shown}]
            return replies, _encode_observation(conversation, replies, left)

        replies, ids = encode(content)
        if room is None or len(ids) <= room:
            return replies, ids
        [shown] = cut_results(self._tokenizer, [content], None, room, lambda each: len(encode(each[0])[1]))
        log("observations_cut", shown != content, reduce="sum")
        return encode(shown)


def _finite(tokens: float) -> int | None:
    return None if math.isinf(tokens) else int(tokens)


def _encode_observation(conversation: Conversation, replies: Messages, room: int | None = None) -> list[int]:
    try:
        return conversation.encode_observation(replies, room)
    except Refused as error:
        raise EpisodeFailed(f"an observation cannot be written: {error}") from None
