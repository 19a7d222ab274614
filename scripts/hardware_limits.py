"""What the machine allows, for benchmark.py: its best rates of arithmetic and of reading, and a decode step's time.

python scripts/hardware_limits.py   # prints the rate of each kernel for matrix products
"""

import itertools
import platform
import re
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from grpo_workloads import SAMPLES
from transformers import AutoTokenizer

from chatflow.kernels.cpu_matmul import has_onednn
from chatflow.models.language import LanguageModel
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.builtin.prepacked import prepacked_linear
from chatflow.rollout.request import SampleRequest, SamplingParams
from chatflow.runtime.allocator import keep_freed_memory

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # as in training


def processor():
    if ON_GPU:
        return torch.cuda.get_device_name()
    description = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", description.read_text() if description.exists() else "", re.M))
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # a virtual machine's name for it often leaves out the generation
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def shortest_seconds(works, rounds=12):
    """Of each piece of work. They take turns, because a machine's speed drifts."""
    seconds = dict.fromkeys(works, float("inf"))
    for _, (name, work) in itertools.product(range(rounds), works.items()):
        begin = now()
        work()
        seconds[name] = min(seconds[name], now() - begin)
    return seconds


def matrix_rates():
    """FLOP/s of a large product by each kernel that the device has."""
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, device=DEVICE, dtype=DTYPE)
    kernels = {"torch's BLAS": lambda: matrix @ matrix}
    if not ON_GPU and has_onednn():
        linear, packed = torch.ops.mkldnn._linear_pointwise, torch.ops.mkldnn._reorder_linear_weight(matrix, size)
        kernels["oneDNN"] = lambda: linear(matrix, matrix, None, "none", [], "")
        kernels["oneDNN, prepacked"] = lambda: linear(matrix, packed, None, "none", [], "")
    return {name: 2 * size**3 / seconds for name, seconds in shortest_seconds(kernels).items()}


@torch.no_grad()
def decode_rates(rows):
    """FLOP/s of a product with as few rows as a decode step has, and more weights than a CPU's cache holds."""
    linear, inputs = torch.nn.Linear(768, 2**16, bias=False), torch.randn(rows, 768)
    layers = {"torch's BLAS": linear, "the sampling engine's kernel": prepacked_linear([linear], rows)}
    times = shortest_seconds({name: partial(layer, inputs) for name, layer in layers.items()})
    return {name: 2 * rows * linear.weight.numel() / seconds for name, seconds in times.items()}


def by_kernel(rates):
    return "; ".join(f"{rate / 1e9:,.0f} by {kernel}" for kernel, rate in rates.items())


def describe(rates):
    return f"{processor()}\nGFLOP/s of a large product: {by_kernel(rates)}"


def read_bandwidth():
    """Bytes a second, over more memory than a cache holds."""
    numbers = torch.ones(2**14, 2**14, device=DEVICE)
    works = {"all": numbers.sum, "rows": lambda: numbers.sum(1)}
    return numbers.nbytes / min(shortest_seconds(works, 6).values())


def decode_seconds(workload):
    """The median time of a decode step with all of a step's rows, in the built-in engine in this process."""
    keep_freed_memory()  # as a worker does
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    prompts = [
        tokenizer.encode(prompt)
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        for prompt in workload.prompts(1)
    ]
    requests = [SampleRequest(np.array(prompt), (row,)) for prompt in prompts for row in range(SAMPLES)]
    model, stamps = LanguageModel.load(workload.model, device=DEVICE, dtype=DTYPE), []
    engine = BuiltinEngine(model, 2**16, 2**12, lambda: stamps.append(now()))
    engine.sample(requests, SamplingParams(workload.new_tokens, 1.0))  # without stop tokens, so no row leaves
    return median(np.diff(stamps))


if __name__ == "__main__":
    print(describe(matrix_rates()))
    if not ON_GPU and has_onednn():
        keep_freed_memory()  # as a worker does
        for rows in (16, 32):
            print(f"GFLOP/s with {rows} rows: {by_kernel(decode_rates(rows))}")
