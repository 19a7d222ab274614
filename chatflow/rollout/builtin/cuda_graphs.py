"""Decode steps with static shapes, which a GPU replays as CUDA graphs instead of launching each kernel from Python."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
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
    """Records work on a GPU as graphs, which share their memory because only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _recording_stream(device), None

    def record(self, work: Callable[[], Tensor], is_new: bool) -> tuple[Callable[[], None], Tensor]:
        """What replays `work` on the tensors that it read, and the tensor that then has its result."""
        with self._on_own_stream():
            if is_new:
                # A wait for the GPU would break off the recording, which CUDA does not always recover from.
                with _waiting_is_an_error():
                    work()  # also compiles its kernels, and gives cuBLAS a workspace for this stream
            if self._pool is None:
                torch.cuda.empty_cache()  # while recording, torch cannot free its cache to make room
            graph: Any = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog has a thread too
            try:
                output = work()
            finally:
                graph.capture_end()
        self._pool, self._owner = graph.pool(), graph  # a pool lasts only as long as one of its graphs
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


@cache
def _recording_stream(device: torch.device) -> Any:
    """One for the process, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _waiting_is_an_error() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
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

    They hold the addresses of the weights and of the cache, so they last only as long as those stay in place.
    """

    def __init__(
        self, run: Callable[[PassInputs], Tensor], kv_cache: KVCache, table_width: int, checked_sizes: set[int]
    ) -> None:
        """`run` is a forward pass that reads only its inputs. Rows that pad a step write to the cache's last block.

        A size is compared with the eager path once for a model, and is then added to `checked_sizes`.
        """
        self._checked_sizes, device = checked_sizes, kv_cache.layers[0][0].device
        self._run, self._block_size, self.table_width, self._device = run, kv_cache.block_size, table_width, device
        self._padding = Span([0], 0, 1, array("i", [kv_cache.blocks - 1]))
        self._recorder = CudaRecorder(device)
        self._graphs: dict[int, _Graph] = {}

    def decode(self, spans: Sequence[Span]) -> Tensor | None:
        """The rows' hidden states, which the next call overwrites. None if a new graph fails its self-check."""
        size = graphed_rows(len(spans))
        layout = self._padded(spans, size)
        if size not in self._graphs and not self._record(layout, len(spans)):
            return None
        return self._replay(self._graphs[size], layout)[: len(spans)]

    def _padded(self, spans: Sequence[Span], size: int) -> PassLayout:
        return PassLayout([*spans, *[self._padding] * (size - len(spans))], self._block_size, self.table_width)

    def _replay(self, graph: _Graph, layout: PassLayout) -> Tensor:
        graph.buffer.copy_(layout.buffer(), non_blocking=True)
        graph.replay()
        return graph.states

    def _record(self, layout: PassLayout, rows: int) -> bool:
        """Records a step of padding alone and tries it on real rows, which finds any input that it has frozen."""
        size = len(layout.sizes)
        is_new = size not in self._checked_sizes
        self._checked_sizes.add(size)

        def recorded() -> list[Tensor]:
            buffer = self._padded([], size).buffer().to(self._device)
            replay, states = self._recorder.record(lambda: self._run(layout.inputs(buffer)), is_new)
            self._graphs[size] = _Graph(buffer, replay, states)
            return [self._replay(self._graphs[size], layout)[:rows]] if is_new else []

        def eager() -> list[Tensor]:
            return [self._run(layout.inputs(layout.buffer().to(self._device)))[:rows]] if is_new else []

        return passes_self_check("The CUDA graph of a decode step", recorded, eager, tolerance=1e-2)
