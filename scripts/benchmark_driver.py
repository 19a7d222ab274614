"""Times the driver's own work on a PPO-shaped step, by the number of ranks and of chunks. The ranks are simulated.

The driver, the scheduler, the Ray executor, `ray.wait` and `ray.get` are real. A stand-in builds the ranks' answers in
this process, and has one Ray actor send them back. The time of that is left out, and so is Ray's own cost of
submitting an actor call, which is printed apart. Times are the CPU's, on the driver's thread.
"""

import argparse
import time
from collections import deque
from statistics import median
from types import SimpleNamespace
from unittest.mock import patch

import ray

from chatflow.config.schema import Config
from chatflow.data.batch import Batch
from chatflow.flow.graph import BATCH, Graph, Node, Ref
from chatflow.job.recovery import POLL_SECONDS
from chatflow.records.groups import GroupId
from chatflow.records.header import Header, MetricSum
from chatflow.runtime.driver import Driver
from chatflow.runtime.lowered_budgets import LoweredBudgets
from chatflow.runtime.messages import Program
from chatflow.runtime.ray.embedded import embedded
from chatflow.runtime.ray.executor import RayExecutor
from chatflow.runtime.ray.group import ActorGroup
from chatflow.runtime.ray.wire import pack_output, unpack_request
from chatflow.schedule.placement import place

SAMPLES = 4  # of a prompt. Each task gives each rank one prompt
MODELS = ("actor", "ref", "critic", "reward")
WAVES, WAVE_SECONDS = 100, 0.002  # where the ranks do not answer together


def ppo_nodes():
    def call(name, *inputs, **more):
        return Node(name, "call", *name.split("."), args=tuple(map(Ref, inputs)), scope="row", **more)

    scoring = ["ref.logprobs", "critic.values", "reward.score"]
    return [
        Node(BATCH, "source"),
        call("actor.generate", BATCH),
        *(call(name, "actor.generate") for name in scoring),
        Node("gae", "op", args=tuple(map(Ref, scoring)), scope="row"),
        *(call(name, "actor.generate", "gae", writes=True) for name in ("actor.train", "critic.train")),
    ]


def answer_to(pickled, *fetched):
    request, _ = unpack_request(pickled, fetched)
    ids = tuple(row for rows in request.mini_batches for row in rows)
    tokens, metrics = (), {name: MetricSum(1.0, len(ids)) for name in ("loss", "entropy", "length")}
    if request.task.node == "actor.generate":
        ids = tuple((*row, index) for row in ids for index in range(SAMPLES))
        tokens = (500,) * len(ids)
    return pack_output(Header(ids, tokens, metrics), None)


@ray.remote(num_cpus=0, enable_task_events=False)
class Echo:
    def call(self, answers, pause):
        time.sleep(pause)
        return answers if len(answers) > 1 else answers[0]


class StandIns:
    """All the ranks of a run, which answer each call in so many `waves`."""

    def __init__(self, echo, waves):
        self.echo, self.waves = echo, waves
        self.seconds, self.tasks = 0.0, 0
        self.payload, self.answers = ray.put(None), deque()
        start = SimpleNamespace(remote=lambda *_: ray.put(None))
        run = SimpleNamespace(remote=lambda *_: (self.answers.popleft(), self.payload))
        self.rank = SimpleNamespace(listen=start, start=start, load=start, run=run)

    def prepare(self, arguments):
        """Sets the answers to a call on their way, given each rank's arguments."""
        started = time.thread_time()
        answers, size = [answer_to(*each) for each in arguments], max(len(arguments) // self.waves, 1)
        for first in range(0, len(answers), size):
            wave = answers[first : first + size]
            refs = self.echo.call.options(num_returns=len(wave)).remote(wave, WAVE_SECONDS * (self.waves > 1))
            self.answers += refs if len(wave) > 1 else [refs]
        self.tasks += len(arguments) > 1
        self.seconds += time.thread_time() - started


def time_steps(echo, ranks, chunks, waves, steps):
    """The driver's median seconds in a step, and the number of the step's tasks that run on all ranks."""
    models = {name: {"role": "policy", "path": "-"} for name in MODELS}
    config = Config(steps=steps, output_dir="-", data={"train": "-"}, models=models, schedule={"chunks": chunks})
    nodes, placement = ppo_nodes(), place(config, map(GroupId, MODELS), ranks)
    graph, stand_ins, real_send = Graph(nodes), StandIns(echo, waves), ActorGroup._send
    prompts = Batch([(index,) for index in range(ranks * chunks)], {"prompt": ["x" * 400] * ranks * chunks})

    def send(group, task, method, arguments):
        stand_ins.prepare(arguments)
        real_send(group, task, method, arguments)

    with patch.multiple(ActorGroup, _spawn=lambda *_: stand_ins.rank, _send=send):
        executor = RayExecutor(Program(config, graph.nodes, int), b"", placement, None, LoweredBudgets(config))
        for group_id in placement.worker_groups:
            executor.replace(group_id)
        while executor.busy:
            executor.wait(POLL_SECONDS)
        driver, times = Driver(graph, executor, config.schedule, None), []
        for step in range(1, steps + 1):
            started = time.thread_time() - stand_ins.seconds
            driver.admit(step, nodes, {BATCH: prompts}, {})
            while driver.has_work(step):
                driver.advance(POLL_SECONDS)
            driver.take(step)
            times.append(time.thread_time() - stand_ins.seconds - started)
    return median(times), stand_ins.tasks // steps


def submit_seconds(echo, calls=200):
    started = time.thread_time()
    refs = [echo.call.remote([None], 0) for _ in range(calls)]
    seconds = time.thread_time() - started
    ray.get(refs)
    return seconds / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[102, 1024], help="each is run with one chunk")
    parser.add_argument("--chunks", type=int, nargs="*", default=[8, 64], help="each is run with 8 ranks")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    cases = [(ranks, 1, waves) for waves in (1, WAVES) for ranks in args.ranks]
    cases += [(8, chunks, 1) for chunks in args.chunks]
    with embedded(num_cpus=1):
        echo = Echo.remote()
        print("ranks  chunks  waves  ms a step  ms a task")
        for ranks, chunks, waves in cases:
            step, tasks = time_steps(echo, ranks, chunks, waves, args.steps)
            print(f"{ranks:5}  {chunks:6}  {waves:5}  {1e3 * step:9.1f}  {1e3 * step / tasks:9.2f}", flush=True)
        print(f"Ray takes {1e3 * submit_seconds(echo):.2f} ms more to submit each rank's call.")


if __name__ == "__main__":
    main()
