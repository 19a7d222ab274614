"""Sets the prompt limit, so that a prompt and its completion fit the context of every model that reads them."""

from collections.abc import Mapping

from chatflow.compiler.flows import calls, token_readers
from chatflow.config.schema import Config
from chatflow.flow.graph import Graph, MethodKind
from chatflow.models.info import ModelInfo
from chatflow.records.errors import Refused


def with_prompt_limit(config: Config, graph: Graph, model_info: Mapping[str, ModelInfo]) -> Config:
    """`config` with `data.max_prompt_tokens` set so that every sequence fits every model that reads it."""
    samplers = {str(node.model) for node in calls(graph, MethodKind.GENERATE) if node.model in model_info}
    for name in samplers:
        size = model_info[name].vocabulary
        if size and any(stop >= size for stop in config.sampling.stop_ids or ()):
            raise Refused(f"sampling.stop_ids: {name} has only the ids 0 to {size - 1}; remove the others")
    names = samplers | {model for pair in token_readers(graph, model_info) for model in pair}
    contexts = [(context, name) for name in names if (context := model_info[name].context)]
    if not contexts:
        return config
    context, name = min(contexts)
    new_tokens = config.sampling.max_new_tokens if samplers else 1
    limit = config.data.max_prompt_tokens or context - new_tokens
    if limit < 1 or limit + new_tokens > context:
        key = "sampling.max_new_tokens" if new_tokens >= context else "data.max_prompt_tokens"
        raise Refused(f"{key}: prompt and completion must fit the {context} positions of {name}; lower it")
    return config.model_copy(update={"data": config.data.model_copy(update={"max_prompt_tokens": limit})})
