"""Counts the floating-point operations that an update needs."""

from scripts.gpu_trial.run_records import Rows
from scripts.gpu_trial.workloads import Workload


def training_flops(workload: Workload, rows: Rows) -> float:
    """Each prompt counts once, and the head only for completions. Padding, recomputing and adapters do not count."""
    shape = workload.shape
    width, layers = shape["hidden_size"], shape["num_hidden_layers"]
    key_width = width // shape["num_attention_heads"] * shape["num_key_value_heads"]
    layer_weights = width * (2 * width + 2 * key_width + 3 * shape["intermediate_size"])

    prompts = [len(prompt) for prompt in {tuple(row["prompt_ids"]) for row in rows}]
    completions = [(len(row["prompt_ids"]), len(row["completion_ids"])) for row in rows]
    sampled = sum(length for _, length in completions)
    products = layers * layer_weights * (sum(prompts) + sampled) + width * shape["vocab_size"] * sampled
    pairs = sum(length * (length + 1) / 2 for length in prompts)  # of a query and a key that it sees
    pairs += sum(length * (prompt + (length + 1) / 2) for prompt, length in completions)
    # A multiply-add is two operations. The backward pass costs two forward passes, or one for a frozen weight.
    return 2 * (2 if workload.lora_rank else 3) * products + 2 * 3 * layers * 2 * width * pairs
