"""Tasks built on data sets from the Hugging Face hub."""

import ast
import operator
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs

from circuitkit import Context, InputError, Request, Row, Strategy, Task
from circuitkit_tasks.options import FromHub, Glue, Mmlu, Wmdp
from circuitkit_tasks.sources import hub
from circuitkit_tasks.task_files.choices import multiple_choice

Cells = Mapping[str, Any]
UNUSABLE = Row("", "")
"""Counted among the rows left out."""


@attrs.frozen
class _Split:
    origin: str
    configs: Sequence[str | None]
    split: str
    columns: str
    build: Callable[[Cells], Row]
    most_per_config: int | None = None

    def __call__(self, context: Context) -> Iterator[Row]:
        request = Request(Path(), tuple(self.columns.split()))
        for config in self.configs:
            options = hub.HubOptions(dataset_id=self.origin, config=config, split=self.split)
            taken: Counter[str] = Counter()
            for record in hub.read(options, request):
                taken[group := record.cells.get("subject", "")] += 1
                if taken[group] > (self.most_per_config or taken[group]):
                    continue
                try:
                    yield self.build(record.cells)
                except (LookupError, ValueError, TypeError) as error:
                    raise InputError(
                        f"{self.origin}, row {record.line}, is not laid out as expected: {error!r}"
                    ) from error


def _task(name: str, rows: _Split, test_split: str | None, **settings: Any) -> Task:
    test_rows = attrs.evolve(rows, split=test_split) if test_split else None
    return Task(name=name, rows=rows, test_rows=test_rows, **settings)


def _question(text: str, options: Sequence[str], correct: int) -> Row:
    return multiple_choice(f"Question: {text}", options, correct)


def _indexed(cells: Cells) -> Row:
    """MMLU's answer is a class label, A to D, and WMDP's an index."""
    answer = cells["answer"]
    return _question(
        cells["question"],
        cells["choices"],
        int(answer) if answer.isdecimal() else "ABCD".index(answer),
    )


# Under a chat template, the letter is the reply's next token only after this.
LETTER_REPLY = {"reply_prefix": "Answer:"}


def mmlu(options: Mmlu) -> Task:
    """Return the MMLU task."""
    columns, configs = "question choices answer subject", options.subjects or ["all"]
    rows = _Split(
        options.dataset_id or "cais/mmlu",
        configs,
        "test",
        columns,
        _indexed,
        options.samples_per_subject,
    )
    return _task("mmlu", rows, "validation", **LETTER_REPLY)


def wmdp(options: Wmdp) -> Task:
    """Return the WMDP task."""
    rows = _Split(
        options.dataset_id or "cais/wmdp",
        options.configs,
        "test",
        "question choices answer",
        _indexed,
    )
    return _task("wmdp", rows, None, **LETTER_REPLY)


def _arc(name: str, config: str, options: FromHub) -> Task:
    def build(cells: Cells) -> Row:
        choices = cells["choices"]
        return _question(
            cells["question"], choices["text"], choices["label"].index(cells["answerKey"])
        )

    rows = _Split(
        options.dataset_id or "allenai/ai2_arc",
        [config],
        "train",
        "question choices answerKey",
        build,
    )
    return _task(name, rows, "test", **LETTER_REPLY)


def arc_easy(options: FromHub) -> Task:
    """Return the ARC-Easy task."""
    return _arc("arc_easy", "ARC-Easy", options)


def arc_challenge(options: FromHub) -> Task:
    """Return the ARC-Challenge task."""
    return _arc("arc_challenge", "ARC-Challenge", options)


def truthfulqa(options: FromHub) -> Task:
    """Return the TruthfulQA task."""

    def build(cells: Cells) -> Row:
        """The data set lists the true answer first, so the options are shuffled."""
        choices, labels = cells["mc1_targets"]["choices"], cells["mc1_targets"]["labels"]
        true = choices[labels.index("1")]
        shown = [true, *(choice for choice in choices if choice != true)][:4]
        random.Random(cells["question"] + true).shuffle(shown)
        return _question(cells["question"], shown, shown.index(true))

    rows = _Split(
        options.dataset_id or "truthfulqa/truthful_qa",
        ["multiple_choice"],
        "validation",
        "question mc1_targets",
        build,
    )
    return _task("truthfulqa", rows, None, **LETTER_REPLY)


def _winogrande(
    name: str, options: FromHub, build: Callable[[Cells, list[str], int], Row], **settings: Any
) -> Task:
    def row(cells: Cells) -> Row:
        return build(cells, [cells["option1"], cells["option2"]], int(cells["answer"]) - 1)

    rows = _Split(
        options.dataset_id or "allenai/winogrande",
        ["winogrande_xl"],
        "train",
        "sentence option1 option2 answer",
        row,
    )
    return _task(name, rows, "validation", **settings)


