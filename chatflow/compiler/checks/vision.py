"""Decides whether a run's models run with vision, and checks `train_vision`."""

from collections.abc import Mapping
from dataclasses import replace

from chatflow.compiler.flows import calls
from chatflow.config.schema import Config, VisionUse
from chatflow.flow.graph import Graph, MethodKind
from chatflow.flow.role import Role
from chatflow.models.info import ModelInfo
from chatflow.models.vision.families import VISION_FAMILIES
from chatflow.records.errors import Refused
from chatflow.roles.reward import Reward


def with_vision_use(
    config: Config, graph: Graph, roles: Mapping[str, type[Role]], model_info: Mapping[str, ModelInfo], has_images: bool
) -> Config:
    """`has_images` is whether the data has any. An episode may bring images that no check can foresee."""
    generates = calls(graph, MethodKind.GENERATE)
    on = has_images or any(node.kwargs.get(name) is not None for node in generates for name in ("env", "agent"))
    changing = {name for name in model_info if config.models[name].train_vision}
    for name in sorted(changing):
        _check_trained(config, name, roles[name], model_info[name], on)
    syncs = [(node.source, node.model) for node in graph.nodes.values() if node.kind == "sync"]
    while reached := {str(to) for source, to in syncs if source in changing and to in model_info} - changing:
        changing |= reached
    for name in sorted(changing):
        _check_layouts(config, name)
    return config.with_vision_use(VisionUse(on, frozenset(changing)))


def with_used_towers(
    config: Config, roles: Mapping[str, type[Role]], model_info: Mapping[str, ModelInfo], has_images: bool
) -> dict[str, ModelInfo]:
    """`model_info` for the planner, without the towers that never run. Prompts with images are mostly images."""

    def as_used(name: str, info: ModelInfo) -> ModelInfo:
        runs = info.tower and config.with_vision and not issubclass(roles[name], Reward)
        return replace(info, tower=replace(info.tower, prompt_share=float(has_images)) if info.tower and runs else None)

    return {name: as_used(name, info) for name, info in model_info.items()}


def _check_trained(config: Config, name: str, role: type[Role], info: ModelInfo, with_vision: bool) -> None:
    key, model = f"models.{name}.train_vision", config.models[name]
    if info.why_no_images:
        raise Refused(f"{key}: {model.path} reads no images, because {info.why_no_images}; remove it")
    if issubclass(role, Reward):
        raise Refused(f"{key}: a reward's classifier reads only text; remove it")
    if not model.optimizer:
        raise Refused(f"{key}: this model is frozen; give it an optimizer, or remove the key")
    if not with_vision:
        raise Refused(f"{key}: the data has no images and the flow plays no episodes; remove it")
    if model.lora and VISION_FAMILIES[info.model_type].text_class:
        raise Refused(
            f"{key}: a {info.model_type}'s adapter is one of its text-only class, which has no tower; "
            "remove either this key or lora"
        )


def _check_layouts(config: Config, name: str) -> None:
    model = config.models[name]
    layouts = {f"calls.{method}.parallel": call.parallel for method, call in model.calls.items() if call.parallel}
    for key, layout in {"parallel": model.parallel, **layouts}.items():
        if layout.pp > 1:
            raise Refused(
                f"models.{name}.{key}.pp: this model's vision tower changes in the run, and a pipeline has no stage "
                "for a tower that does; set pp to 1, or turn train_vision off"
            )
