"""Judges by a setting's name and by the look of its value whether it may be a secret."""

import re
from collections.abc import Callable
from enum import Enum
from functools import lru_cache

MASK = "<masked>"
Hide = Callable[[str], str]
"""Takes a secret, and gives what stands in its place."""


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_CERTAIN = re.compile(
    r"secret|passw|passphrase|passcode|credential|authorization|cookie|connection_?str"
    r"|(?:api|access|private|account|license|subscription)_?key|(?:api|access|auth|hf|hub|refresh|session)_?token(?!i)"
    r"|(?:^|_)(?:auth|bearer|creds?|jwt|oauth|sas)(?:_|$)|(?:^|_)(?:dsn|hmac|login|(?:pg)?pass|pat|pin|pw|pwd)$"
)
_KEY_WORDS = _set("key keys token tokens")
_SIGNATURES = _set("sig signature")  # of a request, or of a function
# `api_key_env` and `token_file` say where a secret is, and `auth_type` of what kind.
_ABOUT_A_SECRET = _set("dir endpoint env field file len length method mode name path scheme type uri url var variable")
# `answer_key` names a column, and `eos_token` belongs to a vocabulary.
_OF_DATA = _set(
    "answer begin bos cache chosen cls column completion content data end eos eot field gold group image input label "
    "mask messages metric negative no output pad positive primary prompt question reference rejected response result "
    "reward score sep solution sort special start step stop target text think truth unk yes "
    "banned delimiter dict expected forbidden json loss penalty phrases required separator split weighting"
)
# These outweigh the words above, as in `reward_server_key`.
_OF_A_SERVICE = _set("api client judge server service")
_DIGESTS = _set("checksum commit digest fingerprint hash id md5 rev revision seed sha sha1 sha256 version")
ISSUED = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:sk|pk|rk|xai|glpat|xox[a-z])-[\w-]{16,}|(?:hf|gh[oprsu]|gsk)_[A-Za-z0-9]{20,}"
    r"|github_pat_\w{20,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|(?<![_-])eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*)"
)
"""The forms in which well-known services issue their keys."""
_WORD = re.compile(
    r"(?:[a-z]{1,14}|[A-Z]{1,6}|[A-Z]?[a-z]{1,12}(?:[A-Z][a-z]{2,12}){0,3})(?:\d{1,2}[A-Za-z]?|\d{3})?"
    r"|(?:\d{1,4}[A-Za-z]?|20\d\d[01]\d[0-3]\d)?"  # a number, a size or a date
)
_PLAIN = re.compile(r"|[-+]?\d{1,7}(?:[.,:]\d{1,7})*(?:e-?\d+)?[A-Za-z]{0,3}|[A-Z]?[a-z]{1,10}|[A-Z]{1,8}|[~.]{0,2}/.*")


class Suspicion(Enum):
    """What a setting's name says of its value."""

    NONE = "a secret only if it looks like one"
    SLIGHT = "a secret if it is one long word that no person would choose"
    SOME = "a secret unless it is a number, a word or a path"
    CERTAIN = "a secret whatever it looks like"


def mask(secret: str) -> str:
    return MASK


def words_of(name: str) -> list[str]:
    """The words of `apiKey`, `X-Api-Key` or `API_KEY_2`, in lower case."""
    return re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name[-200:]).lower())


@lru_cache(1024)
def suspicion_of(name: str) -> Suspicion:
    words = [word.rstrip("0123456789") for word in words_of(name)]
    if not words or words[-1] in _ABOUT_A_SECRET:
        return Suspicion.NONE
    if _CERTAIN.search("_".join(words)):
        return Suspicion.CERTAIN
    if _KEY_WORDS.isdisjoint(words):
        is_run_together = words[-1].endswith(("key", "token"))  # as `openaikey` is
        return Suspicion.SLIGHT if words[-1] in _SIGNATURES or is_run_together else Suspicion.NONE
    if not _OF_DATA.isdisjoint(words) and _OF_A_SERVICE.isdisjoint(words[-2:]):
        return Suspicion.SLIGHT
    return Suspicion.CERTAIN if words[-1] in ("key", "token") and words != ["key"] else Suspicion.SOME


def is_suspect(value: str, suspicion: Suspicion) -> bool:
    """Whether all of `value` may be a secret, under a name that makes it less than certain."""
    if suspicion is Suspicion.SLIGHT:
        is_one_word = bool(re.fullmatch(r"[\w.+/=~-]{8,}", value, re.ASCII))
        return is_one_word and (_calls_itself_secret(value) or not is_wordlike(value.replace("/", "-")))
    return suspicion is Suspicion.SOME and not is_plain(value) and not _is_column(value)


def _calls_itself_secret(value: str) -> bool:
    return bool(re.search("(?i)s[e3]cr[e3]t|passw|^sk-", value))


def _is_column(value: str) -> bool:
    """Whether `value` is a name such as `ground_truth` or `final_answer`."""
    is_name = re.fullmatch("[a-z]{1,12}(?:_[a-z]{1,12}){1,2}", value) and suspicion_of(value) is Suspicion.NONE
    return bool(is_name) and not _OF_DATA.isdisjoint(value.split("_"))


def is_special_token(value: str) -> bool:
    return bool(re.fullmatch(r"<[^<>]{1,30}>|\[/?[A-Z_]{1,30}\]|\W{1,4}", value))


def is_plain(value: str) -> bool:
    """Whether `value` is a number, one short word, a path or a special token, as settings are."""
    return bool(_PLAIN.fullmatch(value) or is_special_token(value)) and not is_random(value)


def is_wordlike(text: str) -> bool:
    """Whether `text` reads as a name that a person chose, such as `get_reward` or `Qwen2.5-7B-Instruct`."""
    return len(text) <= 64 and all(_WORD.fullmatch(word) for word in re.split(r"[-_.:,+ ]", text))


def is_random(value: str, name: str = "") -> bool:
    """Whether all of `value` looks drawn at random, as keys are. Under a `name` such as `revision`, it is a digest."""
    if not re.fullmatch(r"[\w+/=-]{20,}", value, re.ASCII) or not _DIGESTS.isdisjoint(words_of(name)[-1:]):
        return False
    if re.fullmatch(r"[0-9a-f]{32,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", value, re.IGNORECASE):
        return not value.isdecimal()
    runs = re.findall(r"[A-Za-z0-9]{16,}", value)
    return any(len(re.findall(r"\d+", run)) > 1 and run not in (run.lower(), run.upper()) for run in runs)
