"""Every config key, as frozen pydantic models. A field's docstring is its entry in the reference."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FieldSerializationInfo,
    StringConstraints,
    WithJsonSchema,
    field_serializer,
    model_validator,
)

from chatflow.config.engines import DEFAULT_ENGINE, ENGINES, EngineSpec

Count = Annotated[int, Field(ge=1, strict=True)]
Natural = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]
Decay = Annotated[float, Field(ge=0, lt=1, strict=True)]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]
# A number to the code that reads it. A config may say `auto`, which is the same as leaving it out.
Budget = Annotated[
    Count,
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": "auto"}]}),
    Field(json_schema_extra={"default": "auto"}),
]
_BUDGETS = ("micro_batch_tokens", "kv_cache_tokens")
if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal[tuple(ENGINES)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class _Entries(BeforeValidator):
    """Tells a list with a shorthand from others, in the JSON Schema."""

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> dict[str, Any]:
        listed = handler(core)
        entry = listed["items"]
        forms = [entry, {"type": "string"}] if "$ref" in entry else [entry]
        return {"anyOf": [listed | {"items": {"anyOf": forms}}, *forms, {"type": "null"}]}


def _entries(key: str | None = None) -> BeforeValidator:
    """Lets one entry stand for a list of them, and an entry's `key` alone for the entry."""

    def expand(value: Any) -> Any:
        entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [{key: entry} if key and isinstance(entry, str) else entry for entry in entries]

    return _Entries(expand)


class ReadingConfig(Section):
    format: Literal["jsonl", "json", "parquet", "csv", "tsv", "text"] | None = None
    """The file format. Default: by the file's name."""
    encoding: str | None = None
    """The text encoding. Default: UTF-8, UTF-16 or Windows-1252, as found."""
    quoted: bool | None = None
    """`false` reads quotation marks in CSV and TSV files as ordinary text."""
    columns: dict[str, str | None] | None = None
    """New columns from the data's own, such as `{prompt: question}`. `null` removes a column."""
    template: str | tuple[dict[str, str], ...] | None = None
    """Builds the prompt: text, or a list of messages, in which `{name}` stands for a column."""


class SourceConfig(ReadingConfig):
    path: str
    """A file, a glob, a folder or a hub dataset."""
    weight: Positive | None = None
    """This source's share of a mix. Default: every row once an epoch."""
    subset: str | None = None
    """The configuration of a hub dataset, such as `main`."""
    split: str | None = None
    """The split of a hub dataset or folder. Default: `train`; for `eval`, `validation` or else `test`."""


Sources = Annotated[tuple[SourceConfig, ...], _entries("path")]


class DataConfig(ReadingConfig):
    train: Sources
    """The training rows: one source or a list. The reading keys here apply where a source sets none."""
    eval: Sources | None = None
    """Held-out rows. Without them there is no evaluation."""
    prompts_per_step: Count = 8
    """Rows of `train` that one step takes."""
    shuffle: bool = True
    """Whether each epoch has its own seeded order."""
    max_prompt_tokens: Count | None = None
    """The longest prompt. Default: the model's context less `sampling.max_new_tokens`."""
    long_prompts: Literal["error", "drop", "truncate"] = "error"
    """What happens to a longer prompt."""


class SamplingConfig(Section):
    max_new_tokens: Count = 128
    """The longest completion."""
    temperature: Positive = 1.0
    """Applies to sampling and to every log-prob."""
    top_k: Count | None = None
    """Sample among the k likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1, strict=True)] = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    stop_ids: tuple[Natural, ...] | None = None
    """Token ids that end a completion. Default: the model's and the tokenizer's end tokens."""


class EpisodeConfig(Section):
    max_turns: Count = 8
    """The most turns of the model in one episode. Each has up to `sampling.max_new_tokens`."""
    max_tokens: Count | None = None
    """The most tokens after the prompt, observations included. Default: what the context holds."""
    max_seconds: Positive = 300.0
    """How long one episode may wait for its environment, in all."""
    concurrency: Count = 64
    """Calls of synchronous environments that one replica runs at once."""


class EvalConfig(Section):
    every: Count = 10
    """Steps between evaluations. There is also one before training and one at the end."""
    samples_per_prompt: Count = 1
    """Completions for each held-out prompt."""
    temperature: NonNegative | None = None
    """0 is greedy. Default: `sampling.temperature`."""
    max_prompts: Count | None = None
    """Use only the first so many held-out rows."""


class PoolConfig(Section):
    devices: Count
    """GPUs, or on a cluster without any, shares of its cores."""


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """`sgd` is plain SGD."""
    lr: NonNegative
    """The peak learning rate."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's moment decays."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """Applies to matrices, not to biases and norms."""
    max_grad_norm: Positive | None = 1.0
    """Clips the gradient's global norm. `null` turns that off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls towards 0 over the run's `steps`, after the warm-up."""
    warmup_steps: Natural = 0
    """Steps of the run over which the rate rises linearly."""


