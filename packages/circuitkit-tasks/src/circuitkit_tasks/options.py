"""The keys that the built-in strategies take under `config`, and the tasks under `discovery`."""

from typing import Literal

import attrs

from circuitkit import at_least

FILL_MODEL = "google-bert/bert-base-cased"
"""Is asked about words and names that are in none of the built-in lists."""


@attrs.frozen(kw_only=True)
class Choosing:
    """The option of every strategy that offers the model several candidates."""

    choose: Literal["model", "first"] = "model"
    """`first` takes each row's first candidate, whatever the model makes of it."""


@attrs.frozen(kw_only=True)
class EntitySwap(Choosing):
    """The options of `entity_swap`."""

    unsupported = ("nlp",)

    entity_types: tuple[str, ...] = ()
    entity_pool: dict[str, tuple[str, ...]] = attrs.Factory(dict)
    ner_model: str = "dslim/bert-base-NER"
    fill_model: str = FILL_MODEL


@attrs.frozen(kw_only=True)
class TokenSwap(Choosing):
    """The options of `token_swap`."""

    unsupported = ("nlp", "tokenizer")

    pos_tags: tuple[str, ...] = ()
    positions: tuple[int, ...] = ()
    """Words to replace, counted from 0, or from -1 at the end. Punctuation is not counted."""
    vocab: dict[str, tuple[str, ...]] = attrs.Factory(dict)
    fill_model: str = FILL_MODEL


@attrs.frozen(kw_only=True)
class RoleSwap(Choosing):
    """The options of `role_swap`."""

    unsupported = ("nlp",)


@attrs.frozen(kw_only=True)
class Paraphrase:
    """The options of `paraphrase`."""

    mode: Literal["semantic", "surface"] = "semantic"
    model_name: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    cache_dir: str | None = None
    device: str = "cpu"
    max_length: int = attrs.field(default=150, validator=at_least(1))


@attrs.frozen(kw_only=True)
class Distractor:
    """The options of `distractor`."""

    position: Literal["after", "before"] = "after"
    distractor_source: Literal["task", "corpus"] = "task"
    corpus: tuple[str, ...] = ()
    connection_phrase: str = ""


@attrs.frozen(kw_only=True)
class Ioi:
    """The options of `ioi`."""

    counterfactual: Literal["flip", "random_names"] = "flip"


@attrs.frozen(kw_only=True)
class FromHub:
    """The options of every task that is built on a hub data set."""

    dataset_id: str | None = None
    """A mirror or a local folder with the same layout."""


@attrs.frozen(kw_only=True)
class Mmlu(FromHub):
    """The options of `mmlu`."""

    subjects: tuple[str, ...] = ()
    samples_per_subject: int | None = attrs.field(default=None, validator=at_least(1))


@attrs.frozen(kw_only=True)
class Wmdp(FromHub):
    """The options of `wmdp`."""

    configs: tuple[Literal["wmdp-bio", "wmdp-chem", "wmdp-cyber"], ...] = (
        "wmdp-bio",
        "wmdp-chem",
        "wmdp-cyber",
    )


@attrs.frozen(kw_only=True)
class Glue(FromHub):
    """The options of `glue`."""

    glue_task: Literal["sst2", "mrpc", "qqp", "rte", "cola"] = "sst2"


@attrs.frozen(kw_only=True)
class Mib(FromHub):
    """The options of MIB's tasks."""

    counterfactual: str | None = None
    """The column of corrupted prompts, if it is not MIB's default."""
    test_split: Literal["test", "validation"] = "test"
