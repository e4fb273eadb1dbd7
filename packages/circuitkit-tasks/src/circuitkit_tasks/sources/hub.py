"""Hugging Face data sets, from the hub or a local folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from circuitkit import InputError, Record, Request
from circuitkit_tasks.sources import csv_file, jsonl_file
from circuitkit_tasks.sources.files import FileOptions, as_text


@attrs.frozen(kw_only=True)
class HubOptions:
    """The keys of an `hf` source."""

    dataset_id: str
    config: str | None = None
    split: str = "test"


TEXT_READERS = {".csv": csv_file.read, ".tsv": csv_file.read_tabbed, ".jsonl": jsonl_file.read}


def _load(options: HubOptions, request: Request) -> Any:
    """A `Dataset` or, for a split that is stored as text, a (reader, local path) for each file.

    datasets guesses the types in a text file, which turns `07` into 7 and a date into a time.
    """
    import datasets  # slow, and most runs do not need it

    local = request.locate(options.dataset_id)
    name = str(local.resolve()) if local.is_dir() else options.dataset_id
    try:
        if (local / "state.json").exists() or (local / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(name)
            return _split(saved, options) if isinstance(saved, dict) else saved
        builder = datasets.load_dataset_builder(name, options.config)
        files = list(_split(builder.config.data_files, options))
        readers = [TEXT_READERS.get(Path(file).suffix) for file in files]
        if all(readers):
            return list(zip(readers, datasets.DownloadManager().download(files), strict=True))
        return datasets.load_dataset(name, options.config, split=options.split)
    except InputError:
        raise
    except Exception as error:  # the hub, pandas and pyarrow each raise their own
        # The second line of datasets' message is where it lists a data set's configs.
        cause = " ".join(str(error.__cause__ or error).splitlines()[:2])[:1500].rstrip(".")
        raise InputError(
            f"Cannot load the data set '{options.dataset_id}': {cause}. "
            "Check source.dataset_id and source.config"
        ) from error


def _split(splits: dict[str, Any], options: HubOptions) -> Any:
    if options.split not in splits:
        raise InputError(
            f"'{options.dataset_id}' has no split '{options.split}'; "
            f"set source.split to one of: {', '.join(map(str, splits))}"
        )
    return splits[options.split]


def read(options: HubOptions, request: Request) -> Iterator[Record]:
    """Yield the records of one split."""
    dataset = _load(options, request)
    if isinstance(dataset, list):
        for reader, path in dataset:
            yield from reader(FileOptions(path=str(path)), request)
        return
    columns = request.match(dataset.column_names, options.dataset_id)
    labels = {key: getattr(dataset.features[key], "names", None) for key in columns.values()}
    line = 0
    for batch in dataset.select_columns(list(labels)).iter(1000):
        for key, names in labels.items():
            if names:  # a class label's cell is its name; -1 marks an unlabelled row
                batch[key] = [None if i is None or i < 0 else names[i] for i in batch[key]]
        for values in zip(*(batch[key] for key in columns.values()), strict=True):
            line += 1
            yield Record(line, dict(zip(columns, map(as_text, values), strict=True)))
