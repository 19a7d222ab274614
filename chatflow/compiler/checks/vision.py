"""Decides whether a run's models run with vision, and checks `train_vision`."""

from collections.abc import Mapping
from dataclasses import replace

from chatflow.compiler.checks.text_fallback import kept_on_text
from chatflow.compiler.flows import plays_episodes
from chatflow.config.schema import Config, VisionUse
from chatflow.flow.graph import Graph
from chatflow.flow.role import Role
from chatflow.models.info import ModelInfo
from chatflow.models.vision.families import VISION_FAMILIES
from chatflow.records.errors import Refused
from chatflow.roles.base import NetworkRole
from chatflow.roles.reward import Reward
from chatflow.storage.hub import model_folder


def with_vision_use(
    config: Config, graph: Graph, roles: Mapping[str, type[Role]], model_info: Mapping[str, ModelInfo], has_images: bool
) -> Config:
    """`has_images` is whether the data has any. An episode may bring images that no check can foresee."""
    on = has_images or any(map(plays_episodes, graph.nodes.values()))
    readers = {name: info for name, info in model_info.items() if _reads_images(roles[name])}
    on_text = kept_on_text(config, graph, readers) if on and not has_images else {}
    changing = {name for name in model_info if config.models[name].train_vision}
    for name in sorted(changing):
        _check_trained(config, name, roles[name], model_info[name], on, on_text.get(name))
    while reached := {to for source, to in _syncs(graph) if source in changing and to in model_info} - changing:
        changing |= reached
    for name in sorted(changing):
        _check_changing(config, name, on_text.get(name))
    is_optional = not (has_images or changing or config.data.image_processor_kwargs)
    return config.with_vision_use(VisionUse(on, frozenset(changing), on_text, is_optional))


def vision_warnings(config: Config, graph: Graph, model_info: Mapping[str, ModelInfo]) -> list[str]:
    """`model_info` is that of `with_used_towers`."""
    use, seeing = config.vision_use, {name for name, info in model_info.items() if info.tower}
    players = dict.fromkeys(node.owner for node in graph.nodes.values() if plays_episodes(node))
    warnings = [
        f"models.{name} plays its episodes on text, and fails one that has an image, because {use.on_text[name]}"
        for name in players
        if name in use.on_text and not model_info[name].why_no_images
    ]
    warnings += [
        f"models.{to}: cf.sync leaves out the frozen vision tower of {source}, so this model keeps that of its own path"
        for source, to in _syncs(graph)
        if {source, to} <= seeing
        and source not in use.changing_towers
        and model_folder(config.models[source]) != model_folder(config.models[to])
    ]
    if config.data.image_processor_kwargs and not seeing:
        warnings.append("data.image_processor_kwargs has no effect, since no model of this run reads images")
    return warnings


def with_used_towers(
    config: Config, roles: Mapping[str, type[Role]], model_info: Mapping[str, ModelInfo], has_images: bool
) -> dict[str, ModelInfo]:
    """`model_info` for the planner, without the towers that never run. Prompts with images are mostly images."""

    def as_used(name: str, info: ModelInfo) -> ModelInfo:
        runs = config.vision_use.includes(name) and _reads_images(roles[name])
        return replace(info, tower=replace(info.tower, prompt_share=float(has_images)) if info.tower and runs else None)

    return {name: as_used(name, info) for name, info in model_info.items()}


def _reads_images(role: type[Role]) -> bool:
    return issubclass(role, NetworkRole) and role.reads_images


def _syncs(graph: Graph) -> list[tuple[str, str]]:
    """The source and the target of each `cf.sync`."""
    return list(dict.fromkeys((str(n.source), str(n.model)) for n in graph.nodes.values() if n.kind == "sync"))


def _check_trained(
    config: Config, name: str, role: type[Role], info: ModelInfo, with_vision: bool, why_text: str | None
) -> None:
    key, model = f"models.{name}.train_vision", config.models[name]
    if why := info.why_no_images or why_text:
        raise Refused(f"{key}: {model.path} reads no images, because {why}; remove it")
    if issubclass(role, Reward):
        raise Refused(f"{key}: a reward's classifier reads only text; remove it")
    if not model.optimizer:
        raise Refused(f"{key}: this model is frozen; give it an optimizer, or remove the key")
    if not with_vision:
        raise Refused(f"{key}: the data has no images and the flow plays no episodes; remove it")
    family = VISION_FAMILIES.get(info.model_type)  # none for an adapter of a text-only class
    if model.lora and (family is None or family.text_class):
        raise Refused(
            f"{key}: a {info.model_type}'s adapter is one of its text-only class, which has no tower; "
            "remove either this key or lora"
        )


def _check_changing(config: Config, name: str, why_text: str | None) -> None:
    model = config.models[name]
    if why_text:
        raise Refused(
            f"models.{name}: cf.sync sends it a trained vision tower, but it reads no images, because {why_text}"
        )
    if model.optimizer and not model.train_vision:
        raise Refused(
            f"models.{name}.train_vision: cf.sync sends this model a trained vision tower, which its own optimizer "
            "would then train too; set this key, or remove train_vision from the other model"
        )
    layouts = {f"calls.{method}.parallel": call.parallel for method, call in model.calls.items() if call.parallel}
    for key, layout in {"parallel": model.parallel, **layouts}.items():
        if layout.pp > 1:
            raise Refused(
                f"models.{name}.{key}.pp: this model's vision tower changes in the run, and a pipeline has no stage "
                "for a tower that does; set pp to 1, or turn train_vision off"
            )
