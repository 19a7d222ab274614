"""Checks the data that rewards read: reward functions' arguments, references, tests, margins and KTO's labels."""

from collections.abc import Iterable

from chatflow.algorithms import kto, reward_model
from chatflow.config.schema import Config
from chatflow.data.dataset import Dataset
from chatflow.envs import snapshots
from chatflow.envs.env import Env
from chatflow.flow.graph import Graph
from chatflow.records.errors import Refused
from chatflow.rewards.functions import RewardFunctions


def check_reward_data(config: Config, graph: Graph, models: Iterable[str], datasets: Iterable[Dataset]) -> list[str]:
    """Refuses data that the rewards of `models` cannot work with, and returns warnings."""
    entries = {name: config.models[name].functions for name in models if config.models[name].functions}
    functions = [RewardFunctions(config.models[name], f"models.{name}") for name in entries]
    is_only_reward = sum(map(len, entries.values())) == 1
    warnings = [warning for each in functions for warning in each.warnings]
    has_labels = any(node.function is kto.desirable for node in graph.nodes.values())
    if has_labels and config.data.prompts_per_step < 2:
        raise Refused("data.prompts_per_step: kto's baseline pairs a prompt with another's completion; use 2 or more")
    for dataset in datasets:
        for each in functions:
            each.check([*dataset.columns, *episode_columns(graph)])
        warnings += dict.fromkeys(found for each in functions for found in each.check_rows(dataset, is_only_reward))
        if "margin" in dataset.columns and any(node.function is reward_model.margins for node in graph.nodes.values()):
            for index, row in enumerate(dataset.scan(["margin"])):
                reward_model.read_margin(row["margin"], dataset.where(index))
        if has_labels:
            dataset.require(["label"])
            for index, row in enumerate(dataset.scan(["label"])):
                kto.read_label(row["label"], dataset.where(index))
    return warnings


def episode_columns(graph: Graph) -> list[str]:
    """The column that gives reward functions `environments`, if an `env` of the flow may be one of TRL's."""
    envs = [env for node in graph.nodes.values() if (env := node.kwargs.get("env")) is not None]
    return [] if all(isinstance(env, type) and issubclass(env, Env) for env in envs) else [snapshots.COLUMN]
