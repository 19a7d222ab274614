"""Finds the installed Ray, which an in-process run, `check` and `plan` do without."""

from chatflow.records.errors import Refused


def require_ray(user: str, alternative: str = "") -> str:
    """Returns Ray's version. Where it is not installed, refuses the `user` that needs it."""
    try:
        import ray
    except ImportError as error:
        raise Refused(
            f"{user} needs Ray, which cannot be imported ({error}). "
            f'Install it with pip install "ray[default]"{alternative and f", or {alternative}"}.'
        ) from None
    return ray.__version__
