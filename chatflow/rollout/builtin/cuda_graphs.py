"""Decode steps with static shapes, which a GPU replays as CUDA graphs instead of launching each kernel from Python."""

import warnings
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chatflow.kernels.self_check import passes_self_check
from chatflow.rollout.builtin.kv_cache import KVCache
from chatflow.rollout.builtin.layout import PassInputs, PassLayout, Span
from chatflow.rollout.builtin.scheduler import MOST_ROWS


def graphed_rows(rows: int) -> int:
    """The size of the graph that takes so many rows. Up to 128 a step mostly reads weights, so padding costs little."""
    return next(size for size in (8, 32, 64, 128, 192, 256, 384, 512, 768, MOST_ROWS) if size >= rows)


class CudaRecorder:
    """A recorder of CUDA graphs, which share their memory because only one runs at a time.

    Its stream is its own and lasts as long as the model. Graphs hold the address of their stream's cuBLAS workspace,
    which torch 2.11 never frees, and which torch 2.13 frees as soon as any graph of that stream is destroyed.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream: Any = torch.cuda.Stream(device)
        self.release_pool()

    def release_pool(self) -> None:
        """Call it when all earlier graphs have been dropped. None may outlive the others."""
        self._owner: Any = None  # a pool lasts only as long as one of its graphs

    def record(self, work: Callable[[], Tensor], is_new: bool) -> tuple[Callable[[], None], Tensor]:
        """What replays `work` on the tensors that it read, and the tensor that then has its result."""
        with self._on_own_stream():
            if is_new:
                # A wait for the GPU would break off the recording, which CUDA does not always recover from.
                with _waiting_is_an_error():
                    work()  # also compiles its kernels, and gives cuBLAS a workspace for this stream
            if self._owner is None:
                torch.cuda.empty_cache()  # while recording, torch cannot free its cache to make room
            graph: Any = torch.cuda.CUDAGraph()
            pool = None if self._owner is None else self._owner.pool()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog has a thread too
            try:
                output = work()
            finally:
                graph.capture_end()
        self._owner = graph
        return graph.replay, output

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """CUDA cannot record the default stream."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


@contextmanager
def _waiting_is_an_error() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _Graph(NamedTuple):
    """A recorded decode step, with the tensors that it reads and writes."""

    buffer: Tensor
    replay: Callable[[], None]
    states: Tensor


class DecodeGraphs:
    """A graph of the decode step for each of a few numbers of rows, each recorded when it is first needed.

    They hold the addresses of the weights and of the cache, so they must be dropped when either moves.
    """

    def __init__(self, run: Callable[[PassInputs], Tensor], device: torch.device) -> None:
        """`run` is a forward pass that reads only its inputs."""
        self._run, self._device, self._recorder = run, device, CudaRecorder(device)
        self._checked_sizes: set[int] = set()  # each is compared with the eager path once for a model
        self.drop()

    def drop(self) -> None:
        self._graphs: dict[int, _Graph] = {}
        self._table_width = 0
        self._recorder.release_pool()

    def decode(self, spans: Sequence[Span], kv_cache: KVCache) -> Tensor | None:
        """The rows' hidden states, which the next call overwrites. None if a new graph fails its self-check."""
        if (width := max(len(span.blocks) for span in spans)) > self._table_width:
            self.drop()
            # Wide enough that few calls ever outgrow it. The kernel reads only as much of a table as a row fills.
            self._table_width = min(max(4 * width, 512), kv_cache.blocks)
        size = graphed_rows(len(spans))
        layout = self._padded(spans, size, kv_cache)
        if size not in self._graphs and not self._record(self._padded([], size, kv_cache), layout, len(spans)):
            self.drop()
            return None
        return self._replay(self._graphs[size], layout)[: len(spans)]

    def _padded(self, spans: Sequence[Span], size: int, kv_cache: KVCache) -> PassLayout:
        """Rows that pad a step write to the cache's last block."""
        padding = Span([0], 0, 1, array("i", [kv_cache.blocks - 1]))
        return PassLayout([*spans, *[padding] * (size - len(spans))], kv_cache.block_size, self._table_width)

    def _replay(self, graph: _Graph, layout: PassLayout) -> Tensor:
        graph.buffer.copy_(layout.buffer(), non_blocking=True)
        graph.replay()
        return graph.states

    def _record(self, padding: PassLayout, layout: PassLayout, rows: int) -> bool:
        """Captures the graph on padding rows and checks it on real ones, to find an input captured as a constant."""
        size = len(layout.sizes)
        is_new = size not in self._checked_sizes

        def recorded() -> list[Tensor]:
            buffer = padding.buffer().to(self._device)
            replay, states = self._recorder.record(lambda: self._run(layout.inputs(buffer)), is_new)
            self._graphs[size] = _Graph(buffer, replay, states)
            return [self._replay(self._graphs[size], layout)[:rows]] if is_new else []

        def eager() -> list[Tensor]:
            return [self._run(layout.inputs(layout.buffer().to(self._device)))[:rows]] if is_new else []

        if passed := passes_self_check("The CUDA graph of a decode step", recorded, eager, tolerance=1e-2):
            self._checked_sizes.add(size)
        return passed
