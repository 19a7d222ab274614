"""The direct path of a weight sync: from a sender's device to the process that loads the weights, and only its part.

vLLM's process imports this module too, so it and what it imports need nothing but torch and psutil.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from chatflow.parallel.buckets import BUCKET_BYTES, Bucket, checksum
from chatflow.parallel.links import Link
from chatflow.parallel.parts import Parts, Shapes, cut, put_in_place
from chatflow.parallel.shared_buffer import Handle, can_share, finish_copies, share

_SWITCH = "CHATFLOW_DIRECT_SYNC"  # 0 on either end chooses the plain path
PLAIN_CHOSEN = f"{_SWITCH} is 0"
_MEETING_SECONDS = 60.0  # all members are ready by then, so one that takes longer has failed
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Offer:
    """What a sender tells its receivers before they connect."""

    address: tuple[str, int]
    name: str
    members: int
    seconds: float
    libraries: str
    shapes: Shapes | None  # None if each receiver holds a whole model
    buffer: Handle | None  # if the one receiver is on the sender's device

    def link(self, member: int, device: torch.device) -> Link:
        """Meets the other members. Beside a shared buffer, the link carries only notes."""
        meeting = min(self.seconds, _MEETING_SECONDS)
        link = Link(self.address, self.name, member, self.members, _CPU if self.buffer else device, meeting)
        link.broadcast(probe := torch.zeros(1, dtype=torch.uint8, device=link.device))  # NCCL connects only now
        finish_copies(probe)
        link.set_timeout(self.seconds)
        return link


@dataclass(frozen=True)
class Answer:
    """A receiver's reply at each stage of the set-up: the parts that it needs, or why it cannot go on."""

    parts: Parts = field(default_factory=dict)
    problem: str | None = None


class Receiver(Protocol):
    """The receiving end of the direct path, as a worker sees it. It may be in an engine's process."""

    def prepare(self, offer: Offer) -> Answer:
        """Does all of the set-up that needs no other member."""

    def connect(self, member: int) -> Answer:
        """Meets the other members, all of which are prepared."""

    def incoming(self) -> Iterable[tuple[str, Tensor]]:
        """Begins a sync. Gives the tensors that arrive in this process, which are none if an engine's takes them."""


def allows_direct(env: Mapping[str, str] = os.environ) -> bool:
    return env.get(_SWITCH) != "0"


def warn_of_fallback(sync: str, problem: str) -> None:
    if problem != PLAIN_CHOSEN:
        logging.getLogger("chatflow").warning(
            f"{sync} cannot take the direct path ({problem}). It takes the plain one, which is slower and gives the "
            f'same result. To choose that one without this warning, set {_SWITCH} to "0" in the env of the model.'
        )


def libraries(device: torch.device) -> str:
    """What both ends must have in common. Neither NCCL nor torch's handles and stores promise more."""
    release = ".".join(torch.__version__.split(".")[:2])
    nccl = f" with NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}" if device.type == "cuda" else ""
    return f"torch {release}{nccl}"


def check_libraries(senders: str, device: torch.device) -> None:
    if (own := libraries(device)) != senders:
        raise ValueError(f"the sender has {senders}, and the receiver {own}")


def attempt(stage: Callable[[], Parts | None]) -> Answer:
    """Runs a stage of the set-up. No error in it is fatal, since the sync can take the plain path."""
    try:
        return Answer(stage() or {})
    except Exception as error:  # torch, CUDA and an engine's loaders each raise their own kinds
        return Answer(problem=f"{type(error).__name__}: {error}".strip().splitlines()[0])


class DirectSender:
    """The sending end for one route, whose receivers all need the same parts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffer: Tensor | None = None
        self._parts: Parts = {}
        self._is_checking = True  # until one whole sync has arrived intact

    def offer(
        self, address: tuple[str, int], name: str, members: int, seconds: float, shapes: Shapes | None, shared: bool
    ) -> Offer:
        handle = None
        if shared and can_share(self._device):
            self._buffer, handle = share(BUCKET_BYTES, self._device)
        self._offer = Offer(address, name, members, seconds, libraries(self._device), shapes, handle)
        return self._offer

    def connect(self, answers: Sequence[Answer]) -> None:
        if all(answer.parts == answers[0].parts for answer in answers):
            self._parts = answers[0].parts
        self._link = self._offer.link(0, self._device)

    @property
    def staging(self) -> Tensor | None:
        """The shared buffer, if a bucket may be filled right in it. A checked one may have to be sent again."""
        return None if self._parts or self._is_checking else self._buffer

    def send(self, bucket: Bucket) -> bool:
        """Whether the bucket arrived intact. If not, no receiver has used it, and none expects another on this path."""
        pieces, data = cut(bucket, self._parts)
        if not pieces:
            return True
        self._link.send_note((pieces, len(data), self._is_checking))
        if self._buffer is None:
            self._link.broadcast(data)
        else:
            self._hand_over(data, self._buffer)
        if not self._is_checking:
            return True
        self._link.send_note(is_intact := set(self._link.replies()) == {checksum(data)})
        return is_intact

    def end_sync(self) -> None:
        self._link.send_note(None)
        self._is_checking = False

    def _hand_over(self, data: Tensor, buffer: Tensor) -> None:
        for chunk in data.split(len(buffer)):
            buffer[: len(chunk)] = chunk
            finish_copies(buffer)
            self._link.send_note("filled")
            self._link.replies()  # the receiver has copied it out


class DirectReceiver:
    """The `Receiver` in the process that loads the weights. `find_parts` says what its rank needs of them."""

    def __init__(self, device: torch.device, find_parts: Callable[[Shapes], Parts] | None = None) -> None:
        self._device, self._find_parts = device, find_parts
        self._is_broken = False

    def prepare(self, offer: Offer) -> Answer:
        self._offer = offer
        return attempt(self._prepare)

    def _prepare(self) -> Parts | None:
        offer = self._offer
        check_libraries(offer.libraries, self._device)
        self._buffer = offer.buffer.open() if offer.buffer else None
        return self._find_parts(offer.shapes) if offer.shapes and self._find_parts else None

    def connect(self, member: int) -> Answer:
        def connect() -> None:
            self._link = self._offer.link(member, self._device)

        return attempt(connect)

    def incoming(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors, up to any damaged bucket. Each stays valid: vLLM keeps it until its whole layer has come."""
        while not self._is_broken and (note := self._link.receive_note()) is not None:
            pieces, size, is_checking = note
            data = torch.empty(size, dtype=torch.uint8, device=self._device)
            if self._buffer is None:
                self._link.broadcast(data)
            else:
                self._take_over(data, self._buffer)
            if is_checking:
                self._link.reply(checksum(data))
                self._is_broken = not self._link.receive_note()
            if not self._is_broken:
                yield from put_in_place(pieces, data)

    def _take_over(self, data: Tensor, buffer: Tensor) -> None:
        for chunk in data.split(len(buffer)):
            self._link.receive_note()
            chunk.copy_(buffer[: len(chunk)])
            finish_copies(buffer)
            self._link.reply("emptied")
