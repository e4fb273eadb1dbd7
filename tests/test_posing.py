"""The tokens are what the user meant: spaces, columns, chats, and the rows left out."""

import datetime
import re

import attrs
import pytest
import torch
import transformers

from circuitkit import InputError, Monitor, Row, Task, get_task
from circuitkit.config.sections import ModelConfig
from circuitkit.data.sample import Draw
from circuitkit.workflow.loading import load_model
from circuitkit_tasks.preparation.prepare import prepare

import tiny
from helpers import MANY_ROWS, ROWS, case, real, write_task

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]


def scored(sample):
    decode = sample.encoder.tokenizer.decode
    return [decode(example.targets[0].right) for example in sample.examples]


def chat_model(template=TURNS, eos="<|im_end|>", predicts=None):
    words = tiny.tokenizer(chat_template=template, eos_token=eos)
    words.add_tokens(MARKS)
    stock = tiny.stock("llama", vocab_size=max(len(words), tiny.VOCABULARY))
    if predicts:
        stock.lm_head.bias = torch.nn.Parameter(torch.zeros(stock.config.vocab_size))
        stock.lm_head.bias.data[words.convert_tokens_to_ids(predicts)] = 20
    return tiny.wrap(stock, words=words)


def posed(model, task=None, **settings):
    task = task or Task(name="t", rows=lambda _: [Row(*ROWS[0])], **settings)
    return model.tokenizer.decode(
        prepare(task, model, Draw(1), Monitor(quiet=True)).examples[0].clean
    )


def test_each_row_is_spaced_as_its_writer_meant_whichever_rows_are_drawn():
    expected = [" Paris", " Tokyo", " Moscow", " Berlin", "41", "50", "64", "72"]
    assert scored(prepare(case("mixed-spacing"), real("gpt2"), Draw(8), Monitor())) == expected
    for seed in range(3):
        some = prepare(case("mixed-spacing"), real("gpt2"), Draw(3, seed=seed), Monitor())
        assert scored(some) == [expected[row.line - 2] for row in some.rows]


def test_two_words_are_not_run_together_but_an_ending_is():
    rows = [
        Row("The dogs by the fire", "fight", "The dog by the fire", "fights"),
        Row("The leaves near the water", "fall", "The leaf near the water", "falls"),
        Row("Yesterday she was walk", "ing", "Yesterday she had walk", "ed"),
    ]
    sample = prepare(Task(name="t", rows=lambda _: rows), real("gpt2"), Draw(8), Monitor())
    assert scored(sample) == [" fight", " fall", "ing"]


def test_a_comma_that_shifts_a_row_into_a_column_that_others_leave_out_is_named(tmp_path):
    task = write_task(tmp_path, columns=["prompt", "answer"])
    (tmp_path / "rows.csv").write_text("prompt,answer,note\nIt is,Rome\nWell, it is,Paris\n")
    with pytest.raises(InputError, match="line 3: more cells"):
        get_task(task)


def test_a_chosen_foil_is_spaced_like_its_answer():
    rows = [attrs.evolve(row, corrupted_answer=None) for row in case("mixed-spacing").rows(None)]
    sample = prepare(Task(name="t", rows=lambda _: rows), real("gpt2"), Draw(8), Monitor())
    assert [row.corrupted_answer.startswith(" ") for row in sample.rows] == [True] * 4 + [False] * 4


def test_a_comma_that_pushes_only_an_empty_cell_off_the_row_is_named():
    with pytest.raises(InputError, match="line 4: 5 cells under 4 columns"):
        case("shifted-comma")


def test_a_foil_column_is_known_however_it_is_spelled(tmp_path):
    assert next(case("foil-header").rows(None)).corrupted_answer == " Anna"
    for name in ("CorruptedAnswer", "corrupt-answer", "Foil"):
        columns, schema = ["prompt", "answer", "Corrupted Prompt", name], {"prompt", "answer"}
        task = write_task(tmp_path, ROWS, columns, schema={key: key for key in schema})
        assert attrs.astuple(next(get_task(task).rows(None)))[:4] == tuple(ROWS[0])


