"""What an episode asks of an adapter, beyond what it asks of any environment."""

from chatflow.envs.env import Env


class Adapter(Env):
    """An environment that wraps one of another system.

    Its methods and tools are async, and their time does not count towards `episodes.max_seconds`. They pass what should
    count, such as the user's code or a request to a server, to the `EnvCalls` in `current_calls`.
    """

    is_over = False
    """Whether a tool call has ended the episode."""
    after_reasoning: str | None = None
    """During `step`, what follows the turn's reasoning. It is None if the turn ended inside reasoning."""
    snapshot: str | None = None
    """After `close`, what reward functions get as `environments`. It is empty if the episode failed."""

    async def final_reward(self) -> float:
        """What is added to the turns' rewards, however the turns ended. NaN leaves the episode unscored."""
        return 0.0
