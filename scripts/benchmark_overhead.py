"""Times the built-in PPO flow on Ray with stand-in roles that do nothing, which leaves chatflow's own cost."""

import contextlib
import io
import tempfile
import time
from pathlib import Path
from statistics import median

import ray

import chatflow as cf
from chatflow.runtime.cores import usable_cores
from chatflow.runtime.ray.embedded import embedded

PROMPTS, TOKENS, STEPS, ROUNDS = 32, 16, 200, 3


class StandIn(cf.Role):
    def setup(self):
        import torch

        self.zeros = torch.zeros(TOKENS)

    @cf.method
    def generate(self, batch, n=1):
        return {"logprobs": [self.zeros] * len(batch)}

    @cf.method
    def logprobs(self, seqs):
        return [self.zeros] * len(seqs)

    values = logprobs

    @cf.method
    def score(self, seqs):
        return [0.0] * len(seqs)

    @cf.method(writes=True)
    def train(self, loss, seqs, **inputs):
        pass

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@ray.remote(num_cpus=0, enable_task_events=False)
class Echo:
    def call(self):
        pass


def bare_call_seconds():
    """Ray's own round trip, to five actors in turn."""
    actors, times = [Echo.remote() for _ in range(5)], []
    for actor in actors * STEPS:
        start = time.perf_counter()
        ray.get(actor.call.remote())
        times.append(time.perf_counter() - start)
    return median(times)


def step_seconds():
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        Path(scratch, "prompts.jsonl").write_text('{"prompt": "x"}\n' * PROMPTS)
        model = {"role": f"{__file__}:StandIn", "pool": "main"}
        config = {
            "compute_flow": "ppo",
            "steps": STEPS,
            "output_dir": f"{scratch}/run",
            "data": {"train": f"{scratch}/prompts.jsonl", "prompts_per_step": PROMPTS},
            "models": dict.fromkeys(("actor", "critic", "ref", "reward"), model),
            "checkpoint": {"every": None},
        }
        return median(row["step_seconds"] for row in cf.run(config))


def main():
    with embedded(num_cpus=usable_cores()):
        rounds = [(1e3 * step_seconds(), 1e3 * bare_call_seconds()) for _ in range(ROUNDS)]
    steps, calls = zip(*rounds, strict=True)
    print(f"a PPO step of {PROMPTS} rows costs {median(steps):.1f} ms, and a bare actor call {median(calls):.2f} ms")
    print(
        f"by round, each a median of {STEPS} steps:", ", ".join(f"{step:.1f} and {call:.2f}" for step, call in rounds)
    )


if __name__ == "__main__":
    main()