def test_numeric_choices_are_posed_as_typed(tmp_path):
    assert "A. 1.50\nB. 2.00\nC. 3.10" in next(case("numeric-choices").rows(None)).prompt
    schema = {"prompt": "q", "choices": "c", "answer": "a"}
    task = write_task(tmp_path, [["Q?", "['a', -0.50, 1e3]", "A"]], list("qca"), schema=schema)
    assert "B. -0.50\nC. 1e3" in next(get_task(task).rows(None)).prompt


def test_a_rendered_chat_is_not_wrapped_again():
    task, model = case("chat-wrapped-twice"), real("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert posed(model, task) in [row.prompt for row in task.rows(None)]
    assert posed(model, attrs.evolve(task, chat_template_mode="on")).count("assistant\n") == 2


def test_rows_left_out_are_counted_beyond_those_drawn():
    def note(rows):
        monitor = Monitor(quiet=True)
        prepare(Task(name="t", rows=lambda _: rows), tiny.engine("llama"), Draw(16), monitor)
        return next(note for note in monitor.notes if "left out" in note)

    rows = [
        Row(f"{n} is", " New York", "Tom is", " Rome" if n % 4 else " New") for n in range(9000)
    ]
    assert "left out: 250 with an answer that begins" in note(rows[:1000])
    estimate = re.search(r"about ([\d,]+) of 9,000", note(rows))[1]
    assert int(estimate.replace(",", "")) == pytest.approx(2250, rel=0.15)


@pytest.mark.parametrize(
    "opening, predicts",
    [
        ("{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}", None),
        ("<think>\n", None),
        ("", "<think>"),
    ],
    ids=["switch", "left open", "opened by the model"],
)
def test_the_answer_is_scored_after_any_thinking(opening, predicts, tmp_path):
    template = TURNS.replace("assistant\n", "assistant\n" + opening)
    model = chat_model(template, predicts=predicts)
    assert posed(model).endswith("assistant\n<think>\n\n</think>\n\n")
    thinking = write_task(tmp_path, chat_template_kwargs={"enable_thinking": True})
    assert "</think>" not in posed(model, get_task(thinking))


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day(monkeypatch):
    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return super().now() + datetime.timedelta(days=1)

    dated = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %-m') }}{% endif %}"
    model = chat_model(dated + TURNS)
    today = posed(model)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Tomorrow)
    assert posed(model) == today and today.startswith("26 Jul 2024, 7<|im_start|>")


def test_a_base_model_that_ships_a_template_is_not_wrapped():
    assert posed(chat_model(eos="<s>", predicts="<s>")) == "<s>" + ROWS[0][0]
    assert "assistant" in posed(chat_model(eos="<s>", predicts="<s>"), chat_template_mode="on")
    # A chat model is known by its stop token or, if its files do not list that, by predicting it.
    assert "assistant" in posed(chat_model(predicts="<s>"))
    assert "assistant" in posed(chat_model(eos="<s>", predicts="<|im_end|>"))


def test_mistral_keeps_its_template_when_mistral_common_is_installed(monkeypatch):
    from transformers.models.auto import tokenization_auto

    tiny.stock("mistral").save_pretrained("model")
    tiny.tokenizer(chat_template=TURNS).save_pretrained("model")
    load = transformers.AutoTokenizer.from_pretrained

    def as_with_mistral_common(name, mistral_format=None, **settings):
        return load(name, **settings) if mistral_format is False else tiny.tokenizer()

    assert "mistral_format" in tokenization_auto._use_mistral_format.__code__.co_varnames
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", as_with_mistral_common)
    assert load_model(ModelConfig(name="model"), Monitor()).tokenizer.chat_template == TURNS


def test_eos_can_stand_in_for_a_missing_bos_as_in_mib(tmp_path):
    model = tiny.wrap(tiny.stock("qwen2"), words=tiny.tokenizer(bos_token=None))
    assert not posed(model).startswith("<s>")
    assert posed(model, get_task(write_task(tmp_path, MANY_ROWS, eos_as_bos=True))).startswith(
        "<s>"
    )
