"""The trial's stages, in the order in which they run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """A check that runs in a process of its own. Several share a number, so that each can fail alone."""

    number: int
    name: str
    function: str  # MODULE:FUNCTION. It takes a `Trial`, and returns a summary or raises
    limit_seconds: float


STAGES = (
    Stage(1, "versions", "scripts.gpu_trial.versions:versions", 90),
    Stage(1, "gpu-tests", "scripts.gpu_trial.gpu_tests:gpu_tests", 240),
    Stage(2, "verify-grpo", "scripts.gpu_trial.verify:grpo", 180),
    Stage(2, "verify-ppo", "scripts.gpu_trial.verify:ppo", 180),
    Stage(2, "verify-images", "scripts.gpu_trial.images:images", 180),
    Stage(2, "verify-lora", "scripts.gpu_trial.verify:lora", 240),
    Stage(2, "verify-hybrid", "scripts.gpu_trial.verify:hybrid", 240),
    Stage(2, "families", "scripts.gpu_trial.families:families", 420),
    Stage(3, "resume", "scripts.gpu_trial.resume:resume", 150),
    Stage(4, "speed-qwen", "scripts.gpu_trial.speed:qwen", 240),
    Stage(4, "speed-llama", "scripts.gpu_trial.speed:llama", 300),
)
