"""Sets the prompt limit, so that a prompt and its completion fit the context of every model that reads them."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from chatflow.compiler.flows import calls, token_readers
from chatflow.config.schema import Config
from chatflow.flow.graph import Graph, MethodKind, Node
from chatflow.models.info import ModelInfo
from chatflow.records.errors import Refused
from chatflow.roles.call_sampling import call_token_limit, own_token_limit


class _Room(NamedTuple):
    """What one model's context leaves for a prompt, beside the longest completion that the model samples or reads."""

    prompt_tokens: int
    context: int
    model: str
    sampler: Node | None  # the call that samples that completion


def with_prompt_limit(config: Config, graph: Graph, model_info: Mapping[str, ModelInfo]) -> Config:
    """`config` with `data.max_prompt_tokens` set so that every sequence fits every model that reads it."""
    samplers = [node for node in calls(graph, MethodKind.GENERATE) if node.model in model_info]
    pairs, rooms = token_readers(graph, model_info), []
    for name in {str(node.model) for node in samplers} | {model for pair in pairs for model in pair}:
        if context := model_info[name].context:
            read = [node for node in samplers if node.model == name or (node.model, name) in pairs]
            # Stored runs have left room for a completion also in a model that reads none, and must keep their limit.
            longest = max(read or samplers, key=partial(call_token_limit, config), default=None)
            rooms.append(_Room(context - (call_token_limit(config, longest) if longest else 1), context, name, longest))
    if not rooms:
        return config
    room = min(rooms)
    limit = config.data.max_prompt_tokens or room.prompt_tokens
    if not 1 <= limit <= room.prompt_tokens:
        raise Refused(_too_long(room))
    return config.model_copy(update={"data": config.data.model_copy(update={"max_prompt_tokens": limit})})


def _too_long(room: _Room) -> str:
    must_fit = f"prompt and completion must fit the {room.context} positions of {room.model}"
    if not room.sampler or not (own := own_token_limit(room.sampler)):
        key = "sampling.max_new_tokens" if room.prompt_tokens < 1 else "data.max_prompt_tokens"
        return f"{key}: {must_fit}; lower it"
    other = f", or set data.max_prompt_tokens to at most {room.prompt_tokens}" if room.prompt_tokens > 0 else ""
    return f"{room.sampler.where}: {room.sampler.name} has max_new_tokens={own}, and {must_fit}; lower it{other}"