class ParallelConfig(Section):
    tp: Count = 1
    """Tensor-parallel ranks."""
    pp: Count = 1
    """Pipeline stages."""
    zero: Annotated[int, Field(ge=0, le=3, strict=True)] = 0
    """The ZeRO stage of a trained model, over its data-parallel ranks."""


class CallConfig(Section):
    pool: Name | None = None
    """Where this method runs. Default: the model's pool."""
    devices: tuple[Natural, Count] | None = None
    """`[start, stop]`: the pool's devices from `start` to before `stop`. Default: as the model, or all."""
    parallel: ParallelConfig | None = None
    """This method's layout. Default: the model's."""
    engine: EngineName = DEFAULT_ENGINE
    """What samples, for `generate`."""
    engine_args: dict[str, Any] = {}
    """Further arguments of vLLM's `LLM`."""


class LoraConfig(Section):
    rank: Count = 16
    """The adapters' rank."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by `alpha / rank`."""
    targets: tuple[str, ...] | None = None
    """The names of the linear layers to adapt. Default: all but the head."""


class RewardFunctionConfig(Section):
    function: str
    """`FILE.py:FUNCTION`, `MODULE:FUNCTION`, the URL of a reward server, or the built-in `math`."""
    name: Name | None = None
    """What it is logged as. Default: the function's name, or `server`."""
    weight: Annotated[float, Field(strict=True)] = 1.0
    """Its factor in the reward. With 0 it is only logged."""
    timeout: Positive | None = None
    """Seconds that one call may take. Default: no limit, or 60 for a server."""
    retries: Natural | None = None
    """Further attempts after a failed call. Default: 0, or 2 for a server."""
    on_error: Literal["stop", "unscored"] = "stop"
    """Whether a failure stops the run or leaves its rows unscored."""
    concurrency: Count | None = None
    """Calls of a per-sample function at once. Default: 1, or 32 for an async function."""
    params: dict[str, Any] = {}
    """Further keyword arguments of the function."""


class ModelConfig(Section):
    role: str
    """`policy`, `critic`, `reward`, or your own as `FILE.py:CLASS`."""
    path: str | None = None
    """A hub name or a folder."""
    pool: Name | None = None
    """Where it runs. Default: `main`, or no device for a model without a `path`."""
    devices: tuple[Natural, Count] | None = None
    """`[start, stop]`: the pool's devices from `start` to before `stop`. Default: all."""
    optimizer: OptimizerConfig | None = None
    """A model without one is frozen."""
    parallel: ParallelConfig = ParallelConfig()
    """The layout. The model is data-parallel over the rest of its pool."""
    calls: dict[Name, CallConfig] = {}
    """Methods that run on other devices, in another layout or engine, with a copy of the weights."""
    lora: LoraConfig | None = None
    """Train low-rank adapters and leave the base weights alone."""
    offload: bool = False
    """Keep weights, optimizer state and cache in host memory while a colocated model loads or runs."""
    deepspeed: dict[str, Any] = {}
    """Further DeepSpeed settings, such as ZeRO's `offload_optimizer`."""
    micro_batch_tokens: Budget = 1024
    """Tokens in one forward pass. Bounds memory, and never changes the result. `auto` is 1024 on CPUs, and
    follows the size of a GPU."""
    kv_cache_tokens: Budget = 32768
    """Tokens that the sampler's cache holds on one rank. Bounds memory, and never changes the result. `auto` is
    32768 on CPUs, and follows the size of a GPU."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Compute precision. `auto` is float32 on CPUs, and bfloat16 with float32 master weights on GPUs."""
    label: str | None = None
    """A classifier reward is this label's probability. Without it, the single logit."""
    classifier_weight: Annotated[float, Field(strict=True)] = 1.0
    """The classifier's factor in the reward."""
    functions: Annotated[tuple[RewardFunctionConfig, ...], _entries("function")] = ()
    """Reward functions. An entry is a mapping, or just its `function`."""
    env: dict[str, str] = {}
    """Environment variables of the model's processes, such as NCCL settings."""
    params: dict[str, Any] = {}
    """Settings for a role of your own, which reads them as `self.config.params`."""

    @property
    def sampling_engine(self) -> EngineSpec:
        return ENGINES[self.calls.get("generate", CallConfig()).engine]

    def compute_dtype(self, on_gpu: bool) -> str:
        """`dtype`, with `auto` resolved."""
        return self.dtype if self.dtype != "auto" else "bfloat16" if on_gpu else "float32"

    def is_auto(self, budget: str) -> bool:
        """Whether the run may choose this budget. Until it does, the field holds the value for CPUs."""
        return budget not in self.model_fields_set

    @model_validator(mode="before")
    @classmethod
    def _read_auto(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if not (key in _BUDGETS and value == "auto")}

    @field_serializer(*_BUDGETS)
    def _write_auto(self, tokens: int, field: FieldSerializationInfo) -> int | str:
        return "auto" if self.is_auto(field.field_name) else tokens


