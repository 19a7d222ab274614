"""Divides a worker's variables between Ray's `runtime_env` and the worker itself.

Ray writes a `runtime_env` to its logs, shows it on its dashboard and puts it on command lines. So a variable that
holds a secret travels as an argument, and the worker sets it before it imports torch or the user's code.
"""

from collections.abc import Mapping

import ray

from chatflow.config.scrubbing import scrub

_READ_BEFORE_PYTHON_RUNS = ("LD_", "GLIBC_", "MALLOC_", "PYTHON")
# Any `runtime_env` gets a worker a new process, in which no library has read the variables yet.
_NEW_PROCESS = {"CHATFLOW_SETS_VARIABLES": "1"}


def divide_variables(env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables for `runtime_env`, and the secret ones. Those that a Ray job sets itself are in neither."""
    of_job = ray.get_runtime_context().runtime_env.get("env_vars", {})
    own = {name: value for name, value in env.items() if name not in of_job}
    secret = {
        name: value
        for name, value in own.items()
        if scrub(value) != value and not name.startswith(_READ_BEFORE_PYTHON_RUNS)
    }
    public = {name: value for name, value in own.items() if name not in secret}
    return public | (_NEW_PROCESS if secret else {}), secret
