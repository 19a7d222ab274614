"""Plays an episode without a model: its turns are given as text."""

import asyncio
import json
from dataclasses import dataclass, field
from functools import cache

import chatflow as cf
from chatflow.config.schema import Config
from chatflow.envs.episode import Episode, SampledTurn
from chatflow.envs.host import EnvHost
from chatflow.flow.call import Call
from chatflow.tokenization.tokenizer import Tokenizer
from tests.chats import chat_tokenizer, message

QUESTION = [message("user", "Go.")]
# The end tokens of the models whose templates' names begin so. The first is the tokenizer's own.
_ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3": ["<|end|>"],
    "phi4_mini": ["<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
}


@cache
def tokenizer_for(template):
    ends = next((ends for family, ends in _ENDS.items() if template.startswith(family)), ["<|im_end|>"])
    hf = chat_tokenizer(template, ends[0])
    return Tokenizer(hf, [hf.get_vocab()[end] for end in ends if end in hf.get_vocab()])


def write(code: str, digits: str = "", count: int = 0, ratio: float = 0, on: bool = True, note: str | None = None):
    """Writes.

    Args:
        code: Any.
        digits: Any.
        count: Any.
        ratio: Any.
        on: Any.
        note: Any.
    """
    return "written"


def store(items: list, table: dict):
    """Stores.

    Args:
        items: Any.
        table: Any.
    """
    return {"stored": len(items)}


def ping():
    """Pings."""
    return "pong"


def echo(text: str, times: int = 1):
    """Repeats.

    Args:
        text: Any.
        times: Any.
    """
    return text * times


def call(name, /, **arguments):
    """A turn that calls a tool, in Hermes' format."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call><|im_end|>"


class Desk(cf.Env):
    tools = (write, store, ping, echo)

    def step(self, text):
        return ("Sure?", 0.0) if "Maybe" in text else (None, 1.0)


@dataclass
class Played:
    tokenizer: Tokenizer
    fed: list = field(default_factory=list)
    """The prompt's ids, and then each observation's."""
    sampled: list = field(default_factory=list)
    result: object = None

    @property
    def ids(self):
        return [token for pair in zip(self.fed, self.sampled, strict=True) for part in pair for token in part]

    @property
    def calls(self):
        made = (call["function"] for each in self.result.transcript for call in each.get("tool_calls", ()))
        return [(call["name"], call["arguments"]) for call in made]

    @property
    def results(self):
        return [each["content"] for each in self.result.transcript if each["role"] == "tool"]

    def count(self, metric):
        return self.result.metrics[metric].value if metric in self.result.metrics else 0

    def observation(self, index=1):
        return self.tokenizer.hf.decode(self.fed[index])


def play(
    tokenizer,
    *turns,
    env=Desk,
    row=(),
    built_from=None,
    context=None,
    max_new_tokens=10**7,
    before_turn=None,
    data=(),
    **limits,
):
    """`tokenizer` may be a template's name. A turn is text, with its end token if it has one, or else ids."""
    tokenizer = tokenizer_for(tokenizer) if isinstance(tokenizer, str) else tokenizer
    models, limits = {"it": {"role": "policy", "path": "-"}}, {"max_turns": len(turns)} | limits
    config = Config(steps=1, output_dir="-", data={"train": "-", **dict(data)}, models=models, episodes=limits)
    played = Played(tokenizer)

    async def sample(request):
        tokens, limit = request
        if before_turn:
            await before_turn()
        turn = turns[len(played.fed)]
        ids = (tokenizer.hf.encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn)[:limit]
        played.fed.append(tokens)
        played.sampled.append(ids)
        return SampledTurn(ids, ids[-1] in tokenizer.stop_ids)

    host = EnvHost(config, tokenizer)
    episode = Episode(host, env, {"prompt": QUESTION, **dict(row)}, 0, Call("it", 1), built_from)
    played.result = asyncio.run(episode.play(sample, context, max_new_tokens))
    return played
