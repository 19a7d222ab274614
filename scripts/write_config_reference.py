"""Writes the keys in docs/config.md, and the JSON Schema, from the config's models. A test fails while they differ."""

import json
import re
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from chatflow.compiler.flows import built_in_flows
from chatflow.config.schema import Config
from chatflow.roles.registry import BUILT_IN

PAGE = Path(__file__).parent.parent / "docs/config.md"
SCHEMA = Path(__file__).parent.parent / "chatflow/config/schema.json"
KEYS = re.compile(r"(?<=<!-- scripts.write_config_reference writes from here -->\n).*(?=<!-- to here -->)", re.S)
# The schema lets these keys be any text, since the names that they take are looked up later.
LOOKED_UP = {
    "compute_flow": [*built_in_flows(), "FILE.py:FUNCTION", "MODULE:FUNCTION"],
    "models.NAME.role": [*BUILT_IN, "FILE.py:CLASS", "MODULE:CLASS"],
}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def section_in(annotation):
    """The section that a field holds, and what stands between the field's key and the section's."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, ""
    step = {dict: ".NAME", tuple: "[]"}.get(typing.get_origin(annotation), "")
    found = next(filter(None, map(section_in, typing.get_args(annotation))), None)
    return found and (found[0], step + found[1])


def either(choices):
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def allowed(schema):
    """The kinds of value that a piece of JSON Schema allows, each in words."""
    match schema:
        case {"anyOf": [{"type": "array", "items": {}} as listed, _, _, *_]}:  # one entry may stand for the list
            return [*allowed(listed["items"]), "a list of those", "`null`"]
        case {"anyOf": options}:
            return list(dict.fromkeys(words for option in options for words in allowed(option)))
        case {"enum": values}:
            return [f"`{value}`" for value in values]
        case {"const": value}:
            return [f"`{value}`"]
        case {"type": "null"}:
            return ["`null`"]
        case {"type": "boolean"}:
            return ["`true`", "`false`"]
        case {"type": "integer" | "number" as kind}:
            bounds = " and ".join(f"{sign} {schema[bound]:g}" for bound, sign in BOUNDS.items() if bound in schema)
            return [f"{kind} {bounds}".strip()]
        case {"type": "string"}:
            return ["name" if "pattern" in schema else "text"]
        case {"type": "array", "prefixItems": items}:
            return [f"[{', '.join(either(allowed(item)) for item in items)}]"]
        case {"type": "array", "items": items}:
            return [f"[{either(allowed(items))}, …]"]
        case {"type": "object"} | {"$ref": _}:
            return ["mapping"]
    raise ValueError(f"the reference has no words for {schema}")


def tables(section, key, described):
    described[section], rows, below = key, [], []
    properties = section.model_json_schema()["properties"]
    for name, field in section.model_fields.items():
        text, held = " ".join((field.description or "").split()), section_in(field.annotation)
        dotted = f"{key}.{name}".lstrip(".")
        if held and held[0] in described:
            text = f"{text} Its keys are those of `{described[held[0]]}`.".strip()
        elif held:
            below += tables(held[0], dotted + held[1], described)
        if not (held and isinstance(field.default, BaseModel)):
            default = (field.json_schema_extra or {}).get("default", field.default)
            shown = "required" if field.is_required() else f"`{json.dumps(default)}`"
            choices = [each for each in allowed(properties[name]) if each != "`null`" or not field.is_required()]
            if dotted in LOOKED_UP:
                choices = [f"`{choice}`" for choice in LOOKED_UP[dotted]] + choices[1:]
            rows.append(f"| `{name}` | {shown} | {either(choices)} | {text} |")
    return [
        f"### `{key}`" if key else "### Top level",
        "",
        "| Key | Default | Allowed values | Meaning |",
        "|---|---|---|---|",
        *rows,
        "",
        *below,
    ]


def page():
    return KEYS.sub(lambda _: "\n".join(["", *tables(Config, "", {}), ""]), PAGE.read_text())


class AsWritten(GenerateJsonSchema):
    """Draft 7, which editors know best, of what the config's reader accepts."""

    def field_title_should_be_set(self, schema):
        return False

    def float_schema(self, schema):
        as_text = {"type": "string", "pattern": r"^[-+]?\d*\.?\d+[eE][-+]?\d+$"}  # to YAML 1.1, 2e-5 is text
        return {"anyOf": [super().float_schema(schema), as_text]}

    def tuple_schema(self, schema):
        listed = super().tuple_schema(schema)
        return {"items" if key == "prefixItems" else key: value for key, value in listed.items()}

    def dict_schema(self, schema):
        mapping = super().dict_schema(schema)
        return mapping | {"additionalProperties": False} if "patternProperties" in mapping else mapping


def schema():
    generated = Config.model_json_schema(ref_template="#/definitions/{model}", schema_generator=AsWritten)
    definitions = generated.pop("$defs")
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "chatflow config"}
    return json.dumps(heading | generated | heading | {"definitions": definitions}, indent=1) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
    SCHEMA.write_text(schema())
