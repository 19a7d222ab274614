"""The built-in reward `judge`, which asks an OpenAI-compatible server to score each sample by a rubric."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from chatflow.config.secret_text import REFERENCE
from chatflow.data.image_values import is_pil_image
from chatflow.data.images import IMAGE_NAME, is_parts, naming_images
from chatflow.data.mapping import FIELD
from chatflow.records.errors import Refused, suggest
from chatflow.rewards.endpoint import JsonEndpoint, ServerError
from chatflow.rewards.verdicts import NoVerdict, VerdictReader

_PATH = "/chat/completions"
_REPLY = '{"choices": [{"message": {"content": ...}}]}'
_WORTH_A_RETRY = (408, 409, 425, 429)  # of the statuses below 500
_UNFINISHED = {  # by the reply's finish_reason
    "length": "was cut off before the end of its reply; raise params.request.max_tokens",
    "content_filter": "was stopped by its server's content filter",
    **dict.fromkeys(("error", "abort"), "was stopped by its server before the end of its reply"),
}
_NEEDED = {
    "base_url": "give the server's address, such as http://localhost:8000/v1",
    "model": "name a model that the server has",
    "rubric": "write what the judge is asked, with {prompt} and {completion} in it",
}

_Text = Annotated[str, StringConstraints(min_length=1)]
_HeaderText = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\s*[ -~]*\s*$")]


class _Settings(BaseModel):
    """The `params` of a judge's entry."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    base_url: _Text
    model: _Text
    rubric: _Text
    api_key: _HeaderText | None = None
    headers: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], _HeaderText] = {}
    scale: tuple[float, float] | None = None
    pattern: re.Pattern[str] | None = None
    request: dict[str, Any] = {}


