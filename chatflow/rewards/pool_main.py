"""The program that starts a process of a reward function's pool, under its keepers.

python pool_main.py OWNER_PID DESCRIPTOR IMPORT_PATH
"""

import json
import sys


def main(owner: int, descriptor: int, import_path: list[str]) -> None:
    sys.path[:] = import_path
    from chatflow.keeper import fork_under_keepers

    fork_under_keepers(owner, descriptor)  # they close it, so that the owner sees the connection end with the process
    from chatflow.rewards.pool_process import serve

    serve(descriptor)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]))
