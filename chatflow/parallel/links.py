"""Streams named tensors in buckets between ranks of two different torch.distributed worlds."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from chatflow.parallel.buckets import BUCKET_BYTES, Bucket, fill_buckets
from chatflow.parallel.rendezvous import choose_interface

__all__ = ["BUCKET_BYTES", "Link", "receive_tensors", "send_tensors"]

_c10d: Any = torch.distributed  # its types leave out the backends' own methods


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
    """Broadcasts the named tensors on each link."""
    if not links:
        for _ in pairs:  # producing a tensor is a collective, for which the ranks that do send need this one
            pass
        return
    for bucket in fill_buckets(pairs, bucket_bytes):
        for link in links:
            link.send_note((bucket.entries, len(bucket.data)))
            link.broadcast(bucket.data.to(link.device))
    for link in links:
        link.send_note(None)


def receive_tensors(link: Link, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """What `send_tensors` sent. The buffer is reused, so a tensor is valid only until the next is asked for."""
    buffer = torch.empty(0, dtype=torch.uint8)
    while (note := link.receive_note()) is not None:
        entries, size = note
        if size > len(buffer):
            del buffer
            buffer = torch.empty(max(size, BUCKET_BYTES), dtype=torch.uint8, device=link.device)
        link.broadcast(buffer[:size])
        for name, tensor in Bucket(entries, buffer[:size]).tensors():
            yield name, tensor.to(device)
