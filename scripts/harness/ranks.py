"""Runs a function on several ranks on the loopback, without Ray: on gloo, or with `device="cuda"` on NCCL.

    def total(mesh, value):          # at the top level of a module
        return mesh.sum([value])

    assert run_ranks(total, 2, 1.5) == [[3.0], [3.0]]

Ranks on CPUs are forked from a server that has paid for the imports once. Ranks on GPUs are new processes, since
CUDA does not survive a fork and DeepSpeed chooses its device as it is imported. Each sees one GPU, as on Ray.
What they return should be on the CPU.
"""

import faulthandler
import gc
import itertools
import multiprocessing
import os
import pickle
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait

# DeepSpeed imports these only in `deepspeed.initialize`, which under ZeRO costs each rank a second.
DEEPSPEED_LAZY_IMPORTS = ["deepspeed.runtime.zero.muon.muon_optimizer", "deepspeed.module_inject.auto_ep_layer"]
PRELOADED = [
    "torch",
    "deepspeed",
    *DEEPSPEED_LAZY_IMPORTS,
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "chatflow.parallel.rendezvous",
    "chatflow.training.deepspeed.backend",
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.qwen3.modeling_qwen3",
    "transformers.models.mistral.modeling_mistral",
    "chatflow.models.language",
    "chatflow.models.scoring",
    "chatflow.rollout.builtin.engine",
    "scripts.harness.driven_roles",
    "peft",
    "pytest",
]


class RankFailed(AssertionError):
    """A rank raised, died or hung."""


def needs_gpus(count):
    """The marks of a test that runs so many ranks on GPUs."""
    import pytest
    import torch

    return [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")]


def run_ranks(function, size, *args, **kwargs):
    """Each rank's `function(mesh, *args, **kwargs)`, in rank order."""
    return run_groups(function, [size], *args, **kwargs)[0]


def run_groups(function, sizes, *args, timeout=None, tp=1, pp=1, cp=1, ep=1, device="cpu", one_gpu=False, **kwargs):
    """The same in several worlds that start at once: for each of `sizes`, its ranks' results.

    `function` and the degrees may be lists, with one for each world. With `one_gpu`, all ranks see the same GPU.
    """
    if device == "cpu":
        context, gpus = multiprocessing.get_context("forkserver"), itertools.repeat(None)
        context.set_forkserver_preload(PRELOADED)
        os.environ["DS_ACCELERATOR"] = "cpu"  # read when the server imports DeepSpeed
    else:
        context, visible = multiprocessing.get_context("spawn"), os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = iter(visible.split(",")) if visible else map(str, itertools.count())
        gpus = itertools.repeat(next(gpus)) if one_gpu else gpus
    timeout = timeout or (120 if device == "cpu" else 300)  # a new process has its imports to do
    functions, *degrees = (
        each if isinstance(each, list) else [each] * len(sizes) for each in (function, tp, pp, cp, ep)
    )
    ranks, processes = {}, []
    try:
        for group, size in enumerate(sizes):
            layout = {key: each[group] for key, each in zip(("tp", "pp", "cp", "ep"), degrees, strict=True)}
            call = pickle.dumps((functions[group], args, kwargs, layout))
            for rank in range(size):
                ours, theirs = context.Pipe()
                place = (theirs, rank, size, next(gpus), timeout, call)
                process = context.Process(target=_serve, args=place, daemon=True)
                process.start()
                processes.append(process)
                theirs.close()
                ranks[ours] = (group, rank)
        results = _collect(ranks, timeout)
        for pipe in ranks:
            pipe.close()
        for process in processes:
            process.join(5)  # a killed process would leave its semaphores behind
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        for pipe in ranks:
            pipe.close()
    return [[results[group, rank] for rank in range(size)] for group, size in enumerate(sizes)]


def as_if_large(whole_elements=64):
    """Has this rank's ZeRO-3 engines treat a tiny model as they would a large one.

    By default DeepSpeed never releases a weight of under 100,000 elements, which hides a missing gather.
    """
    import deepspeed

    initialize = deepspeed.initialize

    def with_small_limits(*, config, **arguments):
        config["zero_optimization"] |= {
            "stage3_param_persistence_threshold": whole_elements,
            "stage3_max_reuse_distance": 4 * whole_elements,
            "stage3_prefetch_bucket_size": 16 * whole_elements,
            "reduce_bucket_size": 64 * whole_elements,
        }
        return initialize(config=config, **arguments)

    deepspeed.initialize = with_small_limits


def _collect(ranks, timeout):
    deadline = time.monotonic() + timeout
    results = {}
    while waiting := [pipe for pipe, place in ranks.items() if place not in results]:
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            names = ", ".join(f"rank {ranks[pipe][1]} of group {ranks[pipe][0]}" for pipe in waiting)
            raise RankFailed(f"no result within {timeout} s from {names}")
        for pipe in ready:
            group, rank = ranks[pipe]
            try:
                kind, value = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                raise RankFailed(f"rank {rank} of group {group} died") from None
            if kind == "error":
                raise RankFailed(f"rank {rank} of group {group} raised:\n{value}")
            if kind == "result":
                results[group, rank] = value
            else:
                for peer in (peer for peer, place in ranks.items() if place[0] == group):
                    peer.send(value)
    return results


def _serve(pipe, rank, size, gpu, timeout, call):
    if gpu is not None:  # before torch or DeepSpeed is imported
        os.environ.update(CUDA_VISIBLE_DEVICES=gpu, DS_ACCELERATOR="cuda")
    elif sys.platform == "linux":
        # Gloo's network thread would preempt the thread that holds its lock, and then spin until it gets that lock.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.disable()  # a full collection walks all that was preloaded, and each engine's start brings one on
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.9 * timeout)  # shows where a rank hangs
    try:
        import torch

        from chatflow.parallel.rendezvous import Rendezvous, join

        torch.set_num_threads(1)
        function, args, kwargs, layout = pickle.loads(call)
        rendezvous = Rendezvous.open("127.0.0.1", size, timeout) if rank == 0 else None
        if rendezvous:
            pipe.send_bytes(pickle.dumps(("address", rendezvous.address)))
        device = torch.device("cpu" if gpu is None else "cuda")
        mesh = join(pipe.recv(), rank, size, device=device, timeout_seconds=timeout, rendezvous=rendezvous, **layout)
        # Plain pickle copies tensors, where a pipe's own would share memory with a process about to end.
        reply = pickle.dumps(("result", function(mesh, *args, **kwargs)))
    except BaseException:
        reply = pickle.dumps(("error", traceback.format_exc()))
    pipe.send_bytes(reply)
    pipe.poll(None)  # leaving before the pipe closes would fail a peer that is still in a collective
