"""A config as it may be stored with a run or sent to a tracker."""

import re

from chatflow.config.addresses import without_credentials
from chatflow.config.schema import Config


def redacted(config: Config) -> Config:
    """A copy of `config` without the logins and tokens in the URLs of the run folder and of reward servers."""
    values = config.model_dump()
    values["output_dir"] = without_credentials(config.output_dir)
    for model in values["models"].values():
        for entry in model["functions"]:
            # A user name without a password is a token.
            entry["function"] = re.sub(r"(?<=://)[^/?]*@", "", without_credentials(entry["function"]), count=1)
    return Config.model_validate(values)
