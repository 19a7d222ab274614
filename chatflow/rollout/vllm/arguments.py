"""Turns a model's settings into the arguments of vLLM's `LLM`, and refuses those that cannot work."""

from collections.abc import Mapping
from typing import Any

from chatflow.config.schema import Config, ModelConfig
from chatflow.models.info import context_length, other_towers, read_config
from chatflow.models.vision.families import VisionSettings
from chatflow.records.errors import Refused
from chatflow.records.shortage import Shortage
from chatflow.storage.adapter_folder import find_adapter
from chatflow.storage.hub import model_folder

_FROM_THE_CONFIG = {
    "model": "the model's path",
    "dtype": "the model's dtype",
    "max_model_len": "data.max_prompt_tokens",
    "tensor_parallel_size": "the call's parallel.tp",
    "pipeline_parallel_size": "the call's parallel.tp",
    "data_parallel_size": "the call's devices",
    "enable_return_routed_experts": "the model's routing_replay",
    "device": "the top-level device",
    "mm_processor_kwargs": "data.image_processor_kwargs",
}
_FIXED = {
    "skip_tokenizer_init": True,
    "generation_config": "vllm",  # not the model's own sampling defaults
    "logprobs_mode": "raw_logprobs",
    "speculative_config": None,  # no update would reach a draft model
}
_FIXED_WITH_TOWER = {
    "language_model_only": False,
    "skip_tokenizer_init": False,  # it measures its tower on an image of its own processor's, which needs a tokenizer
    "mm_device_do_normalize": False,  # the pixels come normalized
}
_SPARE_TOKENS = 512  # the cache comes in blocks, and vLLM keeps one for itself


def check_engine_args(given: Mapping[str, Any], key: str) -> None:
    """Refuses what chatflow sets itself. vLLM checks the rest as it starts: the driver's machine may lack it."""
    for name in given:
        if name in _FROM_THE_CONFIG:
            raise Refused(f"{key}.{name}: remove it, and set {_FROM_THE_CONFIG[name]}")
        if name in _FIXED or name in ("distributed_executor_backend", "mm_device_do_normalize"):
            raise Refused(f"{key}.{name}: sampling for training depends on it; remove it")


def sizes_own_cache(model: ModelConfig) -> bool:
    """Whether the model's `engine_args` say how large vLLM's cache is."""
    given = model.calls["generate"].engine_args if "generate" in model.calls else {}
    return not given.keys().isdisjoint(["gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"])


def cache_shortage(model: ModelConfig) -> Shortage:
    """What is at fault when vLLM runs out of memory.

    A budget below the model's context would also shorten the longest row, so only the user may choose one.
    """
    if sizes_own_cache(model):
        ways: tuple[str, ...] = ("give vLLM a smaller cache in {model}.calls.generate.engine_args",)
        return Shortage(None, "vLLM with the KV cache that its engine_args ask for", ways_out=ways)
    tokens = model.kv_cache_tokens
    context = context_length(read_config(str(model.path))) or tokens
    ways = ("set a lower {model}.kv_cache_tokens, which then also limits the length of a row",)
    return Shortage("kv_cache_tokens", f"vLLM with a KV cache of {tokens} tokens", least=context, ways_out=ways)


def cache_tokens(run: Config, budget: int, max_new_tokens: int) -> int:
    """vLLM insists on room for one row of its greatest length, and few runs need all of a long context."""
    return max(budget, (run.data.max_prompt_tokens or 0) + max(max_new_tokens, run.episodes.max_tokens or 0))


def vllm_arguments(
    run: Config, model: ModelConfig, device: str, tp: int, max_new_tokens: int | None = None
) -> dict[str, Any]:
    """`max_new_tokens` is the greatest limit that a call of the model has. The default is the run's."""
    assert model.path
    config, given, on_gpu = read_config(model_folder(model)), model.calls["generate"].engine_args, device == "cuda"
    dtype = model.compute_dtype(on_gpu)
    tokens = cache_tokens(run, model.kv_cache_tokens, max_new_tokens or run.sampling.max_new_tokens)
    defaults: dict[str, Any] = {
        "enable_prefix_caching": True,  # the samples of a prompt share its keys
        "scheduling_policy": "priority",  # the oldest rows first, also in their later turns
        "enable_sleep_mode": on_gpu,
        "enforce_eager": not on_gpu,
        "disable_custom_all_reduce": True,  # it needs every rank to see every device
        "seed": run.seed % 2**32,
    }
    if "gpu_memory_utilization" not in given:
        size = _cache_elements(config.get_text_config(), tp) * (4 if dtype == "float32" else 2)
        # With a size, the share is only what must be free at the start, and a trainer may hold the rest.
        defaults |= {"kv_cache_memory_bytes": (tokens + _SPARE_TOKENS) * size, "gpu_memory_utilization": 0.01}
    chosen: dict[str, Any] = {
        "model": model_folder(model),
        "dtype": dtype,
        "device": device,
        "max_model_len": min(context_length(config) or tokens, tokens),
        "tensor_parallel_size": tp,
        "distributed_executor_backend": "external_launcher" if tp > 1 else "uni",
    }
    if other_towers(config):  # unless `with_tower` follows
        chosen["language_model_only"] = True
    if model.routing_replay:
        chosen["enable_return_routed_experts"] = True
    if on_gpu and tp > 1:
        chosen["compilation_config"] = _without_fused_all_reduce(given.get("compilation_config"))
    return defaults | given | chosen | _FIXED


def with_tower(arguments: Mapping[str, Any], model: ModelConfig, vision: VisionSettings) -> dict[str, Any]:
    """The `arguments` of a model that runs with vision. They stay those for text if `engine_args` allow no image."""
    given = model.calls["generate"].engine_args
    limits = {"video": 0, **given.get("limit_mm_per_prompt", {})}
    if given.get("language_model_only") or limits.get("image") == 0:
        return dict(arguments)
    adapter = find_adapter(folder := model_folder(model))
    tokenizer, revision = adapter.tokenizer_source() if adapter else (folder, None)
    chosen: dict[str, Any] = {"tokenizer": tokenizer, "tokenizer_revision": revision, "limit_mm_per_prompt": limits}
    chosen["mm_processor_kwargs"] = dict(vision.processor_kwargs)
    return {"mm_processor_cache_gb": 0, **arguments, **chosen, **_FIXED_WITH_TOWER}  # chatflow keeps the pixels


def _without_fused_all_reduce(given: int | Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's compilation settings. Unless they ask for it, without a fusion that reads a peer's memory."""
    settings: dict[str, Any] = {"mode": given} if isinstance(given, int) else dict(given or {})
    return settings | {"pass_config": {"fuse_allreduce_rms": False, **settings.get("pass_config", {})}}


def _cache_elements(config: Any, tp: int) -> int:
    """One token's keys and values, on one rank."""
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * max(key_heads // tp, 1) * width)
