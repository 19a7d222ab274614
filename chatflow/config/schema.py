"""Every config key, as frozen pydantic models. A field's docstring is its entry in the reference."""

from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FieldSerializationInfo,
    PrivateAttr,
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
Day = Annotated[str, BeforeValidator(lambda day: date.fromisoformat(str(day)).isoformat())]
# A number to the code that reads it. A config may say `auto`, which is the same as leaving it out.
Budget = Annotated[
    Count,
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": "auto"}]}),
    Field(json_schema_extra={"default": "auto"}),
]
# A number to the code that reads it. Where a config leaves it out, preflight fills it in from `data.epochs`.
Steps = Annotated[
    Count,
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]}),
    Field(json_schema_extra={"default": None}),
]
DEFAULT_IMAGE_PIXELS = 64_000_000
MOST_IMAGE_PIXELS = 89_000_000  # above which Pillow takes an image for a decompression bomb
MAX_FUNCTION_PROCESSES = 512  # of one reward function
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
    """The file format. By default, the file's name decides."""
    encoding: str | None = None
    """The text encoding. By default, UTF-8, UTF-16 and Windows-1252 are detected."""
    quoted: bool | None = None
    """`false` reads quotation marks in CSV and TSV files as ordinary text."""
    columns: dict[str, str | None] | None = None
    """Maps new column names to the data's own, as in `{prompt: question}`. `null` removes a column."""
    template: str | tuple[dict[str, str], ...] | None = None
    """Builds the prompt: text, or a list of messages, in which `{name}` stands for a column."""


class SourceConfig(ReadingConfig):
    path: str
    """A file, a glob, a folder or a hub dataset."""
    name: str | None = None
    """Only in `data.eval`: makes the source a held-out set with figures of its own, such as `eval/NAME/reward`."""
    weight: Positive | None = None
    """This source's relative share of an epoch, or in `data.eval` of the pooled figures. Without weights, every row
    counts once."""
    subset: str | None = None
    """The configuration of a hub dataset, such as `main`."""
    split: str | None = None
    """The split of a hub dataset or folder. The default is `train`. For `data.eval` it is the first that exists of
    `validation`, `test`, `eval` and `dev`."""


Sources = Annotated[tuple[SourceConfig, ...], _entries("path")]


class DataConfig(ReadingConfig):
    train: Sources
    """The training rows. A source is a mapping, or just its `path`. Keys such as `format` and `columns` apply to
    every source that does not set them itself."""
    eval: Sources | None = None
    """Held-out rows. Without them there is no evaluation."""
    prompts_per_step: Count = 8
    """The number of rows of `train` that one step takes."""
    epochs: Annotated[float, Field(gt=0, le=1e9, strict=True)] | None = None
    """The run's length in passes over `train`, in place of `steps`. It is rounded up to whole steps."""
    shuffle: bool = True
    """Whether the rows are shuffled for each epoch, in an order that `seed` decides."""
    max_prompt_tokens: Count | None = None
    """The most tokens in a prompt. The default is the model's context length minus the greatest `max_new_tokens`."""
    long_prompts: Literal["error", "drop", "truncate"] = "error"
    """What happens to a prompt that is longer than `max_prompt_tokens`."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables of the chat template, such as `{enable_thinking: false}`. A row's column of this name wins, key by
    key."""
    image_processor_kwargs: dict[str, Any] = {}
    """Settings of the model's image processor, such as `{do_image_splitting: false}`."""
    max_image_pixels: Annotated[int, Field(ge=1, le=MOST_IMAGE_PIXELS, strict=True)] = DEFAULT_IMAGE_PIXELS
    """The most pixels in an image, as its file has it. A larger one is refused before it is decoded."""
    template_date: Day | None = None
    """The day that a chat template takes for today, as in `2026-03-01`. The default is the day on which the run
    began, also after a resume."""


class ReleasedDataConfig(DataConfig):
    """The data of a run that reads and encodes its rows as the first release did. No config file can ask for that."""

    @classmethod
    def of(cls, data: DataConfig) -> "ReleasedDataConfig":
        return cls.model_construct(**dict(data))


