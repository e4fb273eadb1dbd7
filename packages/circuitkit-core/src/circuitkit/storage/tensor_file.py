"""`.pt` files that hold only tensors and plain values."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cattrs
import torch

from circuitkit.errors import InputError, first_line


def tensor_bytes(value: Any) -> bytes:
    """Return a value as a `.pt` file's contents."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def read_tensors(path: Path) -> Any:
    """Read a `.pt` file, provided that it is whole and holds only tensors and plain values."""
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()  # torch.load does not compare checksums
        if not damaged:
            return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    except Exception:  # damage shows up as nearly any exception
        pass
    raise InputError(
        f"{path} is damaged, or is not a .pt file of tensors and plain values. "
        "Copy it again, or rerun the command that wrote it."
    )


def check_version(stored: dict[str, Any], newest: int, path: Path) -> None:
    """Refuse a file that a later release wrote in a newer format."""
    if (version := stored["format_version"]) > newest:
        raise InputError(
            f"{path} has format_version {version}, and this CircuitKit reads up to {newest}. "
            "Upgrade CircuitKit to open it."
        )


@contextlib.contextmanager
def restoring(path: Path) -> Iterator[None]:
    """Report what goes wrong in here as damage to the file."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        cattrs.BaseValidationError,
    ) as error:
        cause = (
            f"{error} is missing or unknown" if isinstance(error, KeyError) else first_line(error)
        )
        raise InputError(f"{path} is damaged: {cause}. Copy it again, or write it anew.") from error


@contextlib.contextmanager
def read_stored(path: Path, kind: str, newest: int) -> Iterator[dict[str, Any]]:
    """Open a file of a known `kind` and version, to be restored within the block."""
    stored = read_tensors(path)
    if not isinstance(stored, dict) or stored.get("kind") != kind:
        raise InputError(f"{path} holds no {kind}")
    with restoring(path):
        check_version(stored, newest, path)
        yield stored
