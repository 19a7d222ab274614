"""Tells a URI from a path, and keeps the credentials in one out of sight."""

import re
from urllib.parse import unquote

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# Matches "user:password@" up to the last "@", because people leave the "/" or "@" in a secret key unescaped.
# In "hdfs://host:8020/a@b", the colon starts a port and not a password.
_LOGIN = re.compile(r"(?<=://)(?!(?<=hdfs://)[^/:]*:\d+/)[^/:?]*:(.*)@", re.DOTALL)
_SECRET_OPTION = re.compile(r"(sig|[^=]*(?:secret|token|passw|key|signature)[^=]*)=(.*)", re.IGNORECASE)


def is_uri(place: str) -> bool:
    """Whether `place` names an object store, as opposed to a path."""
    return bool(_URI.match(place)) and not place.startswith("file://")


def without_credentials(place: str) -> str:
    """`place` without its login and its secret query options, so that it may be shown or stored."""
    if not is_uri(place):
        return place
    address, _, query = _LOGIN.sub("", place).partition("?")
    options = "&".join(option for option in query.split("&") if not _SECRET_OPTION.match(option))
    return f"{address}?{options}" if options else address


def scrubbed(message: str, uri: str) -> str:
    """`message` without any of the secrets in `uri`."""
    message = message.replace(uri, without_credentials(uri))
    secrets = [found[2] for option in re.split("[?&]", uri) if (found := _SECRET_OPTION.match(option))]
    if login := _LOGIN.search(uri):
        secrets += [login[1], login[0].partition(":")[0]]
    for secret in filter(None, secrets):
        for form in (secret, unquote(secret)):
            message = re.sub(rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])", "***", message)
    return message