class SamplingConfig(Section):
    max_new_tokens: Count = 128
    """The most tokens in a completion, or in one turn of an episode."""
    temperature: Positive = 1.0
    """Applies to sampling and to every log-prob."""
    top_k: Count | None = None
    """Sample among the k likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1, strict=True)] = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    stop_ids: tuple[Natural, ...] | None = None
    """Token ids that end a completion. The default is the model's and the tokenizer's end tokens."""
    stop: Annotated[tuple[Annotated[str, StringConstraints(min_length=1)], ...], _entries()] = ()
    """Strings that end a completion. The string stays in it, with the whole token that completes it."""


class EpisodeConfig(Section):
    max_turns: Count = 8
    """The most turns of the model in one episode. Each has up to the call's `max_new_tokens`."""
    max_tokens: Count | None = None
    """The most tokens after the prompt, including observations. By default, an episode may fill the context."""
    max_seconds: Positive = 300.0
    """How long one episode may wait for its environment, or its agent may take between turns, in all."""
    max_live: Count | None = None
    """The most episodes that run at once, which the data-parallel replicas divide among them, with at least one
    each. The others wait, and that does not count as their time. By default all start at once."""
    max_branches: Count = 256
    """The most branches of an agent's episode."""
    history: Literal["extend", "template"] = "extend"
    """What an agent's request is answered from. With `extend`, earlier turns stay as they were sampled. With
    `template`, the model reads what the chat template writes, and the episode forks where that differs."""
    concurrency: Count = 64
    """How many calls of synchronous environments one data-parallel replica runs at once."""
    max_result_tokens: Count | None = None
    """The most tokens of one tool result that the model reads. By default, a result is cut only where it would
    leave no room for the model's next turn."""


class EvalConfig(Section):
    every: Count = 10
    """Steps between evaluations. There is also one before training and one at the end."""
    samples_per_prompt: Count = 1
    """Completions for each held-out prompt."""
    temperature: NonNegative | None = None
    """The temperature of the evaluated policy, where 0 is greedy. The default is `sampling.temperature`."""
    max_prompts: Count | None = None
    """Evaluates only this many rows of each held-out source, from the first. By default all are used."""
    pass_at: Annotated[tuple[Count, ...], _entries()] = ()
    """Each k for which `eval/pass@K` is estimated. None may be above `samples_per_prompt`."""
    pass_reward: Annotated[float, Field(strict=True)] = 1.0
    """The least reward at which a sample passes."""
    write_completions: bool = True
    """Whether each evaluation writes its samples to `eval/NAME/step-N.jsonl`."""
    patience: Count | None = None
    """The run ends, as done, after this many evaluations in a row that are no better than the best. The metric is
    that of `checkpoint.keep_best`, or else the held-out reward, or in a flow without one the held-out loss."""


class PoolConfig(Section):
    devices: Count
    """The number of GPUs. On a cluster without GPUs, a device is a share of a node's cores."""
    min_devices: Count | None = None
    """Makes the pool elastic. If it cannot be filled within `faults.placement_seconds`, the run goes on with fewer
    data-parallel ranks, on no fewer devices than this. It grows back at a checkpoint."""
    node_group: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?$")] | None = None
    """Keeps the pool on the Ray nodes whose label `ray.io/node-group` has this value, as those of a KubeRay worker
    group do. `chatflow kuberay` and `chatflow slurm` set it."""


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """The optimizer. `sgd` has no momentum."""
    lr: NonNegative
    """The peak learning rate."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's moment decays."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """The weight decay of matrices. Biases and norms have none."""
    max_grad_norm: Positive | None = 1.0
    """Clips the gradient's global norm. `null` turns that off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls towards 0 over the run's `steps`, after the warm-up."""
    warmup_steps: Natural = 0
    """The number of the run's steps over which the learning rate rises linearly."""


