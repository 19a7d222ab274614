"""Puts the values of environment variables in place of a config's `${env:NAME}`."""

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from chatflow.config.addresses import SCHEME
from chatflow.config.document import Key, dotted
from chatflow.config.redaction import is_address, literal_secrets, map_leaves, takes_references
from chatflow.config.schema import Config, Written
from chatflow.config.secret_rules import MASK
from chatflow.config.secret_text import REFERENCE
from chatflow.records.errors import Refused

Describe = Callable[[Key, str], str]
"""Makes the message for a problem at a key."""
_LONGEST_URL = 8192
_NO_SERVER = "http://unset.invalid"  # stands for an address that is not known, and that nothing will call


def _plain_message(key: Key, problem: str) -> str:
    return f"{dotted(key)}: {problem}"


def resolved(config: Config, message: Describe = _plain_message) -> Config:
    """`config` with the value of each variable that is set. `Config.written` keeps the texts that this changes."""
    written: dict[Key, Written] = {}

    def resolve(key: Key, value: Any) -> Any:
        if not (isinstance(value, str) and ("${env:" in value or MASK in value) and takes_references(key)):
            return value
        try:
            written[key] = Written(value, _value_of(key, value))
        except Refused as error:
            raise Refused(message(key, str(error))) from None
        return written[key].value

    values = map_leaves(config.model_dump(exclude_unset=True), resolve)
    return Config.model_validate(values).with_written(written) if written else config


def require_values(
    config: Config, is_needed: Callable[[Key], bool] = lambda key: True, message: Describe = _plain_message
) -> None:
    """Refuses a config that has a mask, or a variable that is not set, at a key that `is_needed`."""
    problems = [(key, _problem(key, each.text)) for key, each in config.written.items() if is_needed(key)]
    if lines := [message(key, problem) for key, problem in problems if problem]:
        raise Refused("\n".join(lines[:10]))


def secrets_of(config: Config) -> dict[str, str]:
    """The config's secrets, each with what a message shows in its place, for `scrubbing.remember`."""
    names = [name for each in config.written.values() for name in REFERENCE.findall(each.text)]
    variables = {os.environ[name]: f"${{env:{name}}}" for name in names if name in os.environ}
    return literal_secrets(config.model_dump()) | variables


def _value_of(key: Key, text: str) -> str:
    if "${env:" in REFERENCE.sub("", text).replace("$${env:", ""):
        raise Refused("write a reference as ${env:NAME}, with a name of letters, digits and _, or $${env: for the text")
    is_server = is_address(key) and key != ("output_dir",)
    if _problem(key, text):
        return _NO_SERVER if is_server else text
    value = re.sub(rf"{REFERENCE.pattern}|\$\$(?=\{{env:)", _expansion, text)
    if not is_address(key) or "://" in value:
        return value
    if is_server:
        raise Refused(f"{text} gives no URL; here, a variable can stand only for a server's address")
    if not value.strip():
        raise Refused(f"{text} is empty; set the variable to a folder for the run")
    return os.path.abspath(os.path.expanduser(value))


def _problem(key: Key, text: str) -> str | None:
    if MASK in text:
        return (
            f"its secret was masked when this config was stored; pass {dotted(key)}=VALUE, "
            "or write ${env:NAME} there and set that variable"
        )
    if unset := [name for name in REFERENCE.findall(text) if name not in os.environ]:
        return f"the environment variable {unset[0]} is not set; export it where this command runs"
    return None


def _expansion(found: re.Match[str]) -> str:
    """In a URL's login or as an option's value, characters such as `/` and `&` are percent-encoded."""
    if not found[1]:
        return "$"
    value = os.environ[found[1]]
    if len(found.string) > _LONGEST_URL:
        return value
    before, after = (REFERENCE.sub("x", text) for text in (found.string[: found.start()], found.string[found.end() :]))
    in_login = re.fullmatch(rf"{SCHEME}[^/?#@]*", before) and re.match(r"[^/?#]*@", after)
    in_option = re.fullmatch(r"\S*[?&][\w.-]+=", before) and re.match(rf"{SCHEME}|\$\{{", found.string)
    if not (in_login or in_option):
        return value
    return quote(os.fsencode(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", value)), safe=":%")
