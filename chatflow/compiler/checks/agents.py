"""Checks that a flow's agents can be served, and that the settings which only they read have one."""

from collections.abc import Mapping

from chatflow.compiler.flows import calls
from chatflow.config.schema import Config
from chatflow.flow.graph import Graph, MethodKind
from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import Tokenizer


def check_agents(config: Config, graph: Graph, tokenizers: Mapping[str, Tokenizer]) -> list[str]:
    """Returns warnings."""
    samplers = calls(graph, MethodKind.GENERATE)
    for node in samplers:
        tokenizer = tokenizers.get(node.owner)
        if callable(node.kwargs.get("agent")) and tokenizer and not tokenizer.hf.chat_template:
            raise Refused(
                f"{node.name}: an agent sends messages, and models.{node.owner}.path has no chat template; "
                "use a chat model"
            )
    with_env = [node.name for node in samplers if node.kwargs.get("env") is not None]
    if config.episodes.history == "template" and with_env:
        return [
            f"episodes.history: template applies to agents, and {with_env[0]} has an environment, whose episodes "
            "keep their turns as they were sampled"
        ]
    return []
