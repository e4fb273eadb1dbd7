"""The corruption strategies, with their default models, on ordinary English."""

import functools

import pytest
import transformers

from circuitkit import Context, InputError, Row, strategy
from circuitkit.data.corrupting import Corrupter
from circuitkit_tasks.corruptions.paraphrase import is_faithful
from circuitkit_tasks.task_files.choices import multiple_choice

from helpers import COLUMNS, ROWS, write_task

GIVING = Row("When Priya and Kenji reached the museum, Priya handed a key to", " Kenji", line=1)
CHASING = Row("The old dog chased the cat because it was", " hungry", line=2)
CAPITALS = [
    Row(f"The capital of {a} is", b, line=3) for a, b in (("Peru", " Lima"), ("Kenya", " Nairobi"))
]
PAIR = Row(GIVING.prompt, " Kenji", GIVING.prompt.replace("Priya handed", "Kenji handed"), " Priya")


@functools.cache
def words():
    return transformers.AutoTokenizer.from_pretrained("gpt2")


def corrupter(name, rows=(GIVING, CHASING, *CAPITALS), seed=0, **config):
    return Corrupter(strategy(name, **config), Context(words(), seed, rows))


@pytest.mark.parametrize(
    "name", ["entity_swap", "token_swap", "role_swap", "distractor", "paraphrase"]
)
def test_each_works_with_no_config_and_keeps_the_ending(name):
    changer = corrupter(name, [GIVING])
    changed, varied = changer.corrupt(GIVING), changer.vary(PAIR)
    assert (
        changed.prompt == GIVING.prompt != changed.corrupted_prompt
        and changed.corrupted_prompt.endswith(" to")
    )
    if name.endswith("swap"):
        assert (
            changed.corrupted_answer != GIVING.answer
            and changed.corrupted_prompt.count(changed.corrupted_answer) == 1
        )
    # In a varied pair, the one named twice is still the foil.
    assert (
        varied.prompt.count(varied.corrupted_answer)
        == 2
        == varied.corrupted_prompt.count(varied.answer)
    )


@pytest.mark.parametrize("name", ["entity_swap", "token_swap"])
def test_a_swap_into_another_row_takes_that_rows_answer(name):
    changed = corrupter(name).corrupt(CAPITALS[0])
    assert (changed.corrupted_prompt, changed.corrupted_answer) == (CAPITALS[1].prompt, " Nairobi")


def test_an_entity_pool_is_used_and_equal_length_is_preferred():
    pool = {"GPE": ["Papua New Guinea", "Bosnia and Herzegovina", "Chile"]}
    changer = corrupter("entity_swap", entity_pool=pool)
    assert changer.corrupt(CAPITALS[0]).corrupted_prompt == "The capital of Chile is"
    assert changer.corrupt(CHASING) is None


def test_token_swap_takes_positions_tags_and_a_vocabulary_and_is_seeded():
    def swapped(**config):
        return corrupter("token_swap", **config).corrupt(CHASING).corrupted_prompt

    changes = [
        i
        for i, (a, b) in enumerate(
            zip(swapped(positions=[1, -4]).split(), CHASING.prompt.split(), strict=True)
        )
        if a != b
    ]
    assert changes == [1, 5]
    assert swapped(pos_tags=["ADJ"], vocab={"ADJ": ["young"]}).startswith("The young dog")
    assert swapped(rows=(), seed=1) == swapped(rows=(), seed=1) != swapped(rows=(), seed=2)
    assert len(words().encode(swapped())) == len(words().encode(CHASING.prompt))
    with pytest.raises(InputError, match="Unknown part of speech"):
        swapped(pos_tags=["NOUNS"])
    with pytest.raises(InputError, match="nlp: not supported"):
        swapped(nlp="en_core_web_sm")


def test_role_swap_exchanges_subject_and_object():
    assert (
        corrupter("role_swap").corrupt(CHASING).corrupted_prompt
        == "The cat chased the old dog because it was"
    )


