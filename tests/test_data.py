"""From rows to tokens."""

import attrs
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from circuitkit import Experiment, InputError, Metric, Monitor, Row, Task, get_task
from circuitkit.data.example import align, common_length
from circuitkit.data.sample import Draw
from circuitkit.errors import Unusable
from circuitkit.plugins.registry import registry
from circuitkit_tasks.preparation.encoding import Encoder
from circuitkit_tasks.preparation.prepare import prepare

import tiny
from helpers import COLUMNS, ROWS, assert_close, write_task

WORDS = tiny.tokenizer()
TEMPLATE = "<s>User: {{ messages[0].content }}\n{% if add_generation_prompt %}Bot:\n{% endif %}"


def encoder(tokenizer=WORDS, **settings):
    return Encoder.of(Task(name="t", rows=list, **settings), tokenizer, 128)


def sample(rows, count=128, model=None, **settings):
    task = Task(name="t", rows=lambda _: [Row(*row) for row in rows], **settings)
    monitor = Monitor()
    return prepare(task, model or tiny.engine("llama"), Draw(count), monitor), " ".join(
        monitor.notes
    )


def log_probability(prompt, answer):
    start, whole = WORDS.encode("<s>" + prompt), WORDS.encode("<s>" + prompt + answer)
    with torch.no_grad():
        values = tiny.engine("llama").stock(torch.tensor([whole])).logits[0].log_softmax(-1)
    return sum(values[i - 1, whole[i]] for i in range(len(start), len(whole)))


token_lists = st.lists(st.integers(0, 3), min_size=1, max_size=8).map(tuple)


@given(token_lists, token_lists)
def test_alignment_is_monotone_and_keeps_the_shared_ends(clean, corrupted):
    mapping = align(clean, corrupted)
    start = min(common_length(clean, corrupted), len(clean) - 1, len(corrupted) - 1)
    end = common_length(clean[start:][::-1], corrupted[start:][::-1])
    assert len(mapping) == len(clean) and mapping == sorted(mapping) and mapping[0] >= 0
    assert mapping[-1] == len(corrupted) - 1
    assert mapping[:start] == list(range(start))
    assert mapping[len(clean) - end :] == list(range(len(corrupted) - end, len(corrupted)))
    assert len(clean) != len(corrupted) or mapping == list(range(len(clean)))


def test_a_token_only_in_the_clean_prompt_maps_to_the_one_before():
    assert align((1, 2, 9, 3), (1, 2, 3)) == [0, 1, 1, 2]
    assert align((1, 5, 3), (1, 7, 8, 9, 3)) == [0, 3, 4]


texts = st.text("Paris 1352é", min_size=1, max_size=12).filter(str.strip)


@given(texts, texts)
def test_prompt_and_answer_tokens_spell_the_text(prompt, answer):
    example = encoder().example(Row(prompt, answer), "answer")
    spelled = WORDS.decode([*example.clean, *example.targets[-1].right])
    space = " " if prompt.endswith(" ") and not answer.startswith(" ") else ""
    assert spelled == "<s>" + prompt.rstrip(" ") + space + answer.rstrip(" ")


def test_there_is_exactly_one_bos():
    chat = tiny.tokenizer(chat_template=TEMPLATE)
    assert encoder().prompt("<s>It is").tokens == encoder().prompt("It is").tokens
    assert encoder().prompt("It is").tokens.count(0) == 1
    assert encoder(prepend_bos=False).prompt("It is").tokens.count(0) == 0
    wrapped = encoder(chat, reply_prefix="It is ").prompt("Where?")
    assert chat.decode(wrapped.tokens) == "<s>User: Where?\nBot:\nIt is"
    assert chat.decode(encoder(chat).answer(wrapped, "Paris")) == " Paris"
    assert not encoder(chat, chat_template_mode="off").chat
    with pytest.raises(InputError, match="no chat template"):
        encoder(chat_template_mode="on")


def test_answers_are_compared_where_they_first_differ():
    example = encoder().example(Row("It is", " New York", "Tom is", " New Delhi"), "contrast")
    assert [WORDS.decode(tokens) for tokens in (example.clean, example.corrupted)] == [
        "<s>It is New",
        "<s>Tom is New",
    ]
    assert WORDS.decode(example.targets[0].right + example.targets[0].wrong) == " York Delhi"
    with pytest.raises(Unusable, match="begins with"):
        encoder().example(Row("It is", " New", "Tom is", " New York"), "contrast")


def test_answers_typed_with_no_leading_space_get_one():
    bare = [[prompt, answer.strip(), other, foil.strip()] for prompt, answer, other, foil in ROWS]
    found, notes = sample(bare)
    assert found.examples == sample(ROWS)[0].examples and "with one" in notes


def test_a_missing_foil_is_the_answer_whose_probability_rises_most():
    found, notes = sample([row[:3] for row in ROWS])
    for row in found.rows:

        def rise(answer, row=row):
            return (
                log_probability(row.corrupted_prompt, answer).exp()
                - log_probability(row.prompt, answer).exp()
            )

        assert row.corrupted_answer == max({other[1] for other in ROWS} - {row.answer}, key=rise)
    assert len(found.rows) == len(ROWS) and "other answers" in notes


