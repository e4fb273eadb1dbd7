"""Hugging Face data sets, from the hub or a local folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from circuitkit import InputError, Record, Request
from circuitkit_tasks.sources.text_file import as_text


@attrs.frozen(kw_only=True)
class HubOptions:
    dataset_id: str
    config: str | None = None
    split: str = "test"


def load(options: HubOptions, folder: Path) -> Any:
    import datasets  # slow, and most runs do not need it

    local = folder / Path(options.dataset_id).expanduser()
    name = str(local.resolve()) if local.is_dir() else options.dataset_id
    try:
        if (local / "state.json").exists() or (local / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(name)
            return _split(saved, options) if isinstance(saved, dict) else saved
        builder = datasets.load_dataset_builder(name, options.config)
        if builder.name == "csv":
            # Left to itself, pandas reads `07` as 7 and `None` as a gap.
            stream = next(iter(builder.as_streaming_dataset().values()))
            text = datasets.Features(dict.fromkeys(next(iter(stream)), datasets.Value("string")))
            builder = datasets.load_dataset_builder(
                name, options.config, features=text, na_filter=False
            )
        builder.download_and_prepare()
        return _split(builder.as_dataset(), options)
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
            f"set source.split to one of: {', '.join(splits)}"
        )
    return splits[options.split]


def read(options: HubOptions, request: Request) -> Iterator[Record]:
    dataset = load(options, request.folder)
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
