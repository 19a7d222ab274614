"""The transports of a weight sync between two worker groups: inside one process, or over links.

Each route has two paths. The direct one (`parallel/direct.py`) brings a rank only its part, into the process that
loads it. The plain one broadcasts whole tensors to the workers. It also carries the notes that set up the direct one,
and takes over if that fails, from the very bucket that arrived damaged.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from chatflow.flow.call import show_progress
from chatflow.parallel.buckets import BUCKET_BYTES, Bucket, fill_buckets
from chatflow.parallel.direct import (
    PLAIN_CHOSEN,
    Answer,
    DirectSender,
    Offer,
    Receiver,
    allows_direct,
    attempt,
    warn_of_fallback,
)
from chatflow.parallel.links import Link, receive_tensors, send_bucket
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.parts import Shapes
from chatflow.records.groups import GroupId
from chatflow.roles.protocols import NamedWeights, WeightSync
from chatflow.schedule.routes import Route


class Outgoing(Protocol):
    """A sending rank's end of a weight sync."""

    def send(self, role: WeightSync) -> None:
        """Sends the role's `sync_state` and `named_weights`. Every rank calls this: gathering a weight takes all."""


class Incoming(Protocol):
    """A receiving rank's end of a weight sync."""

    def receive(self, receiver: Callable[[], Receiver]) -> tuple[Mapping[str, Any], NamedWeights]:
        """The state, and the weights for `load_weights`. `receiver` makes the role's end of a direct path."""


class InProcessTransport:
    """Both ends in an in-process run, which hands the sender's own stream to the receiver."""

    def send(self, role: WeightSync) -> None:
        self._sent = role.sync_state(), role.named_weights()

    def receive(self, receiver: Callable[[], Receiver]) -> tuple[Mapping[str, Any], NamedWeights]:
        return self._sent


@dataclass(frozen=True)
class Wiring:
    """The routes between two worker groups. `name` is new whenever a rank of either has been replaced."""

    name: str
    routes: Sequence[Route]
    seconds: float
    in_parts: bool = False  # whether several ranks of the receiver divide one copy of the model

    def link(self, route: Route, member: int, address: tuple[str, int], device: torch.device) -> Link:
        """The plain path of a route."""
        device = torch.device("cpu") if route.same_device else device
        return Link(address, self.name_of(route), member, 1 + len(route.receivers), device, self.seconds)

    def name_of(self, route: Route) -> str:
        return f"{self.name}/{route.receivers[0]}"


class _RouteSender:
    """The two paths of one route, at its sender. `LinkReceiver._set_up` is the other side of `offer` and `connect`."""

    def __init__(self, target: GroupId, wiring: Wiring, route: Route, address: tuple[str, int], mesh: Mesh) -> None:
        self._target, self._wiring, self._route, self._address = target, wiring, route, address
        self.link = wiring.link(route, 0, address, mesh.device)
        self._direct: DirectSender | None = DirectSender(mesh.device)

    def offer(self, shapes: Shapes | None) -> None:
        direct, route, wiring, offers = self._direct, self._route, self._wiring, list[Offer]()
        assert direct
        place = self._address, f"{wiring.name_of(route)}/direct", 1 + len(route.receivers), wiring.seconds
        if allows_direct():
            self._agree([attempt(lambda: offers.append(direct.offer(*place, shapes, route.same_device)))])
        else:
            self._direct = None
        self.link.send_note(offers[0] if offers else None)

    def connect(self) -> None:
        if not (direct := self._direct):
            return
        self.link.send_note(self._agree(answers := self.link.replies()))
        if self._direct:
            self.link.send_note(self._agree([attempt(lambda: direct.connect(answers)), *self.link.replies()]))

    @property
    def staging(self) -> Tensor | None:
        return self._direct.staging if self._direct else None

    def send(self, bucket: Bucket) -> None:
        if self._direct and not self._direct.send(bucket):
            self._fall_back(f"the checksum of what arrived differs, in the bucket of {bucket.entries[0].name}")
        if not self._direct:
            send_bucket(self.link, bucket)

    def end_sync(self) -> None:
        if self._direct:
            self._direct.end_sync()
        self.link.send_note(None)

    def _agree(self, answers: Sequence[Answer]) -> bool:
        if problem := next((answer.problem for answer in answers if answer.problem), None):
            self._fall_back(problem)
        return problem is None

    def _fall_back(self, problem: str) -> None:
        self._direct = None
        warn_of_fallback(f"The weight sync to {self._target}", problem)