def test_with_one_answer_the_whole_vocabulary_competes():
    found, notes = sample([row[:3] for row in ROWS[:3]])
    for example in found.examples:
        stock = tiny.engine("llama").stock
        clean, corrupted = (
            stock(torch.tensor([example.tokens(c)])).logits[0, -1].softmax(0) for c in (False, True)
        )
        assert example.targets[0].wrong == (int((corrupted - clean).argmax()),)
    assert "whole vocabulary" in notes


def test_unusable_rows_are_counted_and_named():
    bad = [
        ["It is", "", "Tom is", " Rome"],
        ["It is", " Paris", "It is", " Rome"],
        ["It is", " Rome", "Tom is", "Rome"],
        ["It is " * 100, " Paris", "Tom is", " Rome"],
    ]
    found, notes = sample(ROWS + bad)
    assert len(found.rows) == 12
    for line, reason in enumerate(
        [
            "an empty cell",
            "identical prompts",
            "the answer equal to the foil",
            "more tokens than the model's context of 128",
        ],
        13,
    ):
        assert f"1 with {reason} (line {line})" in notes
    with pytest.raises(InputError, match="Most rows"):
        sample(ROWS[:2] + bad)
    task = Task(name="t", rows=lambda _: [Row(*row) for row in bad[3:] * 5 + ROWS])
    assert len(prepare(task, tiny.engine("llama"), Draw(2, shuffle=False), Monitor()).rows) == 2


def test_unequal_lengths_are_aligned_dropped_or_refused():
    assert "6 of 12 rows" in sample(ROWS)[1]
    assert len(sample(ROWS, unequal_lengths="drop")[0].rows) == 6
    with pytest.raises(InputError, match=r"line \d+: the prompts have"):
        sample(ROWS, unequal_lengths="error")


def test_num_examples_is_a_seeded_sample(discover, tmp_path):
    task = write_task(tmp_path)

    def lines(seed=0, **data):
        return discover(task, seed=seed, data_params=data).provenance.lines

    assert len(lines(num_examples=4)) == 4
    assert lines(num_examples=4) == lines(num_examples=4) != lines(1, num_examples=4)
    assert lines(num_examples=4, shuffle=False) == [2, 3, 4, 5]
    everything = discover(task, data_params={"num_examples": 500}).provenance
    assert len(everything.lines) == 12 and any("fewer than the 500" in n for n in everything.notes)


def divergence(row, answered):
    clean, corrupted = (
        tiny.engine("llama")
        .stock(torch.tensor([WORDS.encode("<s>" + prompt) + WORDS.encode(row.answer)[:answered]]))
        .logits[0, -1]
        .softmax(0)
        for prompt in (row.prompt, row.corrupted_prompt)
    )
    return (clean * (clean / corrupted).log()).sum()


@pytest.mark.parametrize("name", ["logit_diff", "prob_diff", "logprob", "kl", "accuracy"])
def test_metrics_match_the_stock_models_logits(name, tmp_path):
    model = tiny.engine("llama")
    found = prepare(get_task(write_task(tmp_path, metric=name)), model, Draw(128), Monitor())
    setup = Experiment(model, found.examples, registry().find(Metric, name).load())
    expected = []
    for row in found.rows:
        corrupted = (
            model.stock(torch.tensor([WORDS.encode("<s>" + row.corrupted_prompt)]))
            .logits[0, -1]
            .softmax(0)
        )
        right, wrong = (
            corrupted[WORDS.encode(text)[0]] for text in (row.answer, row.corrupted_answer)
        )
        values = {
            "logit_diff": (right / wrong).log(),
            "prob_diff": right - wrong,
            "logprob": log_probability(row.corrupted_prompt, row.answer),
            "kl": -sum(divergence(row, count) for count in range(len(WORDS.encode(row.answer)))),
            "accuracy": (right > wrong).float(),
        }
        expected.append(values[name])
    empty = torch.zeros(1, setup.graph.size)
    assert_close(setup.per_example(lambda batch: batch.measure(empty))[0], torch.stack(expected))


def test_sets_of_answers_pool_their_probability():
    row = attrs.evolve(Row(*ROWS[0]), more_answers=(" Madrid",), more_foils=(" Port", " New"))
    metric = registry().find(Metric, "prob_diff").load()
    batch = Experiment(tiny.engine("llama"), [encoder().example(row, "contrast")], metric).batch(
        [0]
    )
    signs = {" Paris": 1, " Madrid": 1, " Rome": -1, " Port": -1, " New": -1}
    expected = sum(sign * log_probability(row.prompt, word).exp() for word, sign in signs.items())
    assert_close(batch.metric(batch.clean.hidden)[0, 0], expected)


def test_a_task_with_clean_prompts_only_runs_under_zero_ablation(discover, tmp_path):
    task = write_task(tmp_path, columns=COLUMNS[:2])
    assert discover(task, intervention="zero").provenance.performance["corrupted"] is None
    with pytest.raises(InputError, match="needs corrupted prompts"):
        discover(task)
