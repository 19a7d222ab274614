"""The built-in engine's GPU path on any device, with stand-ins for the attention kernel and for CUDA's graphs."""

import warnings
import weakref
from contextlib import contextmanager

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from chatflow.rollout.builtin import cuda_graphs, kernel_attention, model_runner, paged

READS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal")
"""The operations that make the host wait for a value on the device."""


def plain_kernel(tables, query, keys, values, options):
    """`kernel_attention` in plain torch. Like the kernel, it reads the layout from the device alone."""
    size, device = keys.shape[2], query.device
    tokens = torch.arange(query.shape[2], device=device)
    span = (tokens[:, None] >= tables.query_starts[1:]).sum(1)
    position = (tables.lengths[span] - tables.query_starts[span + 1] + tokens)[:, None]
    prompt, index = tables.prompt_lengths[span, None], torch.arange(tables.blocks.shape[1] * size, device=device)
    gap = -prompt % size
    behind = position - torch.where(index < prompt, index, index - gap)
    seen = ((index < prompt) | (index >= prompt + gap)) & (behind >= 0) & (behind < (options.window or 2**30))
    key, value = (cached[tables.blocks.long()].transpose(1, 2).flatten(2, 3).float()[span] for cached in (keys, values))
    scores = query[0].transpose(0, 1).float().unflatten(1, (keys.shape[1], -1)) @ key.mT * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    mixed = torch.where(seen[:, None, None], scores, -torch.inf).softmax(-1) @ value
    return mixed.flatten(1, 2).to(query.dtype)[None]


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it replays operations on the tensors that they first had, and runs no Python between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in READS:
            raise RuntimeError("called a synchronizing operation")
        output = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, output))
        return output

    def replay(self):
        for operation, args, kwargs, output in self.calls:
            for kept, new in zip(*map(pytree.tree_leaves, (output, operation(*args, **kwargs))), strict=True):
                if kept is not None and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


class TapeRecorder:
    def __init__(self, device):
        pass

    def release_pool(self):
        pass

    def record(self, work, is_new):
        with Tape() as tape:
            output = work()
        return tape.replay, output


class FakeCuda:
    """The part of `torch.cuda` that `CudaRecorder` calls, with torch 2.13's rules for streams, pools and workspaces."""

    def __init__(self, patch):
        self.current, self.workspaces, self.sync_mode = self.Stream(torch.device("cpu")), {}, 0
        self.graphs = weakref.WeakSet()
        for name in ("Stream", "stream", "current_stream", "CUDAGraph", "get_sync_debug_mode", "set_sync_debug_mode"):
            patch.setattr(torch.cuda, name, getattr(self, name))

    class Stream:
        def __init__(self, device):
            self.device = device

        def wait_stream(self, other):
            pass

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def current_stream(self, device):
        return self.current

    def get_sync_debug_mode(self):
        return self.sync_mode

    def set_sync_debug_mode(self, mode):
        if mode == "error":
            warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=1)
        self.sync_mode = mode

    def CUDAGraph(self):
        return FakeGraph(self)


class FakeGraph:
    def __init__(self, cuda):
        self.cuda, self.tape = cuda, Tape()

    def capture_begin(self, pool, capture_error_mode):
        assert pool is None or any(graph.own_pool is pool for graph in self.cuda.graphs), "the pool is gone"
        self.own_pool, self.stream = pool or object(), self.cuda.current
        self.workspace = self.cuda.workspaces.setdefault(self.stream, object())
        self.cuda.graphs.add(self)
        self.tape.__enter__()

    def capture_end(self):
        self.tape.__exit__(None, None, None)

    def pool(self):
        return self.own_pool

    def replay(self):
        assert self.cuda.workspaces.get(self.stream) is self.workspace, "the cuBLAS workspace was freed"
        self.tape.replay()

    def __del__(self):
        self.cuda.workspaces.pop(self.stream, None)


def simulate_gpu(patch, kernel=plain_kernel, recorder=TapeRecorder):
    """`patch` is a `MonkeyPatch`. A `kernel` of None leaves Triton's."""
    for module in (model_runner, paged):
        patch.setattr(module, "has_kernels", lambda device: True)
    for module in (model_runner, kernel_attention) if kernel else ():
        patch.setattr(module, "kernel_attention", kernel)
    patch.setattr(kernel_attention, "_check", kernel_attention.cache(kernel_attention._check.__wrapped__))
    patch.setattr(cuda_graphs, "CudaRecorder", recorder)
    patch.setattr(paged, "small_batch_forwards", lambda model, rows: {})
