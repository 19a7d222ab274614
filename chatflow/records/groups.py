"""The identity of a worker group."""

from typing import NamedTuple


class GroupId(NamedTuple):
    """Names a worker group: a model's own ranks, a rollout replica of the model, or an op worker."""

    model: str
    """The model's key under `models`. An op worker, which has no model, has a name of its own here."""
    method: str = ""
    """For a rollout replica, the one method that it serves from a frozen copy of the weights."""

    @classmethod
    def op_worker(cls, index: int) -> "GroupId":
        return cls(f"ops-{index}")

    @property
    def config_key(self) -> str:
        """Where the config places the group."""
        return f"models.{self.model}.calls.{self.method}" if self.method else f"models.{self.model}"

    def __str__(self) -> str:
        return f"{self.model}@{self.method}" if self.method else self.model
