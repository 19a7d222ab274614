"""Keeps the secrets that this process knows of out of messages, logs and errors."""

import base64
import json
import logging
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from chatflow.config.secret_rules import MASK, Suspicion, is_plain, is_wordlike, suspicion_of
from chatflow.config.secret_text import REFERENCE, hide_secrets
from chatflow.records.errors import ChatflowError, RunFailed

_SHORTEST = 4  # a shorter value would be found in any text
_DISTINCT = 8  # from this length on, a value is also found inside a longer word
_CUT = 12  # so much of a key's beginning is taken for the key, in a quotation that was cut short

_known: dict[str, str] = {}  # each spelling of each secret, and what is shown in its place


def scrub(text: str) -> str:
    """`text` without the secrets that were remembered, however they are quoted or escaped."""
    present = sorted((form for form in _known if form[:_CUT] in text), key=len, reverse=True)
    if not present:
        return text

    def shown(found: re.Match[str]) -> str:
        return found[0] if found["kept"] else _known.get(found[0], MASK)

    whole = [re.escape(form) if len(form) >= _DISTINCT else _as_a_word(form) for form in present]
    cut = [rf"{re.escape(form[:_CUT])}[\w+/=-]*" for form in present if _is_key(form)]
    return re.sub("|".join([f"(?P<kept>{MASK}|{REFERENCE.pattern})", *whole, *cut]), shown, text)


def scrub_values(value: Any) -> Any:
    """A copy of JSON's lists and mappings with `scrub` applied to each text."""
    if isinstance(value, dict):
        return {name: scrub_values(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub_values(item) for item in value]
    return scrub(value) if isinstance(value, str) else value


def remember(secrets: Mapping[str, str]) -> None:
    """From now on, `scrub` and the `chatflow` logger replace each of these secrets by the text that it maps to."""
    for secret, shown in secrets.items():
        for part in _parts(secret):
            _known.update({form: shown for form in _spellings(part) if len(form) >= _SHORTEST})
    logging.getLogger("chatflow").addFilter(_scrub_record)


def secrets_in(text: str, suspicion: Suspicion = Suspicion.NONE) -> dict[str, str]:
    """The secrets in `text`, for `remember`."""
    found: dict[str, str] = {}
    hide_secrets(text, lambda secret: found.setdefault(secret, MASK), suspicion)
    return found


def remember_environment() -> None:
    """Remembers the keys that libraries and users' code take from the environment, such as `HF_TOKEN`."""
    for name, value in os.environ.items():
        if suspicion_of(name) is Suspicion.CERTAIN and len(value) >= _DISTINCT and not value.startswith("/"):
            remember({value: MASK})
        elif "://" in value:
            remember({secret: MASK for secret in secrets_in(value) if not is_wordlike(secret) or ":" in secret})


@contextmanager
def scrubbing() -> Iterator[None]:
    """No error leaves the block with a secret in it. Those that were remembered inside it are then forgotten."""
    before = dict(_known)
    remember_environment()
    try:
        yield
    except Exception as error:
        if not _scrub_error(error):
            raise
        failure = RunFailed(scrub("".join(traceback.format_exception(error))).rstrip())
        raise failure from None
    finally:
        _known.clear()
        _known.update(before)


def _scrub_error(error: BaseException) -> bool:
    """Rewrites `error` and its causes, and drops causes that cannot be rewritten. Says whether it is still unsafe."""
    chain = [error]
    for each in chain:
        each.args = tuple(scrub(part) if isinstance(part, str) else part for part in each.args)
        chain += [cause for cause in (each.__cause__, each.__context__) if cause and cause not in chain]
    if any(map(_quotes_a_secret, chain[1:])):
        error.__cause__ = error.__context__ = None
    return not isinstance(error, ChatflowError) and _quotes_a_secret(error)


def _quotes_a_secret(error: BaseException) -> bool:
    text = "".join(traceback.format_exception(error, limit=0, chain=False))
    return scrub(text) != text


def _scrub_record(record: logging.LogRecord) -> bool:
    if _known:
        record.msg, record.args = scrub(record.getMessage()), ()
        if record.exc_info:
            record.exc_text = scrub(logging.Formatter().formatException(record.exc_info))
            record.exc_info = None
    return True


def _parts(secret: str) -> Iterator[str]:
    """The secret, and those pieces of it that a message may quote alone."""
    yield secret
    yield secret.strip()
    if "://" in secret:
        if found := re.fullmatch(r"(https?://)(?:[^/@]*@)?([^/]*(/[^?#]{7,}))(?:[?#].*)?", secret):
            yield from (found[1] + found[2], found[3])  # as messages name a server, and as it sees a request
        for inner in secrets_in(secret).keys() - {secret}:
            yield from _parts(inner) if "://" not in inner else [inner]
    elif re.match(r"(?i)(bearer|basic|token) ", secret):
        yield secret.partition(" ")[2]
    elif "\n" in secret.strip():
        yield from (line.strip() for line in secret.splitlines() if len(line) >= _CUT)
    elif ":" in secret:  # a login, which HTTP sends in base64
        user, _, password = secret.partition(":")
        yield from [password] if is_plain(user) else [user, password]
        yield base64.b64encode(unquote(secret).encode(errors="replace")).decode()


def _spellings(secret: str) -> set[str]:
    spellings = set()
    for text in (secret, unquote(secret)):
        data = text.encode(errors="replace")
        escaped = json.dumps(text)[1:-1]
        spellings |= {text, quote(data), quote(data, safe=""), quote_plus(data), repr(text)[1:-1], repr(data)[2:-1]}
        spellings |= {escaped, escaped.replace("/", r"\/")}
    return spellings


def _as_a_word(form: str) -> str:
    return rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])"


def _is_key(form: str) -> bool:
    """Not so for a URL, a path or a name, whose beginning it shares with others that are no secret."""
    return len(form) > _CUT and bool(re.fullmatch(r"\w[\w+/=.-]*", form)) and not is_wordlike(form.replace("/", "-"))
