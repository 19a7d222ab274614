"""Checks that each policy's sampling engine can do what the job asks of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from chatflow.compiler.flows import calls, takes_the_data
from chatflow.compiler.splits import DataSplit
from chatflow.config.engines import DEFAULT_ENGINE, ENGINES
from chatflow.config.schema import Config
from chatflow.data.images import images_in
from chatflow.flow.graph import Graph, MethodKind
from chatflow.models.info import ModelInfo
from chatflow.records.errors import Refused
from chatflow.rollout.engine import EngineUse, engine_class
from chatflow.runtime.fork_server import joins_cluster


def check_engines(
    config: Config,
    graph: Graph,
    model_info: Mapping[str, ModelInfo],
    splits: Sequence[DataSplit],
    to_run: bool,
    trains: bool,
) -> list[str]:
    """Returns warnings.

    With `device: auto` on a machine without GPUs, what an engine cannot do on CPUs is refused only in a job that is
    about `to_run` there. Any other may be meant for another machine, and gets a warning.
    """
    written = {node.model for node in graph.nodes.values() if node.writes and trains}
    samplers, warnings = calls(graph, MethodKind.GENERATE), []
    for name in dict.fromkeys(node.owner for node in samplers if node.owner in model_info):
        model = config.models[name]
        if model.sampling_engine is ENGINES[DEFAULT_ENGINE]:  # it samples from whatever the policy can load
            continue
        reads_data = any(node.owner == name and takes_the_data(node) for node in samplers)
        most_images = max(map(_most_images, splits)) if reads_data else 0
        is_synced = model.sampling_engine.holds_weights and name in written
        use = EngineUse(name, model, model_info[name], is_synced, most_images, on_cpu=config.device == "cpu")
        _check_use(use)
        if config.device != "auto":
            continue
        try:
            _check_use(replace(use, on_cpu=True))
        except Refused as refusal:
            if joins_cluster() or torch.cuda.device_count():
                continue
            if to_run:
                raise
            warnings.append(f"device: auto finds no GPU on this machine, so a run here would be refused: {refusal}")
    return warnings


def _check_use(use: EngineUse) -> None:
    if use.is_synced and (quantization := use.model_info.quantization):
        raise Refused(
            f"models.{use.name}.calls.generate.engine: {use.config.path} is quantized with {quantization.method}, so "
            "this engine would have no place for the plain weights that a sync brings; name the model without "
            "quantization, or set engine: builtin"
        )
    engine_class(use.config.sampling_engine).check_use(use)


def _most_images(split: DataSplit) -> int:
    """The most images in one prompt, among the rows that are kept."""
    rows = enumerate(split.dataset.scan(["prompt"])) if split.dataset.has_images else ()
    return max((len(list(images_in(row["prompt"]))) for at, row in rows if at not in split.dropped), default=0)
