"""Find dictionaries in a folder or on the hub, and read them once."""

import functools
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import attrs
import huggingface_hub
import torch
from safetensors import SafetensorError

from circuitkit import InputError
from circuitkit.errors import first_line
from circuitkit.storage.tensor_file import restoring
from circuitkit_algos.dictionaries.dictionary import Dictionary
from circuitkit_algos.dictionaries.readers import READERS, TRACER_CONFIG, read_tracer_set

_HUB_ID = re.compile(r"(?:hf:/+)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/([^?]+))?(?:\?revision=(.+))?")
_ON_THE_HUB = (
    *READERS,
    TRACER_CONFIG,
    "cfg.json",
    "layer_[0-9]*.safetensors",
    "W_[ed][ne]c_[0-9]*.safetensors",
    "*/cfg.json",
    "*/sae.safetensors",
)
"""What is fetched of a folder. A repository of many widths must be given down to one of them."""


def locate(source: str | Path, folder: Path = Path()) -> Path:
    """Return a local file or folder, fetching `org/repo[@revision][/path]` if there is none."""
    if (local := folder / source).exists():
        return local
    if not (match := _HUB_ID.fullmatch(Path(source).as_posix())) or match[1].startswith("."):
        raise InputError(f"There is no dictionary at {source}")
    inner = match[3] or ""
    beside = [str(Path(inner).with_name("cfg.json").as_posix())] if inner else []
    patterns = [inner, *beside, *(f"{inner}/{name}".lstrip("/") for name in _ON_THE_HUB)]
    try:
        snapshot = huggingface_hub.snapshot_download(
            match[1], revision=match[2] or match[4], allow_patterns=patterns
        )
    except Exception as error:  # the hub's client has many of its own
        raise InputError(
            f"'{source}' is no file or folder, and cannot be fetched from the hub: "
            f"{first_line(error)}"
        ) from None
    return Path(snapshot) / inner


def _weight_files(path: Path) -> list[Path]:
    """A folder that has no dictionary of its own stands for its children's."""
    if path.is_file() and path.name in READERS:
        return [path]
    folder = path.parent if path.is_file() and path.name in ("cfg.json", TRACER_CONFIG) else path
    for pattern in ("{}", "*/{}"):
        names = (TRACER_CONFIG, *READERS) if pattern == "{}" else READERS
        if files := sorted(file for name in names for file in folder.glob(pattern.format(name))):
            return files
    raise InputError(
        f"{path} holds no dictionary. Give a folder with one of: {', '.join(READERS)}, or with "
        f"circuit-tracer's {TRACER_CONFIG}. Pickled files, such as .pt, are never read."
    )


def _check_shapes(dictionary: Dictionary) -> None:
    width, reads = dictionary.encoder.shape
    _, _, writes = dictionary.decoder.shape
    shapes = [
        (dictionary.encoder_bias.shape, (width,)),
        (dictionary.decoder.shape[:1], (width,)),
        (dictionary.decoder_bias.shape, (writes,)),
        (getattr(dictionary.threshold, "shape", (width,)), (width,)),
        (getattr(dictionary.skip, "shape", (writes, reads)), (writes, reads)),
    ]
    if any(found != wanted for found, wanted in shapes) or (dictionary.top_k or 1) < 1:
        raise ValueError("its tensors' shapes do not fit each other")


def _read(file: Path, site: str | None) -> list[Dictionary]:
    if site and file.name == TRACER_CONFIG:
        raise InputError(f"{file} has a transcoder for each layer, so it takes no dictionary_sites")
    with restoring(file.parent):  # the fault may be in the weights or in the config
        try:
            if file.name == TRACER_CONFIG:
                found = read_tracer_set(file, functools.partial(locate, folder=file.parent))
            else:
                found = [READERS[file.name](file, site)]
        except (SafetensorError, zipfile.BadZipFile, EOFError, OverflowError) as error:
            raise ValueError(first_line(error)) from error
        for dictionary in found:
            _check_shapes(dictionary)
    return found


@functools.lru_cache(maxsize=1)
def _read_all(
    files: tuple[tuple[Path, str | None], ...], centred: bool | None, stamps: object
) -> tuple[Dictionary, ...]:
    found = [dictionary for file, site in files for dictionary in _read(file, site)]
    found.sort(key=lambda each: (each.writes[0].site, each.writes[0].kind))
    return tuple(found if centred is None else (attrs.evolve(d, centred=centred) for d in found))


def load_dictionaries(
    sources: Sequence[str | Path], sites: Sequence[str] = (), centred: bool | None = None
) -> tuple[Dictionary, ...]:
    """Return every dictionary at these places, in forward order. The latest are kept in memory.

    Args:
        sites: one for each source, in place of what its files say.
        centred: likewise, for all.
    """
    if sites and len(sites) != len(sources):
        raise InputError(f"There are {len(sites)} dictionary_sites for {len(sources)} dictionaries")
    given: Sequence[str | None] = sites or [None for _ in sources]
    files = tuple(
        (file.absolute(), site)
        for source, site in zip(sources, given, strict=True)
        for file in _weight_files(locate(source))
    )
    beside = sorted({path for file, _ in files for path in file.parent.iterdir() if path.is_file()})
    return _read_all(files, centred, tuple((p, p.stat().st_mtime_ns) for p in beside))


@functools.lru_cache(maxsize=1)
def on_device(dictionaries: tuple[Dictionary, ...], device: torch.device) -> tuple[Dictionary, ...]:
    """Return them on a device. The latest are kept there."""
    return tuple(dictionary.to(device) for dictionary in dictionaries)
