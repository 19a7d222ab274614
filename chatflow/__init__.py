"""chatflow: RLHF on Ray, from a traced compute_flow function."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chatflow.agents.command import Command
    from chatflow.cli.api import run
    from chatflow.envs.adapters.mcp import MCP
    from chatflow.envs.adapters.openenv import OpenEnv
    from chatflow.envs.env import Env
    from chatflow.envs.tools import Tool
    from chatflow.flow.call import log, stop
    from chatflow.flow.declare import loss, op
    from chatflow.flow.role import Role, method
    from chatflow.flow.statements import after, keep_groups, sync, when
    from chatflow.records.errors import Refused, RunFailed, SandboxFailed
    from chatflow.roles.critic import Critic
    from chatflow.roles.objective import Rows
    from chatflow.roles.policy import Policy
    from chatflow.roles.reward import Reward
    from chatflow.sandbox.sandbox import Sandbox

__all__ = [
    "MCP",
    "Command",
    "Critic",
    "Env",
    "OpenEnv",
    "Policy",
    "Refused",
    "Reward",
    "Role",
    "Rows",
    "RunFailed",
    "Sandbox",
    "SandboxFailed",
    "Tool",
    "after",
    "keep_groups",
    "log",
    "loss",
    "method",
    "op",
    "run",
    "stop",
    "sync",
    "when",
]

# Imported on first use, so that `chatflow --help` and a worker's start pay for nothing they do not need.
_HOMES = {
    "chatflow.agents.command": ["Command"],
    "chatflow.cli.api": ["run"],
    "chatflow.flow.call": ["log", "stop"],
    "chatflow.flow.declare": ["loss", "op"],
    "chatflow.flow.role": ["Role", "method"],
    "chatflow.flow.statements": ["after", "keep_groups", "sync", "when"],
    "chatflow.records.errors": ["Refused", "RunFailed", "SandboxFailed"],
    "chatflow.roles.critic": ["Critic"],
    "chatflow.roles.objective": ["Rows"],
    "chatflow.roles.policy": ["Policy"],
    "chatflow.roles.reward": ["Reward"],
    "chatflow.envs.adapters.mcp": ["MCP"],
    "chatflow.envs.adapters.openenv": ["OpenEnv"],
    "chatflow.sandbox.sandbox": ["Sandbox"],
    "chatflow.envs.env": ["Env"],
    "chatflow.envs.tools": ["Tool"],
}


def __getattr__(name: str) -> Any:
    if name in ("losses", "ops"):
        return import_module(f"chatflow.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module 'chatflow' has no attribute {name!r}")
