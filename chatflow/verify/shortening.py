"""Makes a run short and its models small enough for the reference, and changes nothing else."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from chatflow.compiler.checks.experts import is_balanced
from chatflow.compiler.preflight import JobSpec
from chatflow.config.schema import Config, DebugConfig
from chatflow.flow.graph import Graph, MethodKind, Node, When
from chatflow.models.classes import causal_class
from chatflow.models.info import ModelInfo, read_model_info
from chatflow.models.merging import plain_folder
from chatflow.models.quantization import dequantizing
from chatflow.models.weight_files import copy_processor
from chatflow.records.errors import Refused
from chatflow.roles.call_sampling import own_token_limit
from chatflow.schedule.placement import Placement
from chatflow.storage.hub import model_folder
from chatflow.tokenization.tokenizer import Tokenizer
from chatflow.training.imports import as_if_absent

MOST_PARAMETERS = 1_000_000_000  # the reference holds a model and its gradient in float32, on one device
_MOST_NEW_TOKENS = 128
_PROMPTS = 3  # an odd number falls unevenly on two replicas or mini-batches, which is where faults hide
_MOST_REPEATS = 2  # mini-batches, and epochs. The weights are stored after each update


def shortened(job: JobSpec, scratch: Path, given: Collection[str]) -> JobSpec:
    """The job as a synchronous run in `scratch`, in which every node runs in every step.

    `given` are the keys that the command line sets, which stay as they are.
    """
    config, sampling = job.config, job.config.sampling
    new_tokens = sampling.max_new_tokens if "sampling.max_new_tokens" in given else _MOST_NEW_TOKENS
    sampling = sampling.model_copy(update={"max_new_tokens": min(sampling.max_new_tokens, new_tokens)})
    changes = {
        "steps": max(config.steps, 2),
        "output_dir": str(scratch),
        "sampling": sampling,
        "schedule": config.schedule.model_copy(update={"max_staleness": 0}),
        "debug": DebugConfig(),
    }
    graph = Graph([_short_node(node, new_tokens) for node in job.graph.nodes.values()], job.graph.returned)
    return replace(job, config=config.model_copy(update=changes), graph=graph, eval=None)


def _short_node(node: Node, new_tokens: int) -> Node:
    kwargs = dict(node.kwargs)
    if own := own_token_limit(node):
        kwargs["max_new_tokens"] = min(own, new_tokens)
    for count in ("mini_batches", "epochs") if node.method_kind is MethodKind.TRAIN else ():
        if isinstance(kwargs.get(count), int):
            kwargs[count] = min(kwargs[count], _MOST_REPEATS)
    return replace(node, when=When(), mini_batches=min(node.mini_batches, _MOST_REPEATS), kwargs=kwargs)


def prompts_per_step(config: Config, placement: Placement, given: Collection[str]) -> int:
    """A few, and one for each replica."""
    if "data.prompts_per_step" in given:
        return config.data.prompts_per_step
    return min(
        config.data.prompts_per_step,
        max(_PROMPTS, *(spec.replicas for spec in placement.worker_groups.values())),
    )


def with_cut_models(job: JobSpec, scratch: Path, layers: int | None) -> tuple[JobSpec, list[str]]:
    """The job with each large model replaced by its first layers, and a note for each.

    With `layers`, every model is cut to so many.
    """
    config = job.config
    layouts = [call.parallel for model in config.models.values() for call in model.calls.values() if call.parallel]
    layouts += [model.parallel for model in config.models.values()]
    stages = max((layout.pp for layout in layouts), default=1)
    if layers is not None and layers < stages:
        raise Refused(f"--layers: give at least {stages}, a layer for each stage of the pipeline")
    needs_experts = any(each.ep > 1 for each in layouts) or any(each.routing_replay for each in config.models.values())
    folders: dict[str, Path] = {}
    models, model_info, notes = dict(config.models), dict(job.model_info), []
    for name, whole in job.model_info.items():
        least = max(2, stages, whole.shape.first_attention_layer + 1)  # a hybrid keeps a layer of each kind
        path, kept = model_folder(models[name]), layers or max(_fitting_layers(whole), least)
        if needs_experts or (whole.router_loss and is_balanced(models[name], whole)):
            kept = max(kept, whole.shape.first_expert_layer + 1)  # or there is nothing to divide, replay or balance
        if kept >= whole.shape.layers:
            continue
        if path not in folders:
            logging.getLogger("chatflow").info("Cutting %s to its first %d layers.", models[name].path, kept)
            with plain_folder(path) as source:
                folders[path] = _write_cut_model(source, whole, kept, scratch / "models" / name)
            Tokenizer.load(path).save(folders[path])
            copy_processor(path, folders[path])
        models[name] = models[name].model_copy(update={"path": str(folders[path]), "revision": None})
        model_info[name] = replace(read_model_info(str(folders[path]), f"models.{name}.path"), tower=whole.tower)
        notes.append(f"{name} was cut to the first {kept} of its {whole.shape.layers} layers, on both sides.")
    return replace(job, config=config.model_copy(update={"models": models}), model_info=model_info), notes


def _fitting_layers(model_info: ModelInfo) -> int:
    shape = model_info.shape
    tables = replace(shape, layers=0, linear_layers=0).parameters()
    return (MOST_PARAMETERS - tables) // shape.layer_weights(shape.experts)


def _write_cut_model(path: str, model_info: ModelInfo, layers: int, folder: Path) -> Path:
    from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification, GenerationConfig

    from chatflow.models.info import read_config
    from chatflow.models.quiet import quietly

    config = read_config(path)
    text = config.get_text_config()
    for key, value in vars(text).items():
        if isinstance(value, list) and len(value) == model_info.shape.layers and key != "architectures":
            vars(text)[key] = value[:layers]  # a setting for each layer, such as its kind of attention
    text.num_hidden_layers = layers
    kind: Any = AutoModelForSequenceClassification if model_info.is_classifier else causal_class(config)
    if not (model_info.is_classifier or model_info.why_no_images):
        kind = AutoModelForImageTextToText  # which keeps the tower
    with quietly():
        model = kind.from_pretrained(path, config=dequantizing(config), dtype="auto")
        if model.can_generate():  # transformers loads sampling defaults that it refuses to save
            model.generation_config = GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
        # Saving would import DeepSpeed, which then keeps to a GPU if there is one, even in a run on the CPU.
        with as_if_absent("deepspeed"):
            model.save_pretrained(folder)
    return folder
