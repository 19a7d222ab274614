"""Times the built-in sampler against `model.generate`, and optionally vLLM, on the chat workload.

    python scripts/benchmark_sampler.py [--rounds 3] [--vllm-python PATH]

vLLM needs an environment of its own, so it runs in a child of that interpreter.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer
from workloads import chat_prompts

Engine = Callable[[int, int], int]
"""Samples the workload, given a seed and the most new tokens, and returns the completion tokens."""

DEVICE, DTYPE = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
VLLM_SETTINGS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def local_engines(path: str, prompts: list[list[int]], samples: int, end: int) -> dict[str, Engine]:
    import numpy as np

    from chatflow.models.language import LanguageModel
    from chatflow.rollout.builtin.engine import BuiltinEngine
    from chatflow.rollout.request import SampleRequest, SamplingParams

    model = LanguageModel.load(path, device=torch.device(DEVICE), dtype=getattr(torch, DTYPE))
    rows = [prompt for prompt in prompts for _ in range(samples)]
    width = max(map(len, rows))

    def builtin(seed: int, new_tokens: int) -> int:
        requests = [SampleRequest(np.array(prompt), (seed, i)) for i, prompt in enumerate(rows)]
        params = SamplingParams(new_tokens, 1.0, stop_ids=(end,))
        return sum(len(done.tokens) for done in BuiltinEngine(model, 32768, 2048).sample(requests, params))

    def generate(seed: int, new_tokens: int) -> int:
        torch.manual_seed(seed)
        output = model.model.generate(
            input_ids=torch.tensor([[end] * (width - len(row)) + row for row in rows], device=DEVICE),
            attention_mask=torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=DEVICE),
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            max_new_tokens=new_tokens,
            eos_token_id=end,
            pad_token_id=end,
        )
        return sum(ids.index(end) + 1 if end in ids else len(ids) for ids in output[:, width:].tolist())

    return {"built-in": builtin, "model.generate": generate}


def vllm_engine(path: str, prompts: list[list[int]], samples: int, end: int) -> dict[str, Engine]:
    from vllm import LLM, SamplingParams

    llm = LLM(path, dtype=DTYPE, enforce_eager=DEVICE == "cpu", max_model_len=1024, generation_config="vllm")

    def sample(seed: int, new_tokens: int) -> int:
        llm.reset_prefix_cache()  # as it must be after each update of the weights
        params = SamplingParams(n=samples, max_tokens=new_tokens, stop_token_ids=[end], seed=seed, logprobs=0)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    return {"vLLM": sample}


def measure(engines: dict[str, Engine], rounds: int, new_tokens: int) -> dict[str, Any]:
    """Each engine's (tokens, seconds) by round. They take turns, so that drift affects them alike."""
    for engine in engines.values():
        engine(0, 2)
    results: dict[str, list[tuple[int, float]]] = {name: [] for name in engines}
    for seed in range(rounds):
        for name, engine in engines.items():
            start = time.perf_counter()
            results[name].append((engine(seed, new_tokens), time.perf_counter() - start))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm-python", metavar="PATH", help="the interpreter of an environment with vLLM")
    parser.add_argument("--vllm-results", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = tokenizer.apply_chat_template(chat_prompts(args.prompts), add_generation_prompt=True)["input_ids"]
    workload = (args.model, prompts, args.samples, tokenizer.eos_token_id)
    if args.vllm_results:
        args.vllm_results.write_text(json.dumps(measure(vllm_engine(*workload), args.rounds, args.new_tokens)))
        return
    results = measure(local_engines(*workload), args.rounds, args.new_tokens)
    if args.vllm_python:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "results.json")
            command = [args.vllm_python, __file__, *sys.argv[1:], "--vllm-results", str(file)]
            subprocess.run(command, env=VLLM_SETTINGS | dict(os.environ), stdout=sys.stderr, check=True)
            results |= json.loads(file.read_text())

    print(f"{args.model}, {DTYPE} on {DEVICE}, {torch.get_num_threads()} threads, medians of {args.rounds}")
    print(f"{'engine':16}{'seconds':>9}{'tokens':>9}{'tokens/s':>10}{'built-in is':>13}")
    rates = {name: statistics.median(n / seconds for n, seconds in runs) for name, runs in results.items()}
    for name, runs in results.items():
        tokens, seconds = (statistics.median(column) for column in zip(*runs, strict=True))
        print(f"{name:16}{seconds:9.2f}{tokens:9.0f}{rates[name]:10.1f}{rates['built-in'] / rates[name]:12.2f}×")


if __name__ == "__main__":
    main()
