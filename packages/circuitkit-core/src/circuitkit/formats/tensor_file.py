"""`.pt` files that hold only tensors and plain values."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from circuitkit.errors import InputError


def tensor_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def read_tensors(path: Path) -> Any:
    """A `.pt` file's contents, provided that they are whole and only tensors and plain values."""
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
