"""Times the sandbox from its start to its end, for a program that does nothing.

python -m scripts.benchmark_sandbox [RUNS]
"""

import statistics
import subprocess
import sys
import time

import chatflow as cf
from chatflow.rewards.code import CodeReward


def main(runs: int) -> None:
    sandbox = cf.Sandbox()
    reward, solution = CodeReward({}, "code"), "def add(a, b):\n    return a + b"
    cases = {
        "Sandbox.run('pass')": lambda: sandbox.run("pass").ok,
        "The code reward, with one assert": lambda: reward(solution, tests="assert add(1, 2) == 3")["score"] == 1,
        "python -c pass, without a sandbox": lambda: subprocess.call([sys.executable, "-c", "pass"]) == 0,
    }
    for name, case in cases.items():
        times = []
        for _ in range(runs):
            started = time.perf_counter()
            assert case()
            times.append(1000 * (time.perf_counter() - started))
        print(f"{name}: median {statistics.median(times):.0f} ms, longest of {runs} {max(times):.0f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)
