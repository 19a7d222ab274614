"""A Hugging Face network as one rank of a layout holds it."""

import math
from dataclasses import dataclass
from functools import cached_property

from chatflow.config.engines import EngineSpec
from chatflow.config.schema import ModelConfig
from chatflow.models.info import ModelInfo
from chatflow.planner.workload import RowShape, micro_batches
from chatflow.training.deepspeed.settings import running_stage


@dataclass(frozen=True, eq=False)
class NetworkShare:
    """One rank's share of a network under a layout. Its counts are those of the pipeline's heaviest stage."""

    model_info: ModelInfo
    settings: ModelConfig  # a rollout replica's has no optimizer
    on_gpu: bool
    is_policy: bool  # and so has a head over the vocabulary
    own_engine: EngineSpec | None  # if one holds these weights. The cost model takes it to be like vLLM
    dp: int
    tp: int
    pp: int
    zero: int
    cp: int = 1
    ep: int = 1

    @property
    def copies(self) -> int:
        """The ranks that sum a weight's gradient, and over which ZeRO shards it. For an expert, divide by `ep`."""
        return self.dp * self.cp

    @cached_property
    def itemsize(self) -> int:
        return 2 if self.settings.compute_dtype(self.on_gpu) == "bfloat16" else 4

    @cached_property
    def moments(self) -> int:
        """How many numbers the optimizer keeps for each trained weight."""
        return 2 if self.settings.optimizer and self.settings.optimizer.name == "adamw" else 0

    @cached_property
    def zero_stage(self) -> int:
        if not self.settings.optimizer:
            return 0
        return running_stage(self.zero, self.copies, self.itemsize == 4, self.settings.deepspeed)

    @cached_property
    def layers(self) -> int:
        return math.ceil(self.model_info.shape.layers / self.pp)

    @cached_property
    def table(self) -> float:
        """The weights of the embedding."""
        return self.model_info.shape.vocabulary * self.model_info.shape.width / self.tp

    @cached_property
    def head(self) -> float:
        return self.table if self.is_policy else 0

    @cached_property
    def parameters(self) -> int:
        """The weights of the whole model, as a checkpoint or a sync has it."""
        return self.model_info.shape.parameters(head=self.head > 0) + self.trained_tower

    @cached_property
    def trained_tower(self) -> int:
        """The weights of a vision tower that changes. Tensor parallelism leaves them whole."""
        return self.model_info.tower.parameters if self.model_info.tower and self.settings.train_vision else 0

    @cached_property
    def frozen_tower(self) -> int:
        """The weights of a frozen vision tower, which are whole on every rank."""
        return self.model_info.tower.parameters - self.trained_tower if self.model_info.tower else 0

    def patches(self, prompt_tokens: float) -> float:
        """The image patches that the vision tower encodes for so many tokens of prompts."""
        tower = self.model_info.tower
        return prompt_tokens * tower.prompt_share * tower.patches_per_token if tower else 0

    @cached_property
    def key_width(self) -> float:
        """The width of this rank's keys. It has a whole head even where tp exceeds the key-value heads."""
        return self.model_info.shape.key_width / min(self.tp, self.model_info.key_heads or self.tp)

    @cached_property
    def context_key_width(self) -> float:
        """The width of all keys that this rank sends to its context-parallel ranks. Each needs a whole head."""
        shape, ranks = self.model_info.shape, self.tp * self.cp
        return self.cp * shape.key_width / min(ranks, self.model_info.key_heads or ranks)

    def layer_weights(self, experts: int) -> float:
        """This rank's part of a layer with so many experts."""
        shape = self.model_info.shape
        repeated = shape.attention_share * (self.key_width - shape.key_width / self.tp)
        return shape.layer_weights(experts) / self.tp + 2 * shape.width * repeated

    @cached_property
    def own_experts(self) -> int:
        """The experts that this rank has of each layer. A dense model has one."""
        return self.model_info.shape.experts // self.ep

    @cached_property
    def weights(self) -> float:
        shape, layers = self.model_info.shape, self.layers * self.layer_weights(self.own_experts)
        if self.pp > 1:
            return layers + self.table
        tables = self.parameters - self.trained_tower - shape.layers * shape.layer_weights(shape.experts)
        return layers + tables / self.tp + self.trained_tower

    @cached_property
    def divided(self) -> float:
        """Those of the `trained` weights that belong to experts which `ep` divides."""
        if self.ep == 1 or self.settings.lora or not self.trained:
            return 0
        return self.layers * (self.layer_weights(self.own_experts) - self.layer_weights(0))

    @cached_property
    def trained_in_stage(self) -> float:
        """The `trained` weights with those of the other ranks' experts. Divided by `copies`, it is ZeRO's share."""
        return self.trained + self.divided * (self.ep - 1)

    @cached_property
    def trained(self) -> float:
        """The weights that have gradients. Adapters are taken to be on every linear layer."""
        shape, lora = self.model_info.shape, self.settings.lora
        if not self.settings.optimizer:
            return 0
        edges = 7 * shape.width + 2 * (shape.query_width + shape.key_width) + 3 * shape.mlp_width
        linear = 8 * shape.width + 2 * shape.linear_key_width + 3 * shape.linear_value_width + 3 * shape.mlp_width
        edges += round((1 - shape.attention_share) * (linear - edges))
        return self.layers * lora.rank * edges / self.tp if lora else self.weights

    @cached_property
    def cache_bytes(self) -> float:
        """One token's keys and values. vLLM is given as much for a hybrid's other layers, which holds their states."""
        share = 1 if self.own_engine else self.model_info.shape.attention_share
        return 2 * self.layers * share * self.key_width * self.itemsize

    @cached_property
    def state_bytes(self) -> float:
        """A hybrid's recurrent state, which each prompt and each row keeps while it is sampled."""
        shape = self.model_info.shape
        return shape.state_bytes(self.itemsize) * self.layers / shape.layers / self.tp

    @cached_property
    def state_tokens(self) -> int:
        """What a recurrent state counts for in `kv_cache_tokens`."""
        return self.model_info.shape.state_tokens(self.itemsize)

    def cached_row_tokens(self, rows: RowShape) -> float:
        """What a row of the usual length takes of `kv_cache_tokens`, with its share of its prompt."""
        return (rows.prompts.mean + self.state_tokens) / rows.siblings + rows.completions.mean + self.state_tokens

    @cached_property
    def repacks(self) -> bool:
        """Whether it samples from a second copy of its weights, as `rollout.builtin.cpu_layers` makes one."""
        return not (self.on_gpu or self.own_engine) and self.itemsize == 4 and self.tp == 1 and self.weights <= 2**31

    @cached_property
    def releases_weights(self) -> bool:
        """Whether its engine drops its weights before a sync. vLLM does for dense models of the usual families."""
        return self.own_engine is not None and self.model_info.shape.experts == 1

    def zero_offloads(self, part: str) -> bool:
        """Whether ZeRO keeps the `optimizer` or each `param` off the GPU."""
        zero = self.settings.deepspeed.get("zero_optimization", {})
        return self.on_gpu and zero.get(f"offload_{part}", {}).get("device") == "cpu"

    def passes(
        self, rows: RowShape, count: int, budget: int, together: int, *, most: bool = False
    ) -> tuple[int, float]:
        """The micro-batches of `count` rows and their tokens, at the usual lengths or at the `most`."""
        prompts, completions = rows.prompts, rows.completions
        prompt, completion = (prompts.most, completions.most) if most else (prompts.mean, completions.mean)
        if self.model_info.is_causal:
            fed = max(completion - 1, 0)  # a row's last token is not fed
            shared = micro_batches(count, rows.siblings, prompt, fed, budget, together, prompts.common)
            if not most:
                return shared
            # Sharing fits more rows into a pass, but prompts that were not sampled may lack the common prefix.
            apart = micro_batches(count, rows.siblings, prompt, fed, budget, together)
            return max(shared, apart, key=lambda each: each[1] / each[0])
        padded = (
            prompt + completion if most else prompts.longest_of(count / rows.siblings) + completions.longest_of(count)
        )
        return micro_batches(count, 1, 0, min(padded + 2, self.model_info.context or math.inf), budget, together)
