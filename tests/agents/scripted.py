"""An episode's session without a model or a server: the model's turns are given as text."""

import asyncio

from chatflow.agents.chat import ChatRequest
from chatflow.agents.session import AgentSession
from chatflow.config.schema import EpisodeConfig
from chatflow.envs.episode import SampledTurn
from chatflow.envs.image_reader import ImageReader
from tests.envs.playing import tokenizer_for


class Scripted:
    def __init__(self, template, context=None, **limits):
        self.tokenizer = tokenizer_for(template) if isinstance(template, str) else template
        self.rollouts = []
        """The ids of each."""
        self.fed = []
        """What the model read anew for each turn, as text."""
        self.seeds = []
        limits = EpisodeConfig(**{"max_turns": 100} | limits)
        self.session = AgentSession(
            self.tokenizer, {"prompt": "-"}, limits, self._sample, context, 10**6, ImageReader(self.tokenizer, 10**6)
        )

    def ask(self, messages, turn, tools=(), delivered=True, **settings):
        """The reply to `messages`, if the model writes `turn`: text with any end token, or ids."""
        self.say(turn)
        reply = asyncio.run(self.session.complete(ChatRequest(messages, tuple(tools), **settings)))
        if delivered:
            self.session.delivered(reply)
        return reply

    def say(self, turn):
        """Sets what the model writes from now on."""
        self._turn = self.tokenizer.encode_bare(turn) if isinstance(turn, str) else turn

    async def _sample(self, turn):
        if turn.rollout == len(self.rollouts):
            self.rollouts.append(self.rollouts[turn.fork[0]][: turn.fork[1]] if turn.fork else [])
        tokens = self._turn[: turn.max_tokens]
        self.rollouts[turn.rollout] += [*turn.tokens, *tokens]
        self.fed.append(self.tokenizer.decode(turn.tokens, special=True))
        self.seeds.append(turn.seed)
        by_string = any(stop in self.tokenizer.decode(tokens) for stop in turn.stop)
        return SampledTurn(tokens, by_string or tokens[-1] in self.tokenizer.stop_ids)

    @property
    def branches(self):
        return self.session.branches()[0]

    @property
    def texts(self):
        """Each branch, with its markup."""
        ids = (self.rollouts[branch.rollout][: branch.length] for branch in self.branches)
        return [self.tokenizer.decode(each, special=True) for each in ids]


def echo(reply, **changes):
    """The reply as a client sends it back."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in reply.calls
    ]
    message = {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning}
    return message | ({"tool_calls": calls} if calls else {}) | changes


def result(call, text):
    return {"role": "tool", "tool_call_id": call.id, "content": text}
