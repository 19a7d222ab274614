"""Finds the secrets in a config, and gives the config as it may be stored, shown or sent to a tracker."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from chatflow.config.document import Key, dotted
from chatflow.config.schema import Config
from chatflow.config.secret_rules import MASK, Hide, Suspicion, is_wordlike, mask, suspicion_of, words_of
from chatflow.config.secret_text import REFERENCE, hide_secrets

# The sections whose keys the user chooses. A raw config may have one function in place of a list of them.
_FREE_FORM = re.compile(
    r"(?:params|models\.[^.]+\.(?:env|params|deepspeed|calls\.[^.]+\.engine_args|functions\.(?:\d+\.)?params))(?=\.|$)"
)
_ADDRESS = re.compile(r"output_dir|models\.[^.]+\.functions(?:\.\d+)?(?:\.function)?")
_FLAG = re.compile(r"--[\w-]+")
_ORDINARY_VARIABLE = re.compile(
    r"(?:NCCL|RCCL|GLOO|UCX|FI|NVSHMEM|NVTE|NVIDIA|CUDA|CUBLAS|CUDNN|HIP|ROCR|HSA|TORCH[A-Z]*|PYTORCH|TRITON|OMP|MKL|KMP"
    r"|OPENBLAS|ONEDNN|DNNL|MALLOC|GLIBC|LD|LC|VLLM|DS|DEEPSPEED|RAY|HF|TRANSFORMERS|TOKENIZERS|XDG|WANDB"
    r"|XLA|JAX|TF|OMPI|PMIX)_\w+|PYTHON\w+|CC|CXX|PATH|LANG|TZ|(?i:no_proxy|accept|content-type|user-agent)"
)
_DESCRIBING = {"model", "region", "level", "mode", "version", "format", "type", "backend", "host", "dir", "path"}
_DESCRIBING |= {"name", "profile", "project"}


def redacted(config: Config) -> Config:
    """`config` with its references as they were written, and `<masked>` for each other value that may be a secret."""
    return Config.model_validate(hidden(as_written(config)))


def as_written(config: Config) -> dict[str, Any]:
    """The config's values, with its references in place of what they stand for."""

    def restore(key: Key, value: Any) -> Any:
        written = config.written.get(key)
        return written.text if written and written.value == value else value

    values: dict[str, Any] = map_leaves(config.model_dump(), restore)
    return values


def secret_keys(config: Config) -> list[str]:
    """The keys at which the config holds a secret itself, and not a reference to one."""
    values = as_written(config)
    shown = dict(leaves(hidden(values)))
    return [dotted(key) for key, value in leaves(values) if shown[key] != value]


def by_reference(config: Config) -> tuple[Config, dict[str, str]]:
    """`config` as written, with a reference to a new variable for each value that holds a secret or a mask.

    The mapping has every variable that the result needs, with the first key that names it.
    """
    variables: dict[str, str] = {}
    values = as_written(config)
    masked = dict(leaves(hidden(values)))

    def refer(key: Key, value: Any) -> Any:
        shown = masked[key]
        if not (isinstance(shown, str) and takes_references(key)):
            return value
        if MASK in shown:
            name = re.sub(r"[^A-Z0-9]+", "_", dotted(key).upper())
            while name in variables:
                name += "_"
            value = f"${{env:{name}}}"
        for name in REFERENCE.findall(value):
            variables.setdefault(name, dotted(key))
        return value

    return Config.model_validate(map_leaves(values, refer)), variables


def hidden(values: Any, hide: Hide = mask, key: Key = ()) -> Any:
    """A copy of `values` with `hide` applied to each secret. They are shaped like the config at `key`, valid or not."""
    flags = {
        (*inner[:-1], inner[-1] + 1): value
        for inner, value in leaves(values, key)
        if inner and isinstance(inner[-1], int) and isinstance(value, str) and _FLAG.fullmatch(value)
    }
    return map_leaves(values, lambda inner, value: _hidden_leaf(inner, value, hide, flags.get(inner)), key)


