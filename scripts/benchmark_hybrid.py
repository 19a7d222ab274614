"""Times a chat-shaped GRPO step of a Gated DeltaNet hybrid on the packed path and on the padded path, in turns.

    python -m scripts.benchmark_hybrid [--rounds 3] [--model PATH]

A step samples 8 completions for each of 2 prompts, scores them as a reference would, and updates the weights with
AdamW. Without --model, the model is a random Qwen3.5 with the proportions of the released ones.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from chatflow import losses
from chatflow.config.schema import Config
from chatflow.data.batch import from_records, ids_of
from chatflow.flow.call import Call, running
from chatflow.flow.role import RankContext
from chatflow.parallel.rendezvous import default_device, local_mesh
from chatflow.roles.policy import Policy
from chatflow.runtime.allocator import keep_freed_memory
from scripts.harness.families import family_config
from scripts.harness.tiny import tiny_tokenizer
from scripts.workloads import chat_prompts

SIZES = {
    "vocab_size": 8192,
    "max_position_embeddings": 4096,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


def save_model(folder):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(family_config("qwen3_5_text", **SIZES)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def start_policy(path, new_tokens, packed):
    model = {"role": "policy", "path": path, "optimizer": {"lr": 1e-6}}
    sampling = {"max_new_tokens": new_tokens}
    config = Config(steps=99, output_dir="-", data={"train": "-"}, sampling=sampling, models={"actor": model})
    policy = Policy(RankContext("actor", config, local_mesh(default_device())))
    forced = nullcontext() if packed else patch("chatflow.models.probe.find_obstacle", return_value="it is compared")
    with forced, running(Call("setup", 0)):
        policy.setup()
    assert policy.model.network.packed == packed
    return policy


def timed_step(policy, step, prompts, samples):
    """The seconds of each call, and the sampled rows."""
    seconds = {}

    def call(method, *args, rows=(), **columns):
        start = time.perf_counter()
        with running(Call(method, step, False, (tuple(rows),), frozenset(columns))):
            result = getattr(policy, method)(*args, **columns)
        seconds[method] = time.perf_counter() - start
        return result

    records = [{"prompt": prompt, "prompt_index": index, "_epoch": 0} for index, prompt in enumerate(prompts)]
    seqs = call("generate", from_records([(index,) for index in range(len(prompts))], records), samples)
    old = call("logprobs", seqs)
    call("train", losses.clip, seqs, rows=ids_of(seqs), advantages=np.linspace(-1, 1, len(seqs)).tolist(), old=old)
    return seconds | {"step": sum(seconds.values())}, seqs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a hybrid's folder, or its name on the Hugging Face hub")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    keep_freed_memory()
    prompts = chat_prompts(args.prompts)
    if not args.model:  # the tiny tokenizer needs far more tokens, so a third of a text gives the usual length
        prompts = [[{**each, "content": each["content"][: len(each["content"]) // 3]}] for (each,) in prompts]
    times = {"padded": defaultdict(list), "packed": defaultdict(list)}
    with tempfile.TemporaryDirectory() as folder:
        path = args.model or save_model(Path(folder))
        policies = {name: start_policy(path, args.new_tokens, name == "packed") for name in times}
        for policy in policies.values():  # to warm up
            timed_step(policy, 1, prompts[:1], 2)
        for step in range(args.rounds):
            sampled = {}
            for name, policy in policies.items():
                seconds, sampled[name] = timed_step(policy, step + 2, prompts, args.samples)
                for call, value in seconds.items():
                    times[name][call].append(value)
            pairs = list(zip(sampled["padded"]["tokens"], sampled["packed"]["tokens"], strict=True))
            own = np.mean(sampled["packed"]["length"])
            prompt = np.mean([len(tokens) for _, tokens in pairs]) - own
            same = sum(np.array_equal(*pair) for pair in pairs)
            print(
                f"step {step + 1}: {prompt:.0f} + {own:.0f} tokens a row, {same} of {len(pairs)} rows the same on both"
            )

    print(f"{torch.get_num_threads()} threads, medians of {args.rounds} steps, in seconds")
    print(f"{'':10}{'padded':>9}{'packed':>9}{'speed':>9}")
    for call in times["packed"]:
        padded, packed = (statistics.median(each[call]) for each in times.values())
        print(f"{call:10}{padded:9.2f}{packed:9.2f}{padded / packed:8.2f}×")


if __name__ == "__main__":
    main()