class ParallelConfig(Section):
    tp: Count = 1
    """The number of tensor-parallel ranks."""
    pp: Count = 1
    """The number of pipeline stages."""
    cp: Count = 1
    """The number of context-parallel ranks, which share each micro-batch's tokens."""
    ep: Count = 1
    """The number of data-parallel replicas among which the experts of a mixture are divided."""
    zero: Annotated[int, Field(ge=0, le=3, strict=True)] = 0
    """The ZeRO stage of a trained model, over its data-parallel and context-parallel ranks."""


class CallConfig(Section):
    pool: Name | None = None
    """The pool on which this method runs. The default is the model's pool."""
    devices: tuple[Natural, Count] | None = None
    """`[start, stop]` selects the pool's devices from `start` to before `stop`. The default is the model's devices,
    or all devices of another pool."""
    parallel: ParallelConfig | None = None
    """The layout in which this method runs. The default is the model's."""
    engine: EngineName = DEFAULT_ENGINE
    """The sampling engine. It applies only to `generate`."""
    engine_args: dict[str, Any] = {}
    """Further arguments of the sampling engine. For vLLM, they go to its `LLM`."""


class LoraConfig(Section):
    rank: Count = 16
    """The adapters' rank."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by `alpha / rank`."""
    targets: tuple[str, ...] | None = None
    """The names of the linear layers to adapt. The default is all of them except the head."""


class RewardFunctionConfig(Section):
    function: str
    """`FILE.py:FUNCTION`, `MODULE:FUNCTION`, the URL of a reward server, or the built-in `math`, `code` or `judge`."""
    name: Name | None = None
    """The name under which it is logged. The default is the function's name, or `server` for a URL."""
    weight: Annotated[float, Field(strict=True)] = 1.0
    """Its weight in the reward's sum. With 0 it is only logged."""
    timeout: Positive | None = None
    """The seconds that one call may take. By default a function has no limit, a server has 60, and `judge` 120.
    For `code` it is the sandbox's limit, 10 by default."""
    retries: Natural | None = None
    """How often a call is tried again after an exception or a timeout. The default is 0, 2 for a server, and
    6 for `judge`."""
    on_error: Literal["stop", "unscored"] = "stop"
    """Whether a failure stops the run or leaves its rows unscored."""
    batch_size: Count | None = None
    """The most samples in one call or request. By default a batched function or a server gets a whole batch."""
    concurrency: Count | None = None
    """How many calls or requests run at once. The default is 1, 32 for an async function, 16 for `judge`, one for each
    core up to 16 for `code`, or its `processes`."""
    processes: Annotated[int, Field(ge=1, le=MAX_FUNCTION_PROCESSES, strict=True)] | None = None
    """Runs the function in a pool of this many processes on each op worker, one call in each at a time. A timeout
    then kills the call, and a crash fails only that call. By default it runs in the op worker itself."""
    params: dict[str, Any] = {}
    """Further keyword arguments of the function. Write a secret as `${env:NAME}`."""