def literal_secrets(values: Any, key: Key = ()) -> dict[str, str]:
    """The secrets that `hidden` hides, for `scrubbing.remember`."""
    found: dict[str, str] = {}
    hidden(values, lambda secret: found.setdefault(secret, MASK), key)
    return found


def takes_references(key: Key) -> bool:
    return bool(_FREE_FORM.match(dotted(key))) or is_address(key)


def is_address(key: Key) -> bool:
    """Whether `key` is `output_dir`, or the place of a reward server's URL."""
    return bool(_ADDRESS.fullmatch(dotted(key)))


def is_server(function: str) -> bool:
    """Whether a reward function is a server's address, which may be masked or a reference."""
    return "://" in function or function.startswith(("${env:", MASK))


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*key, name))
    else:
        yield key, value


def map_leaves(value: Any, change: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    if isinstance(value, dict):
        return {name: map_leaves(item, change, (*key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(item, change, (*key, index)) for index, item in enumerate(value))
    return change(key, value)


def _hidden_leaf(key: Key, value: Any, hide: Hide, flag: str | None) -> Any:
    """`flag` is the entry before this one in a list such as `["--api-key", "..."]`, and so its name."""
    is_long_number = type(value) is int and abs(value) > 999  # as a PIN is
    if not (isinstance(value, str) or is_long_number):
        return value
    if not (section := _FREE_FORM.match(dotted(key))):
        # Elsewhere, a valid config has a secret only in a URL. Prompts and stop strings are what the model reads.
        is_url = isinstance(value, str) and (is_address(key) or key[-1:] == ("path",))
        return hide_secrets(value, hide) if is_url and ("://" in value or value.startswith("${")) else value
    names = [part for part in key[section[0].count(".") :] if isinstance(part, str)]
    names += [flag] if flag and not str(value).startswith("--") else []
    suspicion = _suspicion(names, str(value))
    if is_long_number:
        counts_tokens = not {"token", "tokens"}.isdisjoint(words_of(names[-1])) and abs(value) < 10**7
        return hide(str(value)) if suspicion is Suspicion.CERTAIN and not counts_tokens else value
    return hide_secrets(value, hide, suspicion, names[-1])


def _suspicion(names: list[str], value: str) -> Suspicion:
    """`names` lead from a section such as `params` to a value."""
    *around, name = names
    own = suspicion_of(name)
    if own is Suspicion.CERTAIN:
        is_switch = value.lower() in ("0", "1", "true", "false")  # as in HF_HUB_DISABLE_IMPLICIT_TOKEN
        is_file = re.fullmatch(r"~?/[\w./-]+\.(?:json|pem)", value)  # as in GOOGLE_APPLICATION_CREDENTIALS
        return Suspicion.NONE if is_switch or is_file else own
    describes = not _DESCRIBING.isdisjoint(words_of(name)[-1:]) and all(map(is_wordlike, value.split("/")))
    if describes:
        return Suspicion.NONE
    if any(suspicion_of(outer) is Suspicion.CERTAIN for outer in around):
        return Suspicion.CERTAIN
    # Any variable or header may be a credential, whatever it is called.
    if _is_variable_or_header(names):
        if _ORDINARY_VARIABLE.fullmatch(name):
            return own
        return Suspicion.CERTAIN if words_of(name)[-1:] in (["key"], ["token"]) else Suspicion.SOME
    return Suspicion.SOME if Suspicion.SOME in map(suspicion_of, around) else own


def _is_variable_or_header(names: list[str]) -> bool:
    """In `params`, an `env` may also hold the settings of an episode's environment, whose names are not in capitals."""
    last_words = [word for name in names[-2:] for word in words_of(name)[-1:]]
    if names[0] == "env" or "headers" in last_words:
        return True
    return len(names) > 1 and words_of(names[-2])[-1:] in (["env"], ["environ"]) and names[-1].isupper()
