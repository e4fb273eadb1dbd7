"""Libraries that only some applications need."""

from importlib.util import find_spec

from circuitkit import InputError


def require(module: str, package: str, purpose: str) -> None:
    """Refuse, with the command that installs it, if an optional library is missing."""
    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {package}, which is not installed: pip install '{package}'"
        )