class ModelConfig(Section):
    role: str
    """The kind of model: `policy`, `critic`, `reward`, or a custom role as `FILE.py:CLASS`."""
    path: str | None = None
    """The model to load, as a hub name or a folder."""
    revision: Annotated[str, Field(pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)*$")] | None = None
    """The branch, tag or commit of a hub model. The default is `main`. A run keeps the commit that this was at its
    start."""
    pool: Name | None = None
    """The pool on which it runs. The default is `main`, but a model without a `path` then gets no device."""
    devices: tuple[Natural, Count] | None = None
    """`[start, stop]` selects the pool's devices from `start` to before `stop`. The default is all of them."""
    optimizer: OptimizerConfig | None = None
    """How the model is trained. A model without an optimizer is frozen."""
    parallel: ParallelConfig = ParallelConfig()
    """The layout. The model is data-parallel over the rest of its pool."""
    calls: dict[Name, CallConfig] = {}
    """Methods that run on a rollout replica, which has its own devices, layout or sampling engine. A weight sync
    keeps it up to date."""
    lora: LoraConfig | None = None
    """Train low-rank adapters and leave the base weights alone."""
    offload: bool = False
    """Move the weights and the optimizer's state to host memory while a colocated model loads or runs."""
    deepspeed: dict[str, Any] = {}
    """Further DeepSpeed settings, such as ZeRO's `offload_optimizer`."""
    micro_batch_tokens: Budget = 1024
    """The most tokens in one forward pass. It bounds memory, and does not change the result. `auto` is 1024 on
    CPUs, and on GPUs depends on their size."""
    kv_cache_tokens: Budget = 32768
    """The most tokens in the KV cache of one rank. It bounds memory, and does not change the result. `auto` is
    32768 on CPUs, and on GPUs depends on their size."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    routing_replay: bool = False
    """A mixture of experts scores and trains on its own samples with the experts that it chose as it sampled them."""
    train_vision: bool = False
    """Train the vision tower and its projection too. With `lora`, their linear layers get adapters."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Compute precision. `auto` is float32 on CPUs, and bfloat16 with float32 master weights on GPUs."""
    label: str | None = None
    """A classifier's reward is the probability of this label. Without a label, it is the single logit."""
    classifier_weight: Annotated[float, Field(strict=True)] = 1.0
    """The classifier's weight in the reward's sum."""
    functions: Annotated[tuple[RewardFunctionConfig, ...], _entries("function")] = ()
    """Reward functions. An entry is a mapping, or just its `function`."""
    env: dict[str, str] = {}
    """Environment variables of the model's processes, such as NCCL settings. Write a secret as `${env:NAME}`."""
    params: dict[str, Any] = {}
    """Settings for a custom role, which reads them as `self.config.params`."""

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
    """The number of chunks that a step's prompts are split into, so that one call can start before another ends."""
    prompts_per_call: dict[str, Count] = {}
    """Maps a call or op, named as in `chatflow check`, to the number of prompts in each of its chunks. It
    overrides `chunks` for that call or op."""
    max_staleness: Natural = 0
    """How many steps old the sampling weights may be. Above 0, training is asynchronous and off-policy, which
    changes the result."""
    op_workers: Count = 1
    """The number of processes without a device that run ops and reward functions, and write the samples."""


class BestConfig(Section):
    metric: str
    """A key of `metrics.jsonl`, such as `eval/reward`."""
    mode: Literal["max", "min"] = "max"
    """Whether the highest value is the best, or the lowest."""


class CheckpointConfig(Section):
    every: Count | None = 10
    """Steps between checkpoints. The last step is saved too. `null` saves none."""
    keep: Count = 2
    """How many of the newest checkpoints stay."""
    keep_best: BestConfig | None = None
    """Also keeps the checkpoint with the best value of a metric. Every step that is evaluated is then saved."""


class SamplesConfig(Section):
    every: Count | None = 1
    """Steps between those whose samples are written. The last step's are written too. `null` writes none."""
    max_prompts: Count | None = None
    """The most prompts of a step that are written, each with all its samples. The default is all of them."""
    keep: Count | None = None
    """For how many of the newest written steps the files stay. By default all stay."""

    def is_due(self, step: int, last_step: int) -> bool:
        return self.every is not None and (step % self.every == 0 or step == last_step)


class FaultConfig(Section):
    max_restarts: Natural = 3
    """How many times a job replaces dead or hung workers before it gives up. The count starts again at each new
    checkpoint."""
    hang_seconds: Positive = 300.0
    """How long a call may show no progress before its worker counts as hung."""
    startup_seconds: Positive = 1800.0
    """The same limit for a worker that is loading its model, which may have to wait for a download."""
    placement_seconds: Positive = 300.0
    """How long to wait for the cluster to supply the pools."""
    max_skipped_updates: Count = 3
    """The run stops after this many updates in a row have had a non-finite gradient."""
    max_unscored_steps: Count = 5
    """The run stops after this many steps in a row in which no sample was scored."""
    max_abandoned_threads: Natural = 128
    """The run stops when a reward function or a policy's environments have more threads than this still running
    after their timeouts, in one worker."""


class TrackingConfig(Section):
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], _entries()] = ()
    """Where the metrics are sent. Each tracker's client must be installed on the driver's machine."""
    project: str = "chatflow"
    """The project in Weights & Biases, and the experiment in MLflow."""
    name: str | None = None
    """The run's name in the trackers and on the Prometheus gauges. The default is the last part of `output_dir`."""
    folder: str | None = None
    """The folder for `tensorboard/` and `wandb/`, relative to the working directory. The default is `output_dir`."""
    flush_seconds: Positive = 60.0
    """How long the end of a run waits for its trackers."""