class ScheduleConfig(Section):
    chunks: Count = 1
    """Parts that a step's prompts are split into, so that one call can start before another ends."""
    prompts_per_call: dict[str, Count] = {}
    """The prompts in one task of a call or op, by its name in `chatflow check`. Overrides `chunks` for it."""
    max_staleness: Natural = 0
    """How many steps old the sampling weights may be. Above 0, sampling overlaps training and changes the result."""
    op_workers: Count = 1
    """Processes without a device, for ops, reward functions and the writing of samples."""


class CheckpointConfig(Section):
    every: Count | None = 10
    """Steps between checkpoints. The last step is saved too. `null` saves none."""
    keep: Count = 2
    """How many of the newest checkpoints stay."""


class FaultConfig(Section):
    max_restarts: Natural = 3
    """Dead or hung workers that one job replaces before it gives up."""
    hang_seconds: Positive = 300.0
    """How long a call may show no progress before its worker counts as hung."""
    startup_seconds: Positive = 1800.0
    """The same for a worker that is loading its model, which may wait on a download."""
    placement_seconds: Positive = 300.0
    """How long to wait for the cluster to supply the pools."""
    max_skipped_updates: Count = 3
    """Updates in a row with a non-finite gradient that stop the run."""


class TrackingConfig(Section):
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], _entries()] = ()
    """Any of `tensorboard`, `wandb` and `mlflow`. Each needs the extra of its name."""
    project: str = "chatflow"
    """The project in Weights & Biases, and the experiment in MLflow."""
    name: str | None = None
    """The run's name there, and on the gauges. Default: the last part of `output_dir`."""
    folder: str | None = None
    """Holds `tensorboard/` and `wandb/`. It is relative to the working directory. Default: `output_dir`."""
    flush_seconds: Positive = 60.0
    """How long the end of a run waits for its trackers."""


class DebugConfig(Section):
    record: Annotated[tuple[str, ...], _entries()] = ()
    """Calls and ops, by their names in `chatflow check`, whose inputs are stored for `chatflow replay`."""
    record_steps: Annotated[tuple[Count, ...], _entries()] | None = None
    """The steps in which they are. Default: all."""
    profile_steps: Annotated[tuple[Count, ...], _entries()] = ()
    """Steps in which every rank writes a torch profile of each call and op."""


class Config(Section):
    compute_flow: str | None = None
    """A built-in flow, `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    params: dict[str, Any] = {}
    """The flow's keyword arguments."""
    steps: Count
    """How many times the flow runs."""
    seed: Natural = 0
    """Seeds the data order, sampling and new weights."""
    output_dir: str
    """The run folder: a path, or an object store URI."""
    data: DataConfig
    """The prompts."""
    sampling: SamplingConfig = SamplingConfig()
    episodes: EpisodeConfig = EpisodeConfig()
    eval: EvalConfig = EvalConfig()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """What pools are made of. `auto` is `cuda` if the cluster has a GPU when the run starts."""
    pools: dict[Name, PoolConfig] = {}
    """Named sets of devices. Default: one pool, `main`, holding what the machine has."""
    models: dict[Name, ModelConfig]
    """The models that the flow can name."""
    schedule: ScheduleConfig = ScheduleConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    faults: FaultConfig = FaultConfig()
    tracking: TrackingConfig = TrackingConfig()
    debug: DebugConfig = DebugConfig()
