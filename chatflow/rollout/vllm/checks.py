"""Refuses the models and settings that vLLM cannot sample with, from configs alone. It does not need vLLM."""

from chatflow.models.vision.families import VISION_FAMILIES
from chatflow.records.errors import Refused
from chatflow.rollout.engine import EngineUse

# vLLM's loaders for these model types copy the attention sinks past its layer-by-layer reload, which then loses them.
_LOSING_SINKS = ("gpt_oss", "mimo_v2_flash")
_MOST_IMAGES = 999  # in a row, by vLLM's default
_V2_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"


def check_use(use: EngineUse) -> None:
    key, model = f"models.{use.name}.calls.generate", use.config
    if use.is_synced and use.model_info.model_type in _LOSING_SINKS:
        raise Refused(
            f"{key}.engine: vLLM drops the attention sinks of a {use.model_info.model_type} model in a weight sync, so "
            "it cannot follow this model's training; set engine: builtin"
        )
    if model.routing_replay:
        _check_routing_replay(key, use)
    if use.most_images:
        given = model.calls["generate"].engine_args
        limits = given.get("limit_mm_per_prompt")
        limit = limits.get("image", _MOST_IMAGES) if isinstance(limits, dict) else _MOST_IMAGES
        limit = limit.get("count", _MOST_IMAGES) if isinstance(limit, dict) else limit
        if isinstance(limit, int):  # vLLM refuses any other as it starts
            check_image_count(key, use.most_images, 0 if given.get("language_model_only") else limit)
        if use.on_cpu and (family := VISION_FAMILIES.get(use.model_info.model_type)) and family.attends_both_ways:
            raise causal_attention_refusal(key)


def _check_routing_replay(key: str, use: EngineUse) -> None:
    if use.config.calls["generate"].engine_args.get("enable_prefix_caching") is False:
        raise Refused(f"{key}.engine_args.enable_prefix_caching: vLLM needs it for routing_replay; remove it")
    if use.config.env.get(_V2_RUNNER) == "0":
        raise Refused(f"models.{use.name}.env.{_V2_RUNNER}: routing_replay needs that model runner; remove it")
    if use.on_cpu:
        raise routing_replay_refusal(key)


def check_image_count(key: str, images: int, limit: int) -> None:
    """`key` is that of the call in the config, here and below."""
    if images > limit:
        raise Refused(
            f"{key}.engine_args: a row has {images} image(s), and vLLM takes {limit}; "
            "remove language_model_only, or raise limit_mm_per_prompt.image"
        )


def causal_attention_refusal(key: str) -> Refused:
    return Refused(
        f"{key}.engine: the tokens of this model's images see each other in both directions, and "
        "vLLM's attention on a CPU is causal; set engine: builtin"
    )


def routing_replay_refusal(key: str) -> Refused:
    return Refused(
        f"{key}: routing_replay needs vLLM's V2 model runner, which needs a GPU and is not in use here; "
        f"turn routing_replay off, or set {key}.engine: builtin"
    )
