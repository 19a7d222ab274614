"""Fixes the day that a chat template takes for today, so that a run's prompts are the same on every day."""

from contextlib import suppress
from dataclasses import replace
from datetime import date

from chatflow.compiler.preflight import JobSpec
from chatflow.records.errors import Refused
from chatflow.report.stored import read_settings
from chatflow.storage.folder import Folder
from chatflow.storage.run_status import read_status


def with_template_date(job: JobSpec, folder: Folder) -> JobSpec:
    """`job` with `data.template_date` set to the day on which the run in `folder` began, if a template needs it."""
    data = job.config.data
    if data.template_date or not any(each.template.writes_date for each in job.tokenizers.values()):
        return job
    data = data.model_copy(update={"template_date": (_stored_day(folder) or date.today()).isoformat()})
    return replace(job, config=job.config.model_copy(update={"data": data}))


def _stored_day(folder: Folder) -> date | None:
    """From `run.json`, or else from `config.yaml`. `RunFolder` says what is wrong with those files."""
    with suppress(Refused, ValueError, KeyError, TypeError):
        status = read_status(folder)
        return date.fromisoformat(status.identity["data"]["template_date"]) if status else None
    with suppress(Refused, ValueError, KeyError):
        return date.fromisoformat(str(read_settings(folder)["data.template_date"]))
    return None
