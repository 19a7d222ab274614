"""How the ranks of one model find each other and form a torch.distributed world."""

import functools
import ipaddress
import os
import socket
import sys
from dataclasses import dataclass, replace
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, TCPStore  # the public names have no types

from chatflow.parallel.mesh import Axis, Mesh

_GLOO_INTERFACE, _NCCL_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


@dataclass(frozen=True)
class Rendezvous:
    """Rank 0's listening socket. It is never released between choosing the port and using it."""

    address: tuple[str, int]
    store: TCPStore

    @classmethod
    def open(cls, host: str, size: int, timeout_seconds: float) -> "Rendezvous":
        # Left to itself, a TCPStore listens on every interface.
        listener = socket.create_server((host, 0), family=_family(host))
        port = listener.getsockname()[1]
        store = TCPStore(
            host,
            port,
            size,
            is_master=True,
            timeout=timedelta(seconds=timeout_seconds),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return cls((host, port), store)


def join(
    address: tuple[str, int],
    rank: int,
    size: int,
    *,
    device: torch.device,
    timeout_seconds: float,
    rendezvous: Rendezvous | None = None,
    tp: int = 1,
    pp: int = 1,
    cp: int = 1,
    ep: int = 1,
) -> Mesh:
    """Makes this process one of `size` ranks, and waits for the others. Rank 0 passes what it opened."""
    if size % (ep * pp * cp * tp):
        split = f"tp {tp} × pp {pp}" + f" × cp {cp}" * (cp > 1) + f", in groups of ep {ep}" * (ep > 1)
        raise ValueError(f"{size} ranks are no whole number of replicas of {split}")
    host, port = address
    if size == 1:
        # NCCL chooses its interface once in a process, and this one may yet sync weights with another node.
        return replace(_alone(device, reached_from=host), on_loopback=_is_loopback(host))
    timeout = timedelta(seconds=timeout_seconds)
    choose_interface(host)
    store = rendezvous.store if rendezvous else TCPStore(host, port, size, timeout=timeout)
    device = _select(device)
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
    mesh = _lay_out(device, rank, torch.arange(size).view(-1, ep, pp, cp, tp), timeout)
    mesh.barrier()
    return replace(mesh, on_loopback=_is_loopback(host))


def _lay_out(device: torch.device, rank: int, grid: torch.Tensor, timeout: timedelta) -> Mesh:
    """Makes the groups of a [dp / ep, ep, pp, cp, tp] grid of ranks. Every rank takes part in making every group."""

    @functools.cache
    def group(ranks: tuple[int, ...], backend: str | None) -> dist.ProcessGroup | None:
        if len(ranks) == grid.numel() and backend is None:
            return None
        made: dist.ProcessGroup = dist.new_group(ranks, timeout, backend)
        return made

    def axis(lines: torch.Tensor, backend: str | None = None, *, even_alone: bool = False) -> Axis:
        own = Axis((rank,))
        for ranks in map(tuple, lines.tolist() if even_alone or lines.shape[-1] > 1 else ()):
            made = group(ranks, backend)
            if rank in ranks:
                own = Axis(ranks, ranks.index(rank), made)
        return own

    def along(*dimensions: int) -> torch.Tensor:
        """[lines, ranks]: the ranks that differ only in these dimensions."""
        last = tuple(range(-len(dimensions), 0))
        return grid.movedim(dimensions, last).flatten(last[0]).flatten(0, -2)

    outer, ep, pp, cp, tp = range(grid.ndim)
    return Mesh(
        device,
        rank,
        grid.numel(),
        side=axis(along(outer, ep), "gloo").group,
        data=axis(along(outer, ep)),
        tensor=axis(along(tp)),
        pipeline=axis(along(pp)),
        ends=axis(along(pp)[:, sorted({0, grid.shape[pp] - 1})]),
        replica=axis(along(pp, cp, tp)),
        replica_cpu=axis(along(pp, cp, tp), "gloo"),
        context=axis(along(cp)),
        model=axis(along(pp, tp)),
        model_cpu=axis(along(pp, tp), "gloo"),
        copies=axis(along(outer, ep, cp), even_alone=True),  # DeepSpeed wants a group
        expert=axis(along(ep)),
        expert_data=axis(along(outer, cp), even_alone=True),
    )


def local_mesh(device: torch.device) -> Mesh:
    """A mesh of one rank. Any number of them can share a process, together or in turn."""
    return _alone(device, reached_from="127.0.0.1")


def _alone(device: torch.device, reached_from: str) -> Mesh:
    """DeepSpeed needs a world even where nothing is sent. On gloo it would take a GPU's tensors through the host."""
    device = _select(device)
    if dist.is_initialized():
        return Mesh(device)
    # This may be the user's own process, so its environment and its tracebacks, which torch would prefix with a
    # rank, are put back.
    excepthook, interfaces = sys.excepthook, {name: os.environ.get(name) for name in (_GLOO_INTERFACE, _NCCL_INTERFACE)}
    try:
        if on_gpu := device.type == "cuda":
            choose_interface(reached_from)
        os.environ[_GLOO_INTERFACE] = _interface("127.0.0.1") or "lo"
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=HashStore(),
            rank=0,
            world_size=1,
            device_id=device if on_gpu else None,  # so that NCCL starts now, on the interface chosen here
        )
    finally:
        sys.excepthook = excepthook
        for name, interface in interfaces.items():
            if interface is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = interface
    return Mesh(device)


def default_device() -> torch.device:
    """The first visible GPU (a worker sees only its own), or else the CPU."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _select(device: torch.device) -> torch.device:
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    return device


def choose_interface(host: str) -> None:
    """Has gloo listen where `host` can reach it. By itself it goes by the hostname, which often is wrong."""
    if (interface := _interface(_own_address(host))) is None:
        return
    if _is_loopback(host):
        os.environ[_GLOO_INTERFACE] = os.environ[_NCCL_INTERFACE] = interface
    else:
        os.environ.setdefault(_GLOO_INTERFACE, interface)


def _own_address(host: str) -> str:
    """This machine's address on the way to `host`."""
    with socket.socket(_family(host), socket.SOCK_DGRAM) as route:
        route.connect((host, 1))  # sends nothing: it only looks up the route
        return str(route.getsockname()[0])


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(_own_address(host)).is_loopback


def _interface(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if any(a.address == address for a in held)), None)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
