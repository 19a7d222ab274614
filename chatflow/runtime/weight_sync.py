"""One rank's part in a weight sync between two actor groups."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from chatflow.parallel.links import Link, receive_tensors, send_tensors
from chatflow.runtime.worker import Worker
from chatflow.schedule.routes import Route


@dataclass(frozen=True)
class Wiring:
    """How two groups are joined. `name` is new whenever either has been replaced."""

    name: str
    routes: Sequence[Route]
    seconds: float


class Transfers:
    """Keeps a rank's links open from one sync to the next."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._role = worker, worker.role
        self._links: dict[str, tuple[str, list[Link]]] = {}  # by peer worker group

    def send(self, target: str, wiring: Wiring, address: tuple[str, int]) -> None:
        rank = self._role.mesh.rank
        links = self._connect(target, wiring, address, [(r, 0) for r in wiring.routes if r.sender == rank])
        for link in links:
            link.send_note(carried_state(self._role))
        send_tensors(links, self._ticking(self._role._weights()))

    def receive(self, source: str, wiring: Wiring, address: tuple[str, int], mix: float | None) -> None:
        rank = self._role.mesh.rank
        own = [(route, 1 + route.receivers.index(rank)) for route in wiring.routes if rank in route.receivers]
        (link,) = self._connect(f"from {source}", wiring, address, own)
        carried = link.receive_note()
        self._worker.take_weights(self._ticking(receive_tensors(link, self._role.mesh.device)), carried, mix)

    def _connect(
        self, peer: str, wiring: Wiring, address: tuple[str, int], memberships: Sequence[tuple[Route, int]]
    ) -> list[Link]:
        if peer not in self._links or self._links[peer][0] != wiring.name:
            links = [
                Link(
                    address,
                    f"{wiring.name}/{route.receivers[0]}",
                    member,
                    1 + len(route.receivers),
                    torch.device("cpu") if route.same_device else self._role.mesh.device,
                    wiring.seconds,
                )
                for route, member in memberships
            ]
            self._links[peer] = wiring.name, links
        return self._links[peer][1]

    def _ticking(self, pairs: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for pair in pairs:
            self._role.progress()
            yield pair


def carried_state(role: Any) -> dict[str, Any]:
    return {name: getattr(role, name) for name in role._carried}