class DebugConfig(Section):
    record: Annotated[tuple[str, ...], _entries()] = ()
    """Calls and ops, by their names in `chatflow check`, whose inputs are stored for `chatflow replay`."""
    record_steps: Annotated[tuple[Count, ...], _entries()] | None = None
    """The steps in which those inputs are stored. The default is every step."""
    profile_steps: Annotated[tuple[Count, ...], _entries()] = ()
    """Steps in which every rank writes a torch profile of each call and op."""


class Written(NamedTuple):
    """A value as the config spelled it, and what it became."""

    text: str
    value: str


class VisionUse(NamedTuple):
    """What the checks have found out about a job's images. It is no part of a config's file."""

    on: bool = False
    """Whether the models that can read images run with vision."""
    changing_towers: frozenset[str] = frozenset()
    """The models that have `train_vision`, or that are sent the weights of one that has."""
    on_text: Mapping[str, str] = {}
    """The models that run on text all the same, each with a reason that can follow "because"."""
    is_optional: bool = False
    """Whether only episodes could bring images, so that a model which turns out unable to read them runs on text."""

    def includes(self, model: str) -> bool:
        return self.on and model not in self.on_text


class Config(Section):
    compute_flow: str | None = None
    """The algorithm: a built-in flow, `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    params: dict[str, Any] = {}
    """The flow's keyword arguments."""
    steps: Steps = 1
    """How many times the flow runs. A config has either this or `data.epochs`."""
    seed: Natural = 0
    """Seeds the data order, sampling and new weights."""
    output_dir: str
    """The run folder: a path, or an object store URI."""
    data: DataConfig
    """The training and held-out data."""
    sampling: SamplingConfig = SamplingConfig()
    episodes: EpisodeConfig = EpisodeConfig()
    eval: EvalConfig = EvalConfig()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The kind of device in the pools. `auto` is `cuda` if the cluster has a GPU when the run starts."""
    pools: dict[Name, PoolConfig] = {}
    """Named sets of devices. By default there is one pool, `main`, with every GPU, or else with one CPU device."""
    models: dict[Name, ModelConfig]
    """The models that the flow can name."""
    schedule: ScheduleConfig = ScheduleConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    samples: SamplesConfig = SamplesConfig()
    faults: FaultConfig = FaultConfig()
    tracking: TrackingConfig = TrackingConfig()
    debug: DebugConfig = DebugConfig()
    _written: dict[tuple[str | int, ...], Written] = PrivateAttr(default_factory=dict)
    _vision_use: VisionUse = PrivateAttr(default=VisionUse())

    @property
    def vision_use(self) -> VisionUse:
        return self._vision_use

    @property
    def with_vision(self) -> bool:
        return self._vision_use.on

    def with_vision_use(self, use: VisionUse) -> "Config":
        copy = self.model_copy()
        copy._vision_use = use
        return copy

    @property
    def written(self) -> dict[tuple[str | int, ...], Written]:
        """The values that held a `${env:NAME}` or a mask, by key. `model_copy` keeps them, and `model_dump` not."""
        return self._written

    @property
    def length_key(self) -> str:
        """The key that gives the run's length."""
        return "data.epochs" if self.data.epochs else "steps"

    @property
    def has_steps(self) -> bool:
        return "steps" in self.model_fields_set

    @model_validator(mode="before")
    @classmethod
    def _read_steps(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if not (key == "steps" and value is None)}

    @field_serializer("steps")
    def _write_steps(self, steps: int) -> int | None:
        return steps if self.has_steps else None

    def with_written(self, written: dict[tuple[str | int, ...], Written]) -> "Config":
        copy = self.model_copy()
        copy._written = written
        return copy
