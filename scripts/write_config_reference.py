"""Writes docs/config.md and the JSON Schema from the config's models. A test fails while they differ."""

import json
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from chatflow.config.schema import Config

PAGE = Path(__file__).parent.parent / "docs/config.md"
SCHEMA = Path(__file__).parent.parent / "chatflow/config/schema.json"
INTRODUCTION = """# Config reference

A config is YAML. Input paths in it are relative to the file; `output_dir` and paths on the command line are relative to
the working directory. `key=value` after the file overrides a key, as in `models.actor.optimizer.lr=2e-5`. Unknown and
duplicate keys are refused. `scripts/write_config_reference.py` writes this page.

`chatflow init` puts a JSON Schema beside the config, and names it in the first line. An editor with the YAML language
server then completes and checks the keys. For another config, copy [schema.json](../chatflow/config/schema.json).
"""


def section_in(annotation):
    """The section that a field holds, and what stands between the field's key and the section's."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, ""
    step = {dict: ".NAME", tuple: "[]"}.get(typing.get_origin(annotation), "")
    found = next(filter(None, map(section_in, typing.get_args(annotation))), None)
    return found and (found[0], step + found[1])


def tables(section, key, described):
    described[section], rows, below = key, [], []
    for name, field in section.model_fields.items():
        text, held = " ".join((field.description or "").split()), section_in(field.annotation)
        if held and held[0] in described:
            text = f"{text} Keys as for `{described[held[0]]}`.".strip()
        elif held:
            below += tables(held[0], f"{key}.{name}{held[1]}".lstrip("."), described)
        if not (held and isinstance(field.default, BaseModel)):
            default = (field.json_schema_extra or {}).get("default", field.default)
            rows.append(f"| `{name}` | {'required' if field.is_required() else f'`{json.dumps(default)}`'} | {text} |")
    return [
        f"## `{key}`" if key else "## Top level",
        "",
        "| Key | Default | Meaning |",
        "|---|---|---|",
        *rows,
        "",
        *below,
    ]


def page():
    return "\n".join([INTRODUCTION, *tables(Config, "", {})])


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
