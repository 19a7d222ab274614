"""Checks the data's images, and that the models which would be given them can read them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from chatflow.compiler.unread_columns import unnamed_columns
from chatflow.config.schema import Config
from chatflow.data.dataset import Dataset, read_rows
from chatflow.flow.graph import BATCH, Graph, MethodKind, Node
from chatflow.flow.role import Role
from chatflow.models.info import ModelInfo
from chatflow.records.errors import Refused
from chatflow.rewards.kinds import kind_of
from chatflow.roles.reward import Reward

_SPLITS: tuple[Literal["train", "eval"], ...] = ("train", "eval")


def with_checked_images(
    datasets: Sequence[Dataset],
    config: Config,
    graph: Graph,
    roles: Mapping[str, type[Role]],
    model_info: Mapping[str, ModelInfo],
) -> list[Dataset]:
    """The training and any held-out rows, with their images checked.

    Where no model reads images and no prompt names one, a column of them that the job's own code asks for is mere data.
    Such rows are read again.
    """
    if not any(dataset.has_images for dataset in datasets):
        return list(datasets)
    readers = [name for name in _prompt_readers(graph) if name in model_info and not issubclass(roles[name], Reward)]
    text_only = [name for name in readers if model_info[name].why_no_images]
    classifiers = [name for name in _prompt_readers(graph) if name in model_info and name not in readers]
    cause = None
    if text_only:
        path, why = config.models[text_only[0]].path, model_info[text_only[0]].why_no_images
        cause = f"models.{text_only[0]} ({path}) reads none, because {why}"
    elif classifiers and not readers:
        cause = f"models.{classifiers[0]} is a reward's classifier, which reads only text"
    checked: list[Dataset] = []
    for split, dataset in zip(_SPLITS, datasets, strict=False):
        if cause and dataset.has_images:
            where = dataset.where(dataset.images.first_row)
            columns = list(dict.fromkeys(name for each in dataset.image_readers for name in each.columns))
            are_named = any(each.are_named for each in dataset.image_readers) or not columns
            if are_named or text_only != readers or unnamed_columns(config, graph, roles, columns):
                remove = "remove the images" if are_named else f"set data.columns: {{{columns[0]}: null}}"
                raise Refused(
                    f"{where}: this row has an image, but {cause}. Use a model that reads images or, to train on the "
                    f"text alone, {remove}"
                )
            dataset = read_rows(config.data, split, with_images=False)
            dataset.notes.append(
                f'{where}: the column "{columns[0]}" has images, but {cause}. Your code gets it as it is written'
            )
        elif dataset.has_images and not any(each.has_images for each in checked):
            dataset.notes += [f"models.{name}: a classifier reads a prompt without its images" for name in classifiers]
            dataset.notes += [
                f"models.{name}: a judge or a server is sent no images" for name in _remote(config, roles)
            ]
        dataset.check_images(config.data.max_image_pixels)
        checked.append(dataset)
    return checked


def _remote(config: Config, models: Iterable[str]) -> list[str]:
    """Those of `models` that have a judge or a reward server."""
    entries = ((name, entry) for name in models for entry in config.models[name].functions)
    return list(dict.fromkeys(name for name, entry in entries if kind_of(entry).is_remote))


def _prompt_readers(graph: Graph) -> list[str]:
    """The models that get the data's own prompts, or sequences that begin with them."""

    def has_the_prompts(node: Node) -> bool:
        if node.method_kind in (MethodKind.GENERATE, MethodKind.ENCODE) and "prompt" in node.kwargs:
            return False
        return node.name == BATCH or bool(node.inputs and node.inputs[0] in with_prompts)

    with_prompts = {BATCH}
    for node in graph.nodes.values():  # in the flow's order
        if has_the_prompts(node):
            with_prompts.add(node.name)
    calls = [node for node in graph.nodes.values() if node.kind == "call" and node.name in with_prompts]
    return list(dict.fromkeys(str(node.model) for node in calls))
