"""Tells a URI from a path, and finds the credentials in one."""

import re
from urllib.parse import unquote

from chatflow.config.secret_rules import ISSUED, MASK, Hide, Suspicion, is_plain, is_wordlike, suspicion_of, words_of

SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,30}://"
_URI = re.compile(SCHEME)
# Matches "user:password@" up to the last "@", because people leave the "/" or "@" in a secret key unescaped.
_LOGIN = re.compile(r"([^/:?]*:.*)@", re.DOTALL)
_HOST_AND_PORT = re.compile(r"[^/:?@]*:\d+[/?]|\[[0-9A-Fa-f:.]+\]")
_BUCKETS = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "wasb", "wasbs")
_STORES = (*_BUCKETS, "hdfs", "viewfs", "file")
_ORDINARY_OPTION = re.compile(
    r"(api[-_])?version|model|format|lang|task|region|scheme|endpoint(_override)?|allow_\w+|tls_\w+|\w+_seconds"
    r"|location|project_id|(blob|dfs)_storage_\w+|credential_kind|(tenant|client)_id|user|kerb_ticket"
    r"|mode|metric|dataset|split"
)
# What ends a name such as `v1alpha1`, `aime2024` or `getRewardV2`.
_EDITION = re.compile(r"(?<=\d)(?:alpha|beta)\d?$|(?<=[a-z])(?:20\d\d|V\d)$")
_BEFORE_A_TOKEN = ("hook", "hooks", "webhook", "webhooks")


def is_uri(place: str) -> bool:
    """Whether `place` names an object store, as opposed to a path."""
    return bool(_URI.match(place)) and not place.startswith("file://")


def hide_credentials(url: str, hide: Hide) -> str:
    """`url` with `hide` applied to its login, and to each option and each part of its path that may be a secret.

    The path in an object store is the name of a folder, and stays.
    """
    scheme, login, address, query = _split(url)
    if scheme.removesuffix("://").lower() not in _STORES:
        host, *parts = address.split("/")
        pairs = zip(["", *parts], parts, strict=False)
        address = "/".join([host, *(hide(part) if _is_token(part, before) else part for before, part in pairs)])
    query = re.sub(r"(?<=[?&#])[^&#]+", lambda option: _hide_option(option[0], hide), query)
    return scheme + (f"{hide(login)}@" if login else "") + address + query


def without_credentials(place: str) -> str:
    """`place` without its login and its secret options, so that it may be shown or stored."""
    if not is_uri(place):
        return place
    address, _, query = hide_credentials(place, lambda _: MASK).replace(f"://{MASK}@", "://", 1).partition("?")
    options = "&".join(option for option in query.split("&") if MASK not in option)
    return f"{address}?{options}" if options else address


def login_of(url: str) -> str:
    """`user:password`, a lone token, or nothing."""
    return _split(url)[1]


def scrubbed(message: str, uri: str) -> str:
    """`message` without any of the secrets in `uri`."""
    message = message.replace(uri, without_credentials(uri))
    secrets: list[str] = []

    def collect(secret: str) -> str:
        secrets.append(secret)
        return secret

    hide_credentials(uri, collect)
    for secret in filter(None, [*secrets, *login_of(uri).split(":", 1)]):
        for form in (secret, unquote(secret)):
            message = re.sub(rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])", MASK, message)
    return message


def _split(url: str) -> tuple[str, str, str, str]:
    """The scheme with its `://`, the login, the host with the path, and the options with their `?` or `#`."""
    scheme = found[0] if (found := _URI.match(url)) else ""
    rest, kind = url[len(scheme) :], scheme.removesuffix("://").lower()
    # In "hdfs://host:8020/a@b", the colon starts a port. A bucket has none.
    login = None if kind not in _BUCKETS and _HOST_AND_PORT.match(rest) else _LOGIN.match(rest)
    if not login and kind not in _STORES:  # a user name without a password is a token, but Azure's is a container
        login = re.match(r"([^/?#]+)@", rest)
    rest = rest[login.end() :] if login else rest
    address = re.split(r"\?" if kind in _STORES else "[?#]", rest, maxsplit=1)[0]
    return scheme, login[1] if login else "", address, rest[len(address) :]


def _hide_option(option: str, hide: Hide) -> str:
    name, equals, value = option.partition("=")
    if not value.strip("="):  # a flag, or a token alone
        return hide(option) if _is_token(name, "") else option
    if _ORDINARY_OPTION.fullmatch(name):
        return name + equals + (hide(value) if "@" in unquote(value) or ISSUED.search(value) else value)
    is_secret = name.lower() == "code" or suspicion_of(name) is not Suspicion.NONE or not is_plain(value)
    return name + equals + (hide(value) if is_secret else value)


def _is_token(part: str, before: str) -> bool:
    """Whether a part of a URL's path may be a secret: it is no ordinary name, or it is announced as one."""
    if before.lower() in (*_BEFORE_A_TOKEN, "key", "token", "secret", "apikey"):
        return bool(part)
    words = words_of(part)
    is_labelled = len(words) > 1 and not {"token", "secret", "key"}.isdisjoint(words) and len(part) > 15
    return is_labelled or not is_wordlike(_EDITION.sub("", re.sub(r"[{}]", "", part))) or bool(ISSUED.search(part))