def test_a_distractor_never_follows_the_last_sentence():
    row = Row("Tom was late. The reason was the", " rain")
    for position, expected in [
        ("after", "Tom was late. Also, it is cold. The"),
        ("before", "Also, it is cold. Tom"),
    ]:
        changer = corrupter(
            "distractor", position=position, corpus=["it is cold."], connection_phrase="Also,"
        )
        assert changer.corrupt(row).corrupted_prompt.startswith(expected)


def test_a_rewriting_that_changes_the_question_is_rejected():
    assert is_faithful(GIVING, "After Priya and Kenji got to the museum, Priya gave a key to")
    assert not is_faithful(GIVING, "After Priya and Kenji got to the museum, Kenji gave a key to")
    assert not is_faithful(CAPITALS[0], "Lima, the capital of Peru is")


def test_resample_takes_a_row_with_another_answer():
    assert corrupter("resample", CAPITALS).corrupt(CAPITALS[0]).corrupted_answer == " Nairobi"
    assert corrupter("resample", CAPITALS[:1]).corrupt(CAPITALS[0]) is None


def test_a_column_wins_over_a_strategy_and_unchanged_rows_are_named(discover, tmp_path):
    explicit = discover(write_task(tmp_path, corruption={"strategy": "distractor"}))
    assert explicit.scores == discover(write_task(tmp_path)).scores
    rows = [*ROWS[:9:3], ["It is", " Rome"]]
    found = discover(write_task(tmp_path, rows, COLUMNS[:2], corruption={"strategy": "token_swap"}))
    assert any("could not change (line 5)" in note for note in found.provenance.notes)


@pytest.mark.parametrize("name", ["token_swap", "role_swap"])
def test_option_letters_and_cues_are_not_words_to_swap(name):
    row = multiple_choice("Question: The dog chased the cat. Who ran?", ["the dog", "the cat"], 1)
    changed = corrupter(name, [row]).corrupt(Row(row.prompt, row.answer))
    assert [line[:2] for line in changed.corrupted_prompt.splitlines()] == ["Qu", "A.", "B.", "An"]


def test_the_counterpart_of_an_answer_is_the_other_side_of_its_verb():
    row = Row("The lawyer questioned the witness. The person questioned was the", " witness")
    assert corrupter("role_swap").corrupt(row).corrupted_answer == " lawyer"


def test_resample_prefers_a_row_with_the_same_template():
    rows = [
        Row(f"The {what} of {land} is", f" {what}{land}", line=1)
        for land in ("Peru", "Papua New Guinea", "Chad")
        for what in ("capital", "currency", "anthem")
    ]
    for row in rows:
        assert corrupter("resample", rows).corrupt(row).corrupted_prompt[:9] == row.prompt[:9]


@pytest.mark.parametrize(
    "prompt",
    [
        "The key to the cabinets",
        "Water boils at a temperature of",
        "Michael Jordan plays the sport of",
        "A spider has eight legs and an ant has",
        "The dogs chased the cat because it was",
        "Who painted the Mona Lisa? Answer:",
    ],
)
def test_role_swap_leaves_what_it_would_scramble(prompt):
    assert corrupter("role_swap").corrupt(Row(prompt, " so")) is None


@pytest.mark.parametrize(
    "question",
    [
        "Who wrote Hamlet? Answer:",
        "Who was it? The author was",
        "Name the capital of Peru. The capital is",
    ],
)
def test_a_distractor_never_comes_between_a_question_and_its_cue(question):
    changer = corrupter("distractor", corpus=["It is cold."])
    for start in ("", "Tom was late. "):
        changed = changer.corrupt(Row(start + question, " so"))
        assert changed.corrupted_prompt == f"{start}It is cold. {question}"


def test_an_article_follows_the_word_that_is_swapped():
    row = Row("An owl chased a mouse. The one that fled was the", " mouse")
    assert corrupter("role_swap").corrupt(row).corrupted_prompt.startswith("A mouse chased an owl.")


def test_resample_takes_no_row_on_which_the_answer_still_holds():
    rows = [Row("In Belgium", " French"), Row("In Canada", " English", more_answers=[" French"])]
    assert corrupter("resample", rows).corrupt(rows[0]) is None