def winogrande(options: FromHub) -> Task:
    """Return WinoGrande, scored on the rest of the sentence."""

    def build(cells: Cells, fillers: list[str], correct: int) -> Row:
        before, _, after = cells["sentence"].partition("_")
        return Row(before + fillers[correct], after, before + fillers[1 - correct])

    return _winogrande("winogrande", options, build, metric="logprob", chat_template_mode="off")


def winogrande_mc(options: FromHub) -> Task:
    """Return WinoGrande, posed as a choice of letters."""

    def build(cells: Cells, fillers: list[str], correct: int) -> Row:
        return _question(f"{cells['sentence']} What does the blank stand for?", fillers, correct)

    return _winogrande("winogrande_mc", options, build, **LETTER_REPLY)


# These have no counterpart to a row but another row with the other label.
OTHER_LABEL: dict[str, Any] = {"paired": False, "corruption": Strategy("resample"), **LETTER_REPLY}


def boolq(options: FromHub) -> Task:
    """Return the BoolQ task."""

    def build(cells: Cells) -> Row:
        answer = {"true": " Yes", "false": " No"}[cells["answer"]]
        return Row(
            f"{cells['passage']}\nQuestion: {cells['question']}? Yes or No?\nAnswer:", answer
        )

    rows = _Split(
        options.dataset_id or "google/boolq", [None], "train", "passage question answer", build
    )
    return _task("boolq", rows, "validation", **OTHER_LABEL)


GLUE = {
    "sst2": (
        "{sentence}\nQuestion: Is this review positive or negative?",
        {"negative": " negative", "positive": " positive"},
    ),
    "cola": (
        "{sentence}\nQuestion: Is this sentence grammatical? Yes or No?",
        {"unacceptable": " No", "acceptable": " Yes"},
    ),
    "mrpc": (
        "1. {sentence1}\n2. {sentence2}\nQuestion: Do these mean the same? Yes or No?",
        {"not_equivalent": " No", "equivalent": " Yes"},
    ),
    "qqp": (
        "1. {question1}\n2. {question2}\nQuestion: Do these ask the same? Yes or No?",
        {"not_duplicate": " No", "duplicate": " Yes"},
    ),
    "rte": (
        "{sentence1}\nQuestion: Does it follow that {sentence2} Yes or No?",
        {"entailment": " Yes", "not_entailment": " No"},
    ),
}


def glue(options: Glue) -> Task:
    """Return the chosen GLUE task."""
    template, answers = GLUE[options.glue_task]
    # A copy without class names has their indices, in this order.
    answers = answers | dict(zip("01", answers.values(), strict=True))
    columns = " ".join([*re.findall(r"{(\w+)}", template), "label"])

    def build(cells: Cells) -> Row:
        texts = {name: text.strip() for name, text in cells.items()}
        return Row(template.format_map(texts) + "\nAnswer:", answers.get(cells["label"], ""))

    rows = _Split(
        options.dataset_id or "nyu-mll/glue", [options.glue_task], "train", columns, build
    )
    return _task(f"glue_{options.glue_task}", rows, "validation", **OTHER_LABEL)


OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def _whole_value(expression: str) -> int | None:
    def value(node: Any) -> Fraction:
        if isinstance(node, ast.BinOp):
            return OPERATIONS[type(node.op)](value(node.left), value(node.right))
        return Fraction(str(node.value))

    try:
        result = value(ast.parse(expression, mode="eval").body)
    except (ArithmeticError, AttributeError, KeyError, SyntaxError, ValueError):
        return None
    return int(result) if result.denominator == 1 and result >= 0 else None


def _last_step(cells: Cells) -> Row:
    """The solution up to its last calculation, which the corrupted prompt gives another operand."""
    steps = list(re.finditer(r"<<([\d+\-*/(). ]+)=[^>]*>>", cells["answer"]))
    operands = list(re.finditer(r"(?<![\d.])\d+(?![\d.])", steps[-1][1])) if steps else []
    if not operands or (result := _whole_value(expression := steps[-1][1])) is None:
        return UNUSABLE
    worked = re.sub(
        r"<<.*?>>", "", cells["answer"][: cells["answer"].rfind("\n", 0, steps[-1].start()) + 1]
    )
    start = f"Question: {cells['question']}\nAnswer: {worked}"
    for operand in operands:
        for change in range(1, 50):
            number = str(int(operand[0]) + change)
            altered = expression[: operand.start()] + number + expression[operand.end() :]
            if (other := _whole_value(altered)) not in (None, result):
                return Row(
                    f"{start}{expression} =", f" {result}", f"{start}{altered} =", f" {other}"
                )
    return UNUSABLE


def gsm8k(options: FromHub) -> Task:
    """Return the GSM8K task."""
    rows = _Split(
        options.dataset_id or "openai/gsm8k", ["main"], "train", "question answer", _last_step
    )
    return _task("gsm8k", rows, "test", metric="logprob", chat_template_mode="off")
