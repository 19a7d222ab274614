"""Times the sandbox from its start to its end, for a program that does nothing.

python -m scripts.benchmark_sandbox [RUNS]
"""

import statistics
import subprocess
import sys
import time

import chatflow as cf


def main(runs: int) -> None:
    started = time.perf_counter()
    sandbox = cf.Sandbox()
    print(f"The first cf.Sandbox() of a process, with its imports: {1000 * (time.perf_counter() - started):.0f} ms")
    cases = {
        "Sandbox.run('pass')": lambda: sandbox.run("pass").ok,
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
