"""The built-in sources, metrics, strategies and tasks, listed without importing torch."""

from circuitkit import (
    AnswerFormat,
    Corruption,
    Metric,
    NamedTask,
    Preparer,
    Source,
    TaskReader,
    hookimpl,
)
from circuitkit_tasks import options
from circuitkit_tasks.sources.files import FileOptions, JsonOptions, PathOptions, WorkbookOptions
from circuitkit_tasks.sources.hub import HubOptions


@hookimpl
def circuitkit_sources() -> list[Source]:
    """Offer the built-in sources."""
    home = "circuitkit_tasks.sources"
    files = {
        "csv": ("csv_file:read", FileOptions, (".csv", ".txt"), "A table with a header"),
        "tsv": ("csv_file:read_tabbed", FileOptions, (".tsv", ".tab"), "The same, with tabs"),
        "json": ("json_file:read", JsonOptions, (".json",), "A JSON document with a list of rows"),
        "jsonl": ("jsonl_file:read", FileOptions, (".jsonl", ".ndjson"), "An object on each line"),
        "parquet": ("parquet_file:read", PathOptions, (".parquet", ".pq"), "A Parquet file"),
        "xlsx": ("xlsx_file:read", WorkbookOptions, (".xlsx", ".xlsm"), "An Excel workbook"),
    }
    summary = "A Hugging Face data set or its folder"
    return [
        *(
            Source(name, f"{home}.{target}", options=keys, suffixes=suffixes, summary=text)
            for name, (target, keys, suffixes, text) in files.items()
        ),
        Source("hf", f"{home}.hub:read", options=HubOptions, summary=summary),
    ]


@hookimpl
def circuitkit_answer_formats() -> list[AnswerFormat]:
    """Offer the built-in answer formats."""
    home = "circuitkit_tasks.task_files.answers"
    return [
        AnswerFormat("token_id", f"{home}:token_ids", summary="A cell is the id of a token"),
        AnswerFormat(
            "greater_than", f"{home}:greater_than", summary="Numbers above the cell's are right"
        ),
    ]


@hookimpl
def circuitkit_task_readers() -> list[TaskReader]:
    """Offer the reader of YAML task files."""
    target = "circuitkit_tasks.task_files.reader:read_task"
    return [TaskReader("yaml", target, summary="A source and a schema", aliases=("yml",))]


@hookimpl
def circuitkit_preparers() -> list[Preparer]:
    """Offer the preparer that every built-in task uses."""
    home = "circuitkit_tasks.preparation"
    return [
        Preparer(
            "standard",
            f"{home}.prepare:prepare",
            summary="Sample, corrupt, and choose missing foils",
            encoder=f"{home}.prompting:encoder_for",
        )
    ]


@hookimpl
def circuitkit_metrics() -> list[Metric]:
    """Offer the built-in metrics."""
    home = "circuitkit_tasks.metrics"
    return [
        Metric("logit_diff", f"{home}:logit_diff", summary="The answer's logit minus the foil's"),
        Metric(
            "prob_diff", f"{home}:prob_diff", summary="The answer's probability minus the foil's"
        ),
        Metric(
            "logprob",
            f"{home}:logprob",
            summary="The whole answer's log-probability",
            reads="answer",
        ),
        Metric(
            "kl",
            f"{home}:negative_kl",
            summary="Minus the KL divergence from the clean run",
            reads="answer",
            flat_at_clean=True,
        ),
        Metric(
            "accuracy",
            f"{home}:accuracy",
            summary="Whether the answer beats the foil",
            differentiable=False,
        ),
    ]


@hookimpl
def circuitkit_corruptions() -> list[Corruption]:
    """Offer the built-in corruption strategies."""
    home = "circuitkit_tasks.corruptions"
    return [
        Corruption(
            "entity_swap",
            f"{home}:EntitySwapCorruption",
            summary="Replace a named entity",
            options=options.EntitySwap,
        ),
        Corruption(
            "token_swap",
            f"{home}:TokenSwapCorruption",
            summary="Replace a word with one of its part of speech",
            options=options.TokenSwap,
        ),
        Corruption(
            "role_swap",
            f"{home}:RoleSwapCorruption",
            summary="Exchange subject and object",
            options=options.RoleSwap,
        ),
        Corruption(
            "paraphrase",
            f"{home}:ParaphraseCorruption",
            summary="Reword the prompt",
            options=options.Paraphrase,
            keeps_answer=True,
        ),
        Corruption(
            "distractor",
            f"{home}:DistractorInjectionCorruption",
            summary="Add an unrelated sentence",
            options=options.Distractor,
            keeps_answer=True,
        ),
        Corruption(
            "resample", f"{home}:ResampleCorruption", summary="Another row with another answer"
        ),
    ]


GENERATED = {
    "double_io": ("ioi:DOUBLE_IO", "IOI with both names repeated"),
    "greater_than": ("numbers:GREATER_THAN", "A span of years ends after it starts"),
    "arithmetic_addition": ("numbers:ADDITION", "Two-digit sums"),
    "arithmetic_subtraction": ("numbers:SUBTRACTION", "Two-digit differences"),
    "sva": ("grammar:SVA", "Subject-verb agreement"),
    "gender_bias": ("grammar:GENDER_BIAS", "The pronoun that an occupation's stereotype suggests"),
    "capital_country": ("knowledge:CAPITAL_COUNTRY", "A country's capital"),
    "hypernymy": ("knowledge:HYPERNYMY", "What kind of thing a noun is"),
    "mcqa": ("knowledge:MCQA", "Pick the letter of a colour just stated"),
}
FROM_HUB = {
    "mmlu": ("Multiple-choice exam questions", options.Mmlu),
    "arc_easy": ("School science questions", options.FromHub),
    "arc_challenge": ("Harder school science questions", options.FromHub),
    "boolq": ("Yes-or-no questions about a passage", options.FromHub),
    "winogrande": ("The rest of a sentence, given the right referent", options.FromHub),
    "winogrande_mc": ("The right referent, by letter", options.FromHub),
    "truthfulqa": ("Questions that invite a false answer", options.FromHub),
    "wmdp": ("A benchmark of hazardous knowledge", options.Wmdp),
    "glue": ("Sentence classification", options.Glue),
    "gsm8k": ("The last step of a word problem", options.FromHub),
}
FROM_MIB = {
    "ioi": "MIB's indirect object identification",
    "mcqa": "MIB's colour questions",
    "arithmetic_addition": "MIB's sums",
    "arithmetic_subtraction": "MIB's differences",
    "arc_easy": "MIB's ARC-Easy",
    "arc_challenge": "MIB's ARC-Challenge",
}


@hookimpl
def circuitkit_tasks() -> list[NamedTask]:
    """Offer the built-in tasks."""
    home = "circuitkit_tasks.generated"
    return [
        NamedTask(
            "ioi", f"{home}.ioi:ioi", summary="Indirect object identification", options=options.Ioi
        ),
        *(
            NamedTask(name, f"{home}.{target}", summary=text)
            for name, (target, text) in GENERATED.items()
        ),
        *(
            NamedTask(name, f"circuitkit_tasks.hub_tasks:{name}", summary=text, options=keys)
            for name, (text, keys) in FROM_HUB.items()
        ),
        *(
            NamedTask(
                f"mib_{name}",
                f"circuitkit_tasks.mib_tasks:{name}",
                summary=text,
                options=options.Mib,
            )
            for name, text in FROM_MIB.items()
        ),
    ]
