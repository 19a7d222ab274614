"""Checks the data that rewards read: reward functions' arguments, references, tests, margins and KTO's labels."""

from collections.abc import Iterable, Iterator

from chatflow.algorithms import kto, reward_model
from chatflow.config.schema import Config
from chatflow.data.dataset import Dataset
from chatflow.envs import snapshots
from chatflow.envs.env import Env
from chatflow.flow.graph import Graph
from chatflow.records.errors import Refused
from chatflow.rewards import maths
from chatflow.rewards.functions import RewardFunctions
from chatflow.rewards.signatures import ground_truth

_ROWS_WITH_TESTS = 1000  # that are checked before a run


def check_reward_data(config: Config, graph: Graph, models: Iterable[str], datasets: Iterable[Dataset]) -> list[str]:
    """Refuses data that the rewards of `models` cannot work with, and returns warnings."""
    entries = {name: config.models[name].functions for name in models if config.models[name].functions}
    functions = [RewardFunctions(config.models[name], f"models.{name}") for name in entries]
    has_math = any(
        each.function == "math" and "ground_truth" not in each.params for own in entries.values() for each in own
    )
    has_code = any(each.function == "code" for own in entries.values() for each in own)
    warnings = [warning for each in functions for warning in each.warnings]
    has_labels = any(node.function is kto.desirable for node in graph.nodes.values())
    if has_labels and config.data.prompts_per_step < 2:
        raise Refused("data.prompts_per_step: kto's baseline pairs a prompt with another's completion; use 2 or more")
    for dataset in datasets:
        for each in functions:
            each.check([*dataset.columns, *episode_columns(graph)])
        if has_math:
            warnings += _unreadable_references(dataset)
        if has_code:
            warnings += _unusable_tests(dataset, is_only_reward=sum(map(len, entries.values())) == 1)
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


def _unreadable_references(dataset: Dataset) -> Iterator[str]:
    problems = (
        (index, problem)
        for index, row in enumerate(dataset.scan(dataset.columns))
        if (problem := maths.reference_problem(ground_truth(row), parse=False))
    )
    if first := next(problems, None):
        count = 1 + sum(1 for _ in problems)
        total = f" It has trouble with {count:,} of {len(dataset):,} references." if count > 1 else ""
        yield f"{dataset.where(first[0])}: the math reward {first[1]}{total}"


def _unusable_tests(dataset: Dataset, is_only_reward: bool) -> Iterator[str]:
    """Parsing tests takes a millisecond for each row, so only the first rows are read, up to one that has tests."""
    from chatflow.rewards.code_tests import TEST_COLUMNS, read_tests
    from chatflow.rewards.python_tests import BadTests

    problems: dict[int, str] = {}
    usable = without = 0
    for index, row in enumerate(dataset.scan(dataset.columns)):
        if index >= _ROWS_WITH_TESTS and (usable or len(problems) >= _ROWS_WITH_TESTS):
            break
        try:
            has_tests = read_tests(row) is not None
            usable, without = usable + has_tests, without + (not has_tests)
        except BadTests as error:
            problems[index] = f"{dataset.where(index)}: the code reward cannot score this row: {error}."
    read = usable + without + len(problems)
    none = (
        f"{dataset.where(0)}: the code reward finds no tests. Name their column one of {', '.join(TEST_COLUMNS[:4])}, "
        "or map it with data.columns: {tests: COLUMN}."
    )
    if not usable and (problems or is_only_reward):
        raise Refused(next(iter(problems.values()), none))
    if problems:
        yield f"{next(iter(problems.values()))} That holds for {len(problems):,} of the first {read:,} rows."
    if not usable:
        yield none
    elif without and is_only_reward:
        yield f"{without:,} of the first {read:,} rows have no tests, so the code reward leaves their samples unscored"
