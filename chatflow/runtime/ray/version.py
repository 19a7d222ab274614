"""Finds the installed Ray, for the commands that need it. An in-process run, `check` and `plan` do not."""

from chatflow.records.errors import Refused

_REQUIREMENT = "ray[default]>=2.61,<2.62"  # as in pyproject.toml: the embedded start patches Ray's private modules


def require_ray(needed_by: str, alternative: str = "") -> str:
    """Returns Ray's version. Without Ray, raises an error that says that `needed_by` needs it, and what to do."""
    try:
        import ray
    except ImportError as error:
        raise Refused(
            f"{needed_by} needs Ray, which cannot be imported ({error}). "
            f'Install it with pip install "{_REQUIREMENT}"{alternative and f", or {alternative}"}.'
        ) from None
    return ray.__version__
