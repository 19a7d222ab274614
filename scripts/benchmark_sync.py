"""Times a weight sync of SmolLM2-135M between two processes, against a bare broadcast of as many bytes.

It uses the code and the allocator settings that two worker groups have, without Ray.
"""

import argparse
import ctypes
import multiprocessing
import os
import time
from pathlib import Path
from statistics import median

import torch

from chatflow.config.load import load_config
from chatflow.parallel.links import BUCKET_BYTES, Link
from chatflow.parallel.rendezvous import Rendezvous, default_device, local_mesh
from chatflow.records.groups import GroupId
from chatflow.runtime.allocator import TUNABLES
from chatflow.runtime.messages import Program
from chatflow.runtime.weight_sync import Connections, Wiring
from chatflow.runtime.worker import Worker
from chatflow.schedule.routes import Route
from chatflow.schedule.tasks import TaskId

MODEL, ROUNDS, CPU = "HuggingFaceTB/SmolLM2-135M-Instruct", 7, torch.device("cpu")


def memory(field):
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def member(index, address):
    torch.set_num_threads(1)
    data = {"train": str(Path(__file__).parent.parent / "configs/sentiment/train.jsonl")}
    models = {"model": {"role": "policy", "path": MODEL}}
    config = load_config({"steps": 1, "output_dir": "unused", "data": data, "models": models})
    worker = Worker(Program(config, {}, print), GroupId("model"), local_mesh(default_device()), lambda: None)
    connections, wiring = Connections(worker.role.mesh), Wiring("sync", [Route(0, (0,), same_device=True)], 60)
    sizes = [tensor.nbytes for _, tensor in worker.role.named_weights()]
    whole, bare = torch.ones(sum(sizes), dtype=torch.uint8), Link(address, "bare", index, 2, CPU, 60)

    def sync():
        if index:
            worker.receive_weights(connections.coming_from(GroupId("sender"), wiring, address), 1.0)
        else:
            worker.send_weights(connections.to(GroupId("receiver"), wiring, address))

    def timed(action):
        bare.broadcast(whole[:1])
        begin = time.perf_counter()
        worker.perform(TaskId(1, "sync"), action)
        return time.perf_counter() - begin

    ctypes.CDLL(None).malloc_trim(0)  # or a bucket could hide in what loading has freed
    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here
    before = memory("VmRSS")
    rounds = [(timed(sync), timed(lambda: bare.broadcast(whole))) for _ in range(ROUNDS)]
    extra, (ours, plain) = memory("VmHWM") - before, map(median, zip(*rounds, strict=True))
    print(
        f"{('sender', 'receiver')[index]}: {sum(sizes) / 2**20:.0f} MiB in {ours:.2f} s, bare {plain:.2f} s, "
        f"ratio {ours / plain:.2f}; extra memory {extra / 2**20:.0f} MiB, or {extra / BUCKET_BYTES:.2f} buckets"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--glibc-defaults", action="store_true", help="leave out the allocator settings")
    os.environ["GLIBC_TUNABLES"] = "" if parser.parse_args().glibc_defaults else TUNABLES
    rendezvous = Rendezvous.open("127.0.0.1", 1, 60)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(member, [(index, rendezvous.address) for index in range(2)], chunksize=1)
