"""Answers the requests of one agent's episode, within the run's limits, and keeps their turns as a tree."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

from chatflow.agents.chat import CONTEXT_FULL, BadRequest, ChatReply, ChatRequest, Message, ReplyCall
from chatflow.agents.clock import AgentClock
from chatflow.agents.contexts import ContextBuilder
from chatflow.agents.tree import Node, Tree, TurnContext, digest, sort_key
from chatflow.config.schema import EpisodeConfig
from chatflow.data.images import ImageRef
from chatflow.envs.branches import BranchRecord, BranchTurn, SampleBranchTurn
from chatflow.envs.chat_encoder import WrittenTurn
from chatflow.envs.episode import SampledTurn
from chatflow.envs.image_reader import ImageReader
from chatflow.envs.turns import Turn, call_id
from chatflow.tokenization.tokenizer import Tokenizer

MAX_COUNTED_TOKENS = 1_000_000
_FINISH_REASONS: dict[str | None, str] = {CONTEXT_FULL: "length", "max_branches_exceeded": "max_turns"}


class AgentSession:
    """The `ChatSession` of an agent's episode. It has the policy sample each turn through `sample`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        row: Mapping[str, Any],
        limits: EpisodeConfig,
        sample: SampleBranchTurn,
        context_length: int | None,
        max_new_tokens: int,
        images: ImageReader,
    ) -> None:
        self._tokenizer, self._limits, self._sample = tokenizer, limits, sample
        self._context_length, self._max_new_tokens = context_length, max_new_tokens
        self._builder, self._tree = ContextBuilder(tokenizer, row, limits, context_length), Tree()
        # An agent counts a history that is over the context, to decide how much of it to drop.
        self._counter = ContextBuilder(tokenizer, row, limits, max(context_length or 0, MAX_COUNTED_TOKENS))
        self._image_reader = images
        self._images: dict[int, ImageRef] = {}  # held, so that the reader does not decode them again
        self.clock = AgentClock()
        self.limit_reached: str | None = None
        """The finish reason of the limit at which the latest request was refused, if it was."""
        self._tips: list[Node] = []  # the latest turn of each rollout
        self._equal_requests: dict[str, list[asyncio.Event]] = {}  # by their digest. Each is set once it is answered
        self._by_reply: dict[ChatReply, Node] = {}
        self._asked_after: dict[Node, int] = {}  # how many turns had been sent when each was asked for
        self._sent: list[Node] = []

    async def read_image(self, encoded: str) -> ImageRef:
        with self.clock.waiting():
            image = await self._image_reader.read(encoded)
        return self._images.setdefault(id(image), image)

    def count_tokens(self, request: ChatRequest) -> int:
        messages = self._builder.normalized(request)
        return self._counter.build(request, messages, self._tree.locate(request, messages)).length

    async def complete(self, request: ChatRequest) -> ChatReply:
        messages = self._builder.normalized(request)
        match = self._tree.locate(request, messages)
        self.require_turns(1)
        try:
            context = self._builder.build(request, messages, match)
            limit, parent = self._admit(request, context), context.extends
        except BadRequest as refusal:
            self.limit_reached = _FINISH_REASONS.get(refusal.code)
            raise
        self.limit_reached = None
        prefill = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
        settings = limit, request.stop, request.may_call_tools
        identity = digest(match.key, parent and parent.id, context.added, prefill, settings)
        equal = self._equal_requests.setdefault(identity, [])
        extends_rollout = self._is_tip(parent)  # otherwise the turn begins a rollout, as a fork or as a root
        node = Node(
            id=digest(identity, len(equal)),
            repeat=len(equal),
            depth=len(match.turns) + 1,
            settings=(request.max_tokens, request.stop),
            context=context,
            prompt_length=context.prompt_length,
            length=context.length,
            rollout=parent.rollout if parent and extends_rollout else len(self._tips),
            prefill=prefill,
        )
        self._tree.add(match.key, node)
        self._tips[node.rollout : node.rollout + 1] = [node]
        self._asked_after[node] = len(self._sent)
        equal.append(ended := asyncio.Event())
        fork = (parent.rollout, parent.length) if parent and not extends_rollout else None
        try:
            with self.clock.waiting():
                sampled = await self._sample(
                    BranchTurn(node.rollout, fork, context.added, limit, request.stop, int(node.id, 16))
                )
                # Equal requests are answered in order. A later request that repeats one of several turns that read
                # alike then always finds the first.
                for earlier in equal[: node.repeat][-1:]:
                    await earlier.wait()
            return self._reply(node, request, messages, sampled)
        finally:
            ended.set()

    def require_turns(self, count: int) -> None:
        if (left := self._limits.max_turns - len(self._tree.nodes)) < count:
            self.limit_reached = "max_turns"
            message = f"The episode has {left} of its {self._limits.max_turns} turns left (episodes.max_turns)."
            raise BadRequest(message, code="max_turns_exceeded")

    def delivered(self, reply: ChatReply) -> None:
        if not (node := self._by_reply[reply]).delivered:
            node.delivered = True
            self._sent.append(node)

    def branches(self) -> tuple[list[BranchRecord], int]:
        """A record for each path from a root to a leaf, and the index of the one with which the agent ended.

        Each turn is trained in the first that holds it.
        """
        leaves, trained, records = self._tree.leaves(), set[Node](), []
        for leaf in leaves:
            path = leaf.path()
            start = max((node.length for node in path if node in trained), default=0)
            trained.update(path)
            prompt, transcript = _conversation(path)
            assert leaf.reply
            reason = "length" if leaf.reply.finish_reason == "length" else "stop"
            records.append(BranchRecord(leaf.rollout, leaf.length, start, prompt, transcript, leaf.text, reason))
        # Turns that were under way together at the end came in any order, so `sort_key` chooses among them.
        together = self._sent[max((self._asked_after[node] for node in self._sent), default=0) :]
        last = max((node for node in together if node in leaves), key=sort_key, default=None)
        return records, leaves.index(last) if last else len(leaves) - 1

    def turns(self) -> list[Node]:
        """The turns that the agent was sent."""
        return list(self._sent)

    def _is_tip(self, turn: Node | None) -> bool:
        """Whether this is the latest turn of its rollout, so that a turn after it needs no fork."""
        return turn is not None and self._tips[turn.rollout] is turn

    def _admit(self, request: ChatRequest, context: TurnContext) -> int:
        """The most tokens that the request's turn may have. Raises `BadRequest` past a limit of the episode."""
        limits, parent, used = self._limits, context.extends, context.length - context.prompt_length
        if len(self._tips) >= limits.max_branches and not self._is_tip(parent):
            message = f"The episode has all its {limits.max_branches} branches (episodes.max_branches)."
            raise BadRequest(message, code="max_branches_exceeded")
        if self._context_length is not None and context.length >= self._context_length:
            raise BadRequest(
                f"The prompt is too long: this model's maximum context length is {self._context_length} tokens, and "
                f"the messages have {context.length} or more.",
                "messages",
                CONTEXT_FULL,
            )
        if limits.max_tokens is not None and used >= limits.max_tokens:
            raise BadRequest(
                f"The prompt is too long: the conversation has {used} tokens or more after its first request, and "
                f"its maximum context length allows {limits.max_tokens} (episodes.max_tokens).",
                "messages",
                CONTEXT_FULL,
            )
        left = (self._context_length or math.inf) - context.length, (limits.max_tokens or math.inf) - used
        return int(min(self._max_new_tokens, request.max_tokens or math.inf, *left))

    def _reply(self, node: Node, request: ChatRequest, messages: list[Message], sampled: SampledTurn) -> ChatReply:
        """Reads a sampled turn into its node, and returns it as the agent is to see it."""
        context, tokens = node.context, sampled.tokens
        before = context.added or (context.extends.written.tokens if context.extends else [])
        turn = self._builder.encoder(request).read_turn(tokens, before, context.opened, request.may_call_tools)
        readable = [call for call in turn.calls if call.error is None][: 1 if request.one_call else None]
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in messages)
        for at, entry in enumerate(turn.message.get("tool_calls", ())):
            entry["id"] = call_id(earlier_calls + at)
        node.written = WrittenTurn(tokens, [call.name for call in readable], earlier_calls)
        node.length, node.text, node.message = node.length + len(tokens), turn.text, turn.message

        stop = self._stop_string(request, tokens, before) if sampled.stopped else None
        words, reasoning = _before_stop(turn, stop)
        calls = tuple(ReplyCall(f"call_{node.id}{at}", call.name, call.arguments) for at, call in enumerate(readable))
        reason: Any = "length" if not sampled.stopped else "tool_calls" if calls else "stop"
        node.reply = ChatReply(node.id, words, reasoning, calls, reason, stop, context.length, len(tokens))
        self._by_reply[node.reply] = node
        return node.reply

    def _stop_string(self, request: ChatRequest, tokens: list[int], before: list[int]) -> str | None:
        """The first of the request's stop strings in the turn. One with a special token is only in the raw text."""
        for special in (False, True) if request.stop else ():
            text = self._tokenizer.decode(tokens, special, before)
            wanted = (stop for stop in request.stop if not special or self._tokenizer.controls.pattern.search(stop))
            if found := [(text.index(stop), stop) for stop in wanted if stop in text]:
                return min(found)[1]
        return None


def _before_stop(turn: Turn, stop: str | None) -> tuple[str, str]:
    """The turn's words and reasoning, without the stop string and what the same token adds after it."""
    if stop is None:
        return turn.words, turn.reasoning
    if stop in turn.words or not turn.reasoning:
        return turn.words.partition(stop)[0], turn.reasoning
    return turn.words, turn.reasoning.partition(stop)[0]


def _conversation(path: list[Node]) -> tuple[list[Message], list[Message]]:
    """The messages of a branch's first request, and those after them."""
    transcript = [path[0].message]
    for node in path[1:]:
        transcript += [*node.context.messages, node.message]
    return path[0].context.messages, transcript
