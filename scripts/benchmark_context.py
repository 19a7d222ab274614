"""Measures a rank's activation memory on one long row, with and without context parallelism.

    python -m scripts.benchmark_context [--tokens 4096] [--cp 2]

The figure is the most bytes that the tensors made in one forward and backward pass hold at once, on the rank that
needs most. It counts the buffers of the exchanges, and leaves out the weights and their summed gradients.
"""

import argparse
import tempfile
import weakref

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from chatflow.models.language import LanguageModel
from chatflow.models.rows import TokenRow
from chatflow.parallel.sharding import Sharding
from scripts.harness.families import save_family
from scripts.harness.ranks import run_ranks

SIZES = {"hidden_size": 128, "head_dim": 16, "intermediate_size": 384, "num_attention_heads": 8, "vocab_size": 2048}
MODELS = {
    "Llama, 8 key-value heads": ("llama", {"num_key_value_heads": 8}),
    "Llama, 1 key-value head": ("llama", {"num_key_value_heads": 1}),
    "Llama, 9 heads on 3": ("llama", {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3}),
    "Mistral, a window of 1024": ("mistral", {"sliding_window": 1024}),
    "Qwen3-MoE": ("qwen3_moe", {"moe_intermediate_size": 192}),
}


class PeakBytes(TorchDispatchMode):
    """Counts the memory of every tensor that an operation makes, for as long as it lives."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        result = operation(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self._live and storage.device.type != "meta":
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.peak = max(self.peak, sum(self._live.copy().values()))
        return result


def activation_bytes(mesh, path, tokens, checkpointing):
    """The second half of the row is scored."""
    network = LanguageModel.load(path, device=mesh.device, dtype=torch.float32, activation_checkpointing=checkpointing)
    Sharding(network, mesh)
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    row = TokenRow(np.random.default_rng(0).integers(256, size=tokens), np.arange(tokens) >= tokens // 2)
    with PeakBytes() as counter:
        network([row], 1.0, "grad").sum().backward()
    return counter.peak


def each_case(mesh, cases, tokens):
    return [activation_bytes(mesh, path, tokens, checkpointing) for path, checkpointing in cases]


def peaks(cases, tokens, cp):
    """For each pair of a model's path and whether it recomputes its layers, the peak of the rank that needs most."""
    return np.max(run_ranks(each_case, cp, cases, tokens, cp=cp, timeout=900), axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--cp", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = {}
        for index, (name, (family, sizes)) in enumerate(MODELS.items()):
            path = save_family(f"{folder}/{index}", family, max_position_embeddings=options.tokens, **SIZES | sizes)
            cases |= {f"{name} | {'yes' if recomputed else 'no'}": (path, recomputed) for recomputed in (False, True)}
        whole, shared = (peaks(list(cases.values()), options.tokens, cp) / 1e6 for cp in (1, options.cp))
    print(f"| Model | Activation checkpointing | cp 1, MB | cp {options.cp}, MB | Share |\n|---|---|---|---|---|")
    for name, alone, each in zip(cases, whole, shared, strict=True):
        print(f"| {name} | {alone:.1f} | {each:.1f} | {each / alone:.1%} |")


if __name__ == "__main__":
    main()
