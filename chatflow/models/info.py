"""What a model's config says about it, without reading any weights."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from chatflow.models.classes import causal_class_name
from chatflow.models.configs import custom_class, stored_config
from chatflow.models.packed.support import layer_types, why_padded
from chatflow.models.quantization import Quantization, quantization_of
from chatflow.models.splitting import Obstacles, obstacles_of
from chatflow.models.vision.families import TowerShape, tower_shape, why_no_images
from chatflow.records.errors import Refused
from chatflow.storage.adapter_folder import find_adapter

EXPERTS_PER_TOKEN = ("num_experts_per_tok", "moe_k", "top_k_experts", "moe_topk")
"""The keys by which configs say how many experts a token takes."""
_KNOWN_BY_NAME = ("llama", "mistral", "qwen2", "qwen3")
_ROUTER_LOSS = re.compile(r"router_\w*loss|aux_loss|moe_loss")


@dataclass(frozen=True)
class Shape:
    """A model as a stack of equal transformer layers, which is what its time and memory are estimated from."""

    layers: int
    width: int
    query_width: int
    key_width: int
    mlp_width: int  # of one expert
    vocabulary: int
    gated: bool = True
    tied: bool = False
    positions: int = 0  # learned ones
    experts: int = 1
    active_experts: int = 1
    expert_layer_share: float = 1.0
    """The fraction of a mixture's layers that have experts."""
    first_expert_layer: int = 0
    shared_mlp_width: float = 0
    """Of a mixture's MLPs that every token takes, which are shared experts and dense layers, on average in a layer."""
    linear_layers: int = 0
    """How many of the layers have Gated DeltaNet in place of attention."""
    first_attention_layer: int = 0
    linear_key_width: int = 0
    linear_value_width: int = 0
    linear_head_width: int = 0  # of a key
    linear_taps: int = 0  # of the convolution

    @property
    def attention_layers(self) -> int:
        return self.layers - self.linear_layers

    @property
    def attention_share(self) -> float:
        """The fraction of the layers that have attention."""
        return self.attention_layers / self.layers if self.linear_layers else 1.0

    def state_bytes(self, itemsize: int) -> int:
        """What a hybrid keeps of a sequence of any length: matrices in float32, and the convolutions' last inputs."""
        inputs = (self.linear_taps - 1) * (2 * self.linear_key_width + self.linear_value_width)
        return self.linear_layers * (4 * self.linear_head_width * self.linear_value_width + itemsize * inputs)

    def state_tokens(self, itemsize: int) -> int:
        """How many tokens' keys and values take as much memory as that."""
        return -(-self.state_bytes(itemsize) // max(2 * max(self.attention_layers, 1) * self.key_width * itemsize, 1))

    def layer_weights(self, experts: int) -> int:
        """Of an average layer, with so many of its experts."""
        mixer: float = 2 * (self.query_width + self.key_width)
        if self.linear_layers:  # a hybrid has a gate for the output of either kind of layer
            linear = 2 * self.linear_key_width + 3 * self.linear_value_width
            mixer = self.attention_share * (mixer + self.query_width) + (1 - self.attention_share) * linear
        return round(self.width * (mixer + (3 if self.gated else 2) * self.inner_width(experts) + 2))

    def inner_width(self, experts: int) -> float:
        """Of an average layer's MLPs together, with so many of its experts."""
        return self.mlp_width * experts * self.expert_layer_share + self.shared_mlp_width

    def parameters(self, head: bool = True) -> int:
        """`head` is the one over the vocabulary. Biases are left out."""
        tables = self.vocabulary * (2 if head and not self.tied else 1) + self.positions + 1
        return self.layers * self.layer_weights(self.experts) + tables * self.width


@dataclass(frozen=True)
class ModelInfo:
    """What the checks and the planner know of a model, from its config alone."""

    model_type: str
    context: int | None
    vocabulary: int | None
    """The rows of the input embedding."""
    labels: tuple[str, ...]
    is_causal: bool
    is_classifier: bool
    shape: Shape
    layers: int = 0
    heads: int = 0
    key_heads: int = 0
    obstacles: Obstacles = field(default_factory=Obstacles)
    architecture: str | None = None
    """The class that saved the checkpoint, or an adapter's base."""
    custom_class: str | None = None
    """That class, if it is code that comes with the model."""
    towers: tuple[str, ...] = ()
    """What the checkpoint reads besides text, such as "vision"."""
    router_loss: str | None = None
    """The setting by which the config asks for an auxiliary loss on its routers."""
    quantization: Quantization | None = None
    why_no_images: str | None = "it is a text model"
    """Why it cannot read images, or None if it can. The reason can follow "because"."""
    tower: TowerShape | None = None
    """The vision tower, if it can read images. In a `JobSpec`, only a model that runs with vision has one."""
    stored_itemsize: int = 4
    """The bytes of a weight in the model's files."""

    @property
    def predicted_ids(self) -> int:
        """How many ids a language model's head scores. Where the config does not say, as many as float32 can count."""
        return self.shape.vocabulary if self.vocabulary else 2**24


def is_hybrid(config: Any) -> bool:
    """Whether some of a model's layers keep a state of fixed size, by linear attention, in place of keys and values."""
    return "linear_attention" in layer_types(config)


def context_length(config: Any) -> int | None:
    """The most tokens that a row may have, where the model has such a limit."""
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def is_known_by_name(config: Any) -> bool:
    """Whether the model's type is one that the packed path is known to reproduce, so only its kernels need a probe."""
    if config.model_type not in _KNOWN_BY_NAME or getattr(config, "quantization_config", None):
        return False
    return why_padded(config) is None


def _size(config: Any, *names: str, default: int) -> int:
    """The first of these sizes that the config has. Of one that differs between layers, it is the largest."""
    varying = getattr(config, "per_layer_attributes", None) or ()
    values = (
        max(getattr(layer, name) or 0 for layer in config.per_layer_config)
        if name in varying
        else getattr(config, name, None)
        for name in names
    )
    return next((value for value in values if isinstance(value, int) and value > 0), default)


def shape_of(config: Any) -> Shape:
    """A size that an architecture does not name is taken to be a plain transformer's."""
    size = partial(_size, config)
    width, heads = size("hidden_size", "d_model", default=1), size("num_attention_heads", default=1)
    head_width = size("qk_head_dim", "head_dim", default=width // heads)
    experts = size("num_local_experts", "num_experts", "n_routed_experts", default=1)
    mlp_names = ("moe_intermediate_size",) * (experts > 1) + ("intermediate_size", "n_inner", "hidden_dim", "ffn_dim")
    layers, mlp_width = size("num_hidden_layers", default=1), size(*mlp_names, default=4 * width)
    with_experts = _expert_layers(config, layers) if experts > 1 else range(layers)
    sparse = len(with_experts) / layers
    shared = size("shared_expert_intermediate_size", default=size("n_shared_experts", default=0) * mlp_width)
    key_head = size("linear_key_head_dim", default=0) if is_hybrid(config) else 0
    linear = [kind == "linear_attention" for kind in config.layer_types] if key_head else []
    return Shape(
        layers=layers,
        width=width,
        query_width=heads * head_width,
        key_width=size("num_key_value_heads", default=heads) * head_width,
        mlp_width=mlp_width,
        vocabulary=size("vocab_size", default=1),
        gated=getattr(config, "hidden_act", None) in ("silu", "swish") or "gemma" in config.model_type,
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        positions=0 if getattr(config, "rope_parameters", None) else size("max_position_embeddings", default=0),
        experts=experts,
        active_experts=min(size(*EXPERTS_PER_TOKEN, default=1), experts),
        expert_layer_share=sparse,
        first_expert_layer=min(with_experts, default=0),
        shared_mlp_width=(experts > 1) * (sparse * shared + (1 - sparse) * size("intermediate_size", default=0)),
        linear_layers=sum(linear),
        first_attention_layer=linear.index(False) if False in linear else 0,
        linear_key_width=key_head * size("linear_num_key_heads", default=0),
        linear_value_width=size("linear_value_head_dim", default=0) * size("linear_num_value_heads", default=0),
        linear_head_width=key_head,
        linear_taps=size("linear_conv_kernel_dim", default=0),
    )


def _expert_layers(config: Any, layers: int) -> list[int]:
    """Which of a mixture's layers have experts."""
    first, step = getattr(config, "first_k_dense_replace", 0) or 0, getattr(config, "decoder_sparse_step", 1) or 1
    dense = getattr(config, "mlp_only_layers", None) or ()
    return [layer for layer in range(first, layers) if layer not in dense and not (layer + 1) % step]


def embedding_rows(config: Any) -> int | None:
    """The rows of the input embedding. A few architectures read more tokens than they can write."""
    text = config.get_text_config()
    if (rows := getattr(text, "vocab_size", None)) is None:
        return None
    if text.model_type == "cpmant":
        return int(rows + text.prompt_types * text.prompt_length)
    return int(rows + {"mllama_text_model": 8, "moshi": 1}.get(text.model_type, 0))


def other_towers(config: Any) -> tuple[str, ...]:
    """The parts of a multimodal model besides its language model."""
    text = config.get_text_config()
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    if text is config:  # its other configs are of its own layers, unless they are named for a modality
        parts = {name: part for name, part in parts.items() if re.search("vision|image|audio|video", name)}
    return tuple(name.removesuffix("_config") for name, part in parts.items() if part is not None and part is not text)


def router_loss(config: Any) -> str | None:
    """The setting by which a config asks for an auxiliary loss on the routers of its experts, with its value."""
    settings = list(_flattened(config.to_dict()))
    switched_on = any(name == "output_router_logits" and value for name, value in settings)
    for name, value in settings:
        applies = switched_on or name == "aux_loss_alpha"  # DeepSeek's configs have no switch
        if applies and _ROUTER_LOSS.search(name) and type(value) in (int, float) and value:
            return f"{name}: {value}"
    return None


def _flattened(settings: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from _flattened(value) if isinstance(value, Mapping) else [(str(name), value)]


def read_config(path: str, key: str = "model") -> Any:
    """transformers' config of the model at `path`, which for an adapter is the adapted model.

    `key` is where the path stands in the run's config, for errors.
    """
    return _read_configs(path, key)[0]


def _read_configs(path: str, key: str) -> tuple[Any, Any]:
    """The model's config, and that of the checkpoint which has its weights."""
    try:
        if (adapter := find_adapter(path)) is None:
            return (config := stored_config(path)), config
        from chatflow.models.adapted import adapted_model, base_config  # it imports torch

        return adapted_model(adapter).config, base_config(adapter)
    except Refused as error:
        raise Refused(f"{key}: {error}") from None


def read_model_info(path: str, key: str) -> ModelInfo:
    config, stored = _read_configs(path, key)
    architectures = config.architectures or []
    encoder = any(name.endswith("ForMaskedLM") for name in architectures) or config.is_encoder_decoder
    text = config.get_text_config()
    shape, heads = shape_of(text), _size(text, "num_attention_heads", default=1)
    return ModelInfo(
        config.model_type,
        context_length(config),
        embedding_rows(config),
        tuple(label for _, label in sorted((config.id2label or {}).items())),
        is_causal=causal_class_name(config.model_type) is not None and not encoder,
        is_classifier=any(name.endswith("ForSequenceClassification") for name in architectures),
        shape=shape,
        layers=shape.layers,
        heads=heads,
        key_heads=_size(text, "num_key_value_heads", default=heads),
        obstacles=obstacles_of(config),
        architecture=(stored.architectures or [None])[0],
        custom_class=custom_class(stored),
        towers=other_towers(stored),
        router_loss=router_loss(config),
        quantization=quantization_of(stored),
        why_no_images=(no_images := why_no_images(stored)),
        tower=None if no_images else tower_shape(stored),
        stored_itemsize=2 if str(stored.dtype).endswith("float16") else 4,
    )
