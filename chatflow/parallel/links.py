"""Streams named tensors in buckets between ranks of two different torch.distributed worlds."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from chatflow.parallel.rendezvous import choose_interface

BUCKET_BYTES = 64 << 20  # a larger tensor travels alone
_ALIGNMENT = 64
_c10d: Any = torch.distributed  # its types leave out the backends' own methods
Entry = tuple[str, torch.Size, torch.dtype, int]  # a tensor's name, shape, type and offset in its bucket


class Link:
    """A broadcast group outside any world. Member 0 sends."""

    def __init__(
        self, address: tuple[str, int], name: str, member: int, size: int, device: torch.device, seconds: float
    ) -> None:
        timeout = timedelta(seconds=seconds)
        choose_interface(address[0])
        store = _c10d.PrefixStore(name, _c10d.TCPStore(*address, timeout=timeout, wait_for_workers=False))
        self.device = device
        self._host = _c10d.ProcessGroupGloo(_c10d.PrefixStore("host", store), member, size, timeout)
        self._bulk = self._host
        if device.type == "cuda":
            options = _c10d.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._bulk = _c10d.ProcessGroupNCCL(_c10d.PrefixStore("bulk", store), member, size, options)

    def broadcast(self, data: Tensor) -> None:
        self._bulk.broadcast(data, 0).wait()

    def send_note(self, note: Any) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(note)), dtype=torch.uint8)
        for message in (torch.tensor([len(data)]), data):
            self._host.broadcast(message, 0).wait()

    def receive_note(self) -> Any:
        self._host.broadcast(size := torch.tensor([0]), 0).wait()
        self._host.broadcast(data := torch.empty(int(size), dtype=torch.uint8), 0).wait()
        return pickle.loads(data.numpy().tobytes())


def send_tensors(links: Sequence[Link], pairs: Iterable[tuple[str, Tensor]], bucket_bytes: int = BUCKET_BYTES) -> None:
    """Draws all of `pairs`, also without links: a sender's peers need it to gather each tensor."""

    def flush(entries: list[Entry], data: Tensor) -> None:
        for link in links if entries else ():
            link.send_note((entries, len(data)))
            link.broadcast(data.to(link.device))

    bucket, entries, used = torch.empty(0, dtype=torch.uint8), list[Entry](), 0
    for name, tensor in pairs:
        if not links:
            continue
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        if len(data) > bucket_bytes:
            flush(entries, bucket[:used])
            flush([(name, tensor.shape, tensor.dtype, 0)], data)
            entries, used = [], 0
            continue
        if used + len(data) > bucket_bytes:
            flush(entries, bucket[:used])
            entries, used = [], 0
        if not len(bucket):
            bucket = data.new_empty(bucket_bytes)
        bucket[used : used + len(data)] = data
        entries.append((name, tensor.shape, tensor.dtype, used))
        used += len(data) + -len(data) % _ALIGNMENT
    flush(entries, bucket[:used])
    for link in links:
        link.send_note(None)


def receive_tensors(link: Link, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Each tensor is a view of a bucket that is used again, and holds until the next is drawn."""
    bucket = torch.empty(0, dtype=torch.uint8)
    while (note := link.receive_note()) is not None:
        entries, size = note
        if size > len(bucket):
            del bucket
            bucket = torch.empty(max(size, BUCKET_BYTES), dtype=torch.uint8, device=link.device)
        link.broadcast(bucket[:size])
        for name, shape, dtype, offset in entries:
            data = bucket[offset : offset + shape.numel() * dtype.itemsize]
            yield name, data.view(dtype).view(shape).to(device)