class Judge:
    """A reward function that makes one chat completion for each sample. `key` is its entry's place in the config."""

    def __init__(self, params: Mapping[str, Any], timeout: float, key: str) -> None:
        self._key = f"{key}.params"
        self._settings = settings = _read_settings(params, self._key)
        self._reader = VerdictReader(settings.pattern, settings.scale)
        headers = ({"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}) | settings.headers
        self._endpoint = JsonEndpoint(_url(settings.base_url), timeout, f"{self._key}.base_url", _REPLY, headers)
        self.address = self._endpoint.address

    def check_rubric(self, offered: Collection[str]) -> None:
        """Refuses a rubric that names something other than the completion and the `offered` values of a row."""
        known = [*(name for name in offered if name != "solution_str"), "completion"]
        for name in rubric_fields(self._settings.rubric):
            if not {name.lower(), name.lower().partition(".")[0]} & {each.lower() for each in known}:
                raise Refused(
                    f"{self._key}.rubric: {{{name}}} is no column of the data; {suggest(name, known)} "
                    f"(for the text itself, write {{{{{name}}}}})"
                )

    def __call__(self, solution_str: str, **row: Any) -> dict[str, Any]:
        """The score with the judge's reply. Without a verdict the score is None, and `failure` says why."""
        completion = _as_text(row.get("env_transcript") or solution_str)
        messages = [{"role": "user", "content": self._filled_rubric(row | {"completion": completion})}]
        if instruction := self._reader.instruction(completion):
            messages.insert(0, {"role": "system", "content": instruction})
        reply, finish_reason = self._ask(messages)
        try:
            if finish_reason in _UNFINISHED:
                raise NoVerdict(_UNFINISHED[finish_reason])
            return {"score": self._reader.read(reply, completion), "reason": reply}
        except NoVerdict as error:
            return {"score": None, "reason": reply, "failure": f"it {error}"}

    def _filled_rubric(self, row: Mapping[str, Any]) -> str:
        """The rubric with the row's values in its fields. Braces inside a value stay as they are."""

        def replace(match: re.Match[str]) -> str:
            if match[1]:
                return f"{{{match[1]}}}"
            if (value := _lookup(row, match[2])) is None:
                error = ServerError(f"was not asked, since this row has no value for the rubric's {match[0]}")
                error.is_final = True
                raise error
            return _as_text(value)

        return FIELD.sub(replace, self._settings.rubric)

    def _ask(self, messages: list[dict[str, str]]) -> tuple[str, str]:
        """The reply's text, and its finish reason."""
        options = {name: v for name, v in ({"temperature": 0} | self._settings.request).items() if v is not None}
        try:
            answer = self._endpoint.post({"model": self._settings.model, "messages": messages, **options})
        except ServerError as error:
            if error.status and error.status < 500 and error.status not in _WORTH_A_RETRY:
                error.is_final = error.retry_after is None
            if error.status == 401 and not self._settings.api_key:
                error.args = (f'{error} (it was sent no key; set {self._key}.api_key to "${{env:NAME}}")',)
            raise
        try:
            choice = answer["choices"][0]
            text = choice["message"].get("content") or choice["message"].get("refusal") or ""
            if not isinstance(text, str):
                text = "".join(part["text"] for part in text if part["type"] == "text")
            return text, str(choice.get("finish_reason"))
        except (LookupError, TypeError, AttributeError):
            raise self._endpoint.malformed(json.dumps(answer).encode()) from None


def rubric_fields(rubric: str) -> list[str]:
    return [match[2] for match in FIELD.finditer(rubric) if match[2]]


def _read_settings(params: Mapping[str, Any], key: str) -> _Settings:
    try:
        settings = _Settings.model_validate(dict(params))
    except ValidationError as failure:  # its text would quote the values
        error = min(failure.errors(), key=lambda each: each["type"] != "extra_forbidden")
        name, problem = str(error["loc"][0]), error["msg"]
        if error["type"] == "extra_forbidden":
            problem = f"the judge has no such setting; {suggest(name, _Settings.model_fields)}"
            problem += " (the server's own options, such as max_tokens, go under request)"
        elif error["type"] == "missing" and name in _NEEDED:
            problem = f"missing; {_NEEDED[name]}"
        elif error["type"] == "string_pattern_mismatch":
            problem = "has a character that an HTTP header cannot hold; check it for a line break or a quotation mark"
        elif name == "scale":
            problem = "write the lowest and the highest score, as in [0, 10]"
        raise Refused(f"{key}.{name}: {problem}") from None
    if "completion" not in rubric_fields(settings.rubric):
        raise Refused(f"{key}.rubric: the judge would never see a completion; write {{completion}} where it belongs")
    if settings.api_key and re.match(r"\w+://[^/?#]*@", settings.base_url.strip()):
        raise Refused(f"{key}.api_key: the login in base_url would be sent in its place; remove one of them")
    if settings.scale and settings.scale[0] >= settings.scale[1]:
        raise Refused(f"{key}.scale: write the lowest and the highest score, as in [0, 10]")
    if settings.pattern and settings.pattern.groups != 1:
        raise Refused(rf"{key}.pattern: it needs exactly one group, around the score, as in 'Rating: (\d+)'")
    if taken := sorted(settings.request.keys() & {"messages", "model", "n", "stream"}):
        raise Refused(f"{key}.request.{taken[0]}: the judge sets this itself; remove it")
    return settings


def _url(base_url: str) -> str:
    if REFERENCE.search(base_url):  # an unset ${env:NAME}, as commands that never score allow
        return "http://unset.invalid"
    try:
        parts = urlsplit(base_url.strip())
    except ValueError:
        return base_url  # for the endpoint to refuse
    return parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()


def _lookup(row: Any, name: str) -> Any:
    """The value of a rubric's field. As in `data.template`, letter case is ignored and dots reach into a column."""
    if not isinstance(row, Mapping):
        return None
    values = {str(key).lower(): value for key, value in row.items()}
    outer, dot, inner = name.lower().partition(".")
    if name in row or name.lower() in values or not dot:
        return row.get(name, values.get(name.lower()))
    return _lookup(values.get(outer), inner)


def _json_fallback(value: Any) -> str:
    return IMAGE_NAME if is_pil_image(value) else str(value)


def _as_text(value: Any) -> str:
    """A value as the judge reads it. An image is only named, and a value that is no text or chat is JSON.

    A chat of several messages has a paragraph for each, which begins with its role.
    """
    if isinstance(value, str):
        return value
    if is_parts(value):
        return naming_images(value)
    if not (isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value)):
        return json.dumps(value, ensure_ascii=False, default=_json_fallback)
    texts = [" ".join(_as_text(each[part]) for part in ("content", "tool_calls") if each.get(part)) for each in value]
    if len(value) == 1:
        return texts[0]
    return "\n\n".join(f"{message['role']}: {text}" for message, text in zip(value, texts, strict=True))
