"""Which of a model's config keys belong together, for the code that treats them alike."""

from typing import Any

NETWORK_ONLY = ("lora", "deepspeed", "functions", "train_vision")
"""The keys that only the built-in roles, and their subclasses, read."""

FROZEN: dict[str, Any] = {"optimizer": None, "lora": None, "deepspeed": {}, "activation_checkpointing": False}
"""The keys of training, with the values that they have in a frozen copy of a model."""

SPEED_ONLY = {"pool", "devices", "parallel", "calls", "offload", "deepspeed", "env"}
SPEED_ONLY |= {"micro_batch_tokens", "kv_cache_tokens", "activation_checkpointing"}
"""The keys that change a run's speed and not its result, and so may differ on a resume."""
