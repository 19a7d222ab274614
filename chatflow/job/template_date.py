"""Fixes the day that a chat template takes for today, so that a run's prompts are the same on every day."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import date

from chatflow.compiler.preflight import JobSpec
from chatflow.records.run_files import RUN
from chatflow.storage.folder import Folder, Missing


def with_template_date(job: JobSpec, folder: Folder) -> JobSpec:
    """`job` with `data.template_date` set to the day on which the run in `folder` began, if a template needs it."""
    data = job.config.data
    if data.template_date or not any(each.template.writes_date for each in job.tokenizers.values()):
        return job
    day = None
    with suppress(Missing, ValueError, KeyError, TypeError):  # `RunFolder` says what is wrong with the file
        day = json.loads(folder.read(RUN))["identity"]["data"]["template_date"]
    data = data.model_copy(update={"template_date": day or date.today().isoformat()})
    return replace(job, config=job.config.model_copy(update={"data": data}))
