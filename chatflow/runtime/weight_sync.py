"""The transports of a weight sync between two worker groups: inside one process, or by broadcast."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from chatflow.flow.call import show_progress
from chatflow.parallel.links import Link, receive_tensors, send_tensors
from chatflow.parallel.mesh import Mesh
from chatflow.records.groups import GroupId
from chatflow.roles.protocols import NamedWeights
from chatflow.schedule.routes import Route


class WeightTransport(Protocol):
    """One rank's end of a weight sync. It carries a role's `sync_state` and its `named_weights`."""

    def send(self, state: Mapping[str, Any], weights: NamedWeights) -> None:
        """Every rank of the sender calls this, and all of `weights` must be drawn: gathering one takes every rank."""

    def receive(self) -> tuple[Mapping[str, Any], NamedWeights]:
        """Every rank of the receiver calls this, and gets all the weights."""


class InProcessTransport:
    """The transport of an in-process run, which hands the sender's own stream to the receiver."""

    def send(self, state: Mapping[str, Any], weights: NamedWeights) -> None:
        self._sent = state, weights

    def receive(self) -> tuple[Mapping[str, Any], NamedWeights]:
        return self._sent


class BroadcastTransport:
    """The transport that broadcasts buckets over gloo or NCCL. A sender has any number of links, and a receiver one."""

    def __init__(self, links: Sequence[Link], device: torch.device) -> None:
        self._links, self._device = links, device

    def send(self, state: Mapping[str, Any], weights: NamedWeights) -> None:
        for link in self._links:
            link.send_note(state)
        send_tensors(self._links, _showing_progress(weights))

    def receive(self) -> tuple[Mapping[str, Any], NamedWeights]:
        (link,) = self._links
        return link.receive_note(), _showing_progress(receive_tensors(link, self._device))


@dataclass(frozen=True)
class Wiring:
    """The routes between two worker groups. `name` is new whenever either has been replaced."""

    name: str
    routes: Sequence[Route]
    seconds: float


class Connections:
    """One rank's broadcast transports, which stay open from one sync to the next."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._open: dict[tuple[GroupId, bool], tuple[str, BroadcastTransport]] = {}  # by peer, and whether it sends

    def to(self, target: GroupId, wiring: Wiring, address: tuple[str, int]) -> WeightTransport:
        own = [(route, 0) for route in wiring.routes if route.sender == self._mesh.rank]
        return self._connect((target, True), wiring, address, own)

    def coming_from(self, source: GroupId, wiring: Wiring, address: tuple[str, int]) -> WeightTransport:
        rank = self._mesh.rank
        own = [(route, 1 + route.receivers.index(rank)) for route in wiring.routes if rank in route.receivers]
        return self._connect((source, False), wiring, address, own)

    def _connect(
        self, key: tuple[GroupId, bool], wiring: Wiring, address: tuple[str, int], members: Sequence[tuple[Route, int]]
    ) -> BroadcastTransport:
        """`members` has this rank's index in each route that it is on."""
        if key not in self._open or self._open[key][0] != wiring.name:
            links = [
                Link(
                    address,
                    f"{wiring.name}/{route.receivers[0]}",
                    member,
                    1 + len(route.receivers),
                    torch.device("cpu") if route.same_device else self._mesh.device,
                    wiring.seconds,
                )
                for route, member in members
            ]
            self._open[key] = wiring.name, BroadcastTransport(links, self._mesh.device)
        return self._open[key][1]


def _showing_progress(weights: NamedWeights) -> Iterator[tuple[str, Tensor]]:
    for pair in weights:
        show_progress()
        yield pair