class LinkSender:
    """The `Outgoing` end between processes. A rank has any number of routes."""

    def __init__(self, routes: Sequence[_RouteSender], in_parts: bool) -> None:
        self._routes, self._in_parts = routes, in_parts
        self._is_set_up = False

    def send(self, role: WeightSync) -> None:
        if not self._is_set_up:
            self._set_up(role)
        weights = _showing_progress(role.named_weights())
        if not self._routes:
            for _ in weights:  # the ranks that do send need this one to gather each weight
                pass
            return
        for route in self._routes:
            route.link.send_note(role.sync_state())
        staging = self._routes[0].staging if len(self._routes) == 1 else None
        # Buckets end at the same weights on every route, since receivers may run a collective for each weight.
        for bucket in fill_buckets(weights, BUCKET_BYTES, staging):
            for route in self._routes:
                route.send(bucket)
        for route in self._routes:
            route.end_sync()

    def _set_up(self, role: WeightSync) -> None:
        weights = _showing_progress(role.named_weights()) if self._in_parts else ()
        shapes = {name: weight.shape for name, weight in weights}
        for route in self._routes:  # all at once, so that the ranks of a replica prepare together
            route.offer(shapes or None)
        for route in self._routes:
            route.connect()
        self._is_set_up = True


class LinkReceiver:
    """The `Incoming` end between processes. A rank is on one route."""

    def __init__(self, link: Link, member: int, device: torch.device) -> None:
        self._link, self._member, self._device = link, member, device
        self._direct: Receiver | None = None
        self._is_set_up = False

    def receive(self, receiver: Callable[[], Receiver]) -> tuple[Mapping[str, Any], NamedWeights]:
        if not self._is_set_up:
            self._direct, self._is_set_up = self._set_up(receiver()), True
        state, direct = self._link.receive_note(), self._direct.incoming() if self._direct else ()
        return state, _showing_progress(itertools.chain(direct, receive_tensors(self._link, self._device)))

    def _set_up(self, direct: Receiver) -> Receiver | None:
        link = self._link
        if (offer := link.receive_note()) is None:
            return None
        link.reply(direct.prepare(offer) if allows_direct() else Answer(problem=PLAIN_CHOSEN))
        if not link.receive_note():
            return None
        link.reply(direct.connect(self._member))
        return direct if link.receive_note() else None


class Connections:
    """One rank's ends of its syncs. They stay open, and stay checked, for as long as their wiring keeps its name."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._senders: dict[GroupId, tuple[str, LinkSender]] = {}
        self._receivers: dict[GroupId, tuple[str, LinkReceiver]] = {}

    def to(self, target: GroupId, wiring: Wiring, address: tuple[str, int]) -> Outgoing:
        if target not in self._senders or self._senders[target][0] != wiring.name:
            own = [route for route in wiring.routes if route.sender == self._mesh.rank]
            routes = [_RouteSender(target, wiring, route, address, self._mesh) for route in own]
            self._senders[target] = wiring.name, LinkSender(routes, wiring.in_parts)
        return self._senders[target][1]

    def coming_from(self, source: GroupId, wiring: Wiring, address: tuple[str, int]) -> Incoming:
        if source not in self._receivers or self._receivers[source][0] != wiring.name:
            rank, device = self._mesh.rank, self._mesh.device
            (route,) = (route for route in wiring.routes if rank in route.receivers)
            member = 1 + route.receivers.index(rank)
            link = wiring.link(route, member, address, device)
            self._receivers[source] = wiring.name, LinkReceiver(link, member, device)
        return self._receivers[source][1]


def _showing_progress(weights: NamedWeights) -> Iterator[tuple[str, Tensor]]:
    for pair in weights:
        show_progress()
        yield pair
