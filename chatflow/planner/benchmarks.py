"""Times one device on two made-up models, through the code that a run uses. A node's devices all do so at once."""

import gc
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from chatflow.kernels.cpu_matmul import FEW_ROWS
from chatflow.models.body import Body
from chatflow.models.head import Head
from chatflow.models.language import LanguageModel
from chatflow.models.rows import TokenRow
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.rendezvous import default_device, join
from chatflow.planner.devices import GB, LOOPBACK, Pace, Speeds
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.builtin.paged import PagedDecoder
from chatflow.rollout.request import SampleRequest, SamplingParams

_LAYERS, _EMPTY_LAYERS, _ROW, _NEW_TOKENS, _ROUNDS = 4, 16, 32, 6, 3
_NETWORK = 12.5 * GB  # a node's, which one node cannot measure


def measure(mesh: Mesh) -> Speeds:
    """A model without size gives a layer's overhead. Few and many tokens through a larger one give the rest."""
    on_gpu = mesh.device.type == "cuda"
    tiny, model = _model(mesh, _EMPTY_LAYERS, 64, 256), _model(mesh, _LAYERS, 4096 if on_gpu else 640, 24576)
    scale = 16 if on_gpu else 1
    weights = sum(weight.numel() for weight in model.parameters())
    masters = [torch.zeros(weights // 8, device=mesh.device, requires_grad=True) for _ in range(8)]
    for master in masters:
        master.grad = torch.full_like(master, 0.01)
    optimizer = torch.optim.AdamW(masters, fused=True)
    small, large, host = (torch.zeros(size) for size in (4096, 2**23, 2**23))
    small, large = small.to(mesh.device), large.to(mesh.device)
    timings: dict[Any, list[float]] = defaultdict(list)

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def clock(key: Any, work: Callable[[], object]) -> None:
        start = now()
        work()
        timings[key].append(now() - start)

    def decode(key: Any, which: LanguageModel, rows: int) -> None:
        requests = [SampleRequest(np.arange(8) + row // 4, (row,)) for row in range(rows)]
        stamps = [now()]
        engine = BuiltinEngine(which, 2**20, 2**14, lambda: stamps.append(now()))
        assert isinstance(engine.decoder, PagedDecoder)
        engine.decoder.runner.disable_graphs()  # the cost model knows which layouts have them, and what they save
        engine.sample(requests, SamplingParams(_NEW_TOKENS, 1.0))
        timings[key].append((stamps[-1] - stamps[1]) / (_NEW_TOKENS - 1))
        timings[key, "first"].append(stamps[1] - stamps[0])

    fewer = 2 * _ROW * scale if on_gpu else FEW_ROWS + _ROW  # so that both sizes take the kernel of a real pass
    tokens, rows = (_ROW, fewer, 12 * _ROW * scale), (4, 4 * scale, 32 * scale)
    gc.freeze()  # as a worker does
    for _ in range(1 + _ROUNDS):  # in rounds, so that a passing disturbance spoils one timing of each
        mesh.barrier()
        for case, which in enumerate((tiny, model, model)):
            clock(("forward", case), partial(_pass, which, tokens[case], False))
            clock(("train", case), partial(_pass, which, tokens[case], True))
            decode(("decode", case), which, rows[case])
        if mesh.size > 1 and not on_gpu:
            for key in ("together", "alone"):
                mesh.barrier()
                clock(key, partial(_pass, model, tokens[1], True) if key == "together" or not mesh.rank else list)
            mesh.barrier()
        clock("optimizer", optimizer.step)
        clock("host", partial(large.copy_, host))
        mesh.barrier()
        clock("latency", lambda: [mesh.data.all_reduce(small) for _ in range(20)])
        clock("link", partial(mesh.data.all_reduce, large))
    seconds = dict(zip(timings, mesh.max([statistics.median(times[1:]) for times in timings.values()]), strict=True))

    def pace(name: str, counts: tuple[int, ...]) -> Pace:
        empty, few, many = (seconds[name, case] for case in range(3))
        product = max(many - few, many / 10) / (counts[2] - counts[1])
        layer = empty / _EMPTY_LAYERS
        return Pace(layer, max(few - _LAYERS * layer - counts[1] * product, 0) / weights, product / weights)

    return Speeds(
        pace("forward", tokens),
        pace("train", tokens),
        pace("decode", rows),
        memory=28 * weights / seconds["optimizer"],  # AdamW reads four numbers and writes three
        link=2 * (1 - 1 / mesh.size) * large.nbytes / seconds["link"] or LOOPBACK,
        network=_NETWORK / mesh.size,
        host=large.nbytes / seconds["host"],
        latency=seconds["latency"] / 20 / max(np.log2(mesh.size), 1),
        repack=0 if on_gpu else max(seconds[("decode", 1), "first"] - seconds["decode", 1], 0) / weights,
        alone=max(seconds["together"] / seconds["alone"], 1.0) if "alone" in seconds else 1.0,
    )


def _model(mesh: Mesh, layers: int, width: int, vocabulary: int) -> LanguageModel:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    config = LlamaConfig(**sizes, vocab_size=vocabulary, num_hidden_layers=layers, tie_word_embeddings=True)
    on_gpu = mesh.device.type == "cuda"
    with mesh.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32).eval()
    return LanguageModel(model, Body(model.base_model, packed=True), Head().for_gpu() if on_gpu else Head())


def _pass(model: LanguageModel, tokens: int, backward: bool) -> None:
    rows = [TokenRow(np.arange(_ROW + 1) + row, np.arange(_ROW + 1) > 0) for row in range(tokens // _ROW)]
    with torch.set_grad_enabled(backward):
        logprobs = model(rows, 1.0)[0]
    if backward:
        logprobs.sum().backward()
        model.zero_grad()


if __name__ == "__main__":
    port, rank, size = map(int, sys.argv[1:])
    print(
        json.dumps(asdict(measure(join(("127.0.0.1", port), rank, size, device=default_device(), timeout_seconds=600))))
    )
