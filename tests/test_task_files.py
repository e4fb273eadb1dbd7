"""Nested fields, templates, and answers that are not typed as the text to be scored."""

import json

import attrs
import pytest

from circuitkit import AnswerFormat, Context, InputError, Monitor, Workbench, get_task, register
from circuitkit.config.sections import ModelConfig

import tiny
from helpers import case


@pytest.fixture(scope="module")
def gpt2():
    return Workbench(ModelConfig(name="gpt2", precision="float32"), Monitor(quiet=True))


def first_pair(gpt2, task):
    """The first row's right and wrong tokens, and how the model does."""
    sample, performance = gpt2.check_data(task, 16)
    (row,) = sample.shown(1)
    return row["answer"], row["foil"], performance


def rows_of(tmp_path, objects, schema=None, tokenizer=None, **keys):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, objects)))
    schema = {"prompt": "p", "answer": "a"} | (schema or {})
    task = get_task(
        {"name": "t", "source": {"path": tmp_path / "a.jsonl"}, "schema": schema} | keys
    )
    return list(task.rows(Context(tokenizer, 0)))


def test_nested_fields_and_token_ids_score_the_names(gpt2):
    for task in (case("nested-fields"), case("token-id-columns", answer_format="token_id")):
        answer, foil, performance = first_pair(gpt2, task)
        assert (answer, foil) == ([" Nora"], [" Paul"]) and not performance.problem


def test_a_list_in_a_csv_cell_is_a_set(gpt2):
    answer, foil, _ = first_pair(gpt2, case("csv-list-cell"))
    assert (answer, foil) == ([" trees", " plants"], [" tools", " equipment"])


def test_a_threshold_makes_larger_years_right(gpt2):
    task = case("year-threshold", answer_format="greater_than")
    answer, foil, performance = first_pair(gpt2, task)
    assert answer == [str(year) for year in range(35, 100)]
    assert sorted(foil) == [f"{year:02}" for year in range(35)] and not performance.problem


def test_a_label_becomes_its_words_against_the_other_labels(gpt2):
    task = case("class-label", answer_map={1: ["are", "were"], 0: ["is", "was"]})
    answer, foil, performance = first_pair(gpt2, task)
    assert (answer, foil) == ([" are", " were"], [" is", " was"]) and not performance.problem


@pytest.mark.parametrize(
    "name, key",
    [
        ("year-threshold", "answer_format: greater_than"),
        ("token-id-columns", "answer_format: token_id"),
        ("class-label", "answer_map"),
    ],
)
def test_with_no_format_the_key_is_named_and_the_model_is_not_blamed(gpt2, name, key):
    *_, performance = first_pair(gpt2, case(name))
    assert key in performance.verdict and key in performance.problem
    assert "most often predicts" in performance.problem
    assert "do this task" not in performance.verdict + performance.problem


def test_numbers_that_the_model_predicts_are_scored_as_text(gpt2, tmp_path):
    def count(n):
        return f"{n - 3}, {n - 2}, {n - 1},"

    lines = (f"{count(n)};{n};{count(13 - n)};{13 - n}" for n in range(4, 10))
    (tmp_path / "a.csv").write_text("prompt;answer;corrupted_prompt;foil\n" + "\n".join(lines))
    schema = {"prompt": "prompt", "answer": "answer"}
    task = get_task({"name": "t", "source": {"path": tmp_path / "a.csv"}, "schema": schema})
    answer, _, performance = first_pair(gpt2, task)
    assert answer == [" 4"] and performance.verdict == "The model can do this task as posed."


@pytest.mark.parametrize(
    "name, prompt",
    [
        ("subject-slot", "Most people in Finland speak"),
        ("jinja-template", "Q: What do people in Portugal speak?\nA:"),
        ("jinja-beside-braces", "Languages. Q: What do people in Portugal speak?\nA:"),
    ],
)
def test_slots_are_filled(name, prompt):
    assert next(case(name).rows(None)).prompt == prompt


def test_a_subject_is_found_beside_a_nested_prompt_or_by_its_key(tmp_path):
    objects = [{"r": {"p": "{} is in", "subject": "Rome", "to": [{"s": "Italy"}]}, "who": "Pisa"}]
    schema = {"prompt": "r.p", "answer": "r.to.0.s"}
    (row,) = rows_of(tmp_path, objects, schema)
    assert (row.prompt, row.answer) == ("Rome is in", "Italy")
    assert rows_of(tmp_path, objects, schema | {"subject": "who"})[0].prompt == "Pisa is in"
    with pytest.raises(InputError, match=r"no field 'r.too'; did you mean 'to'"):
        rows_of(tmp_path, objects, schema | {"answer": "r.too"})
    exam = [{"p": "Is {} empty?", "a": "A", "c": ["yes", "no"], "subject": "algebra"}]
    assert rows_of(tmp_path, exam, {"choices": "c"})[0].prompt.startswith("Is {} empty?")


def test_jinja_runs_in_a_sandbox_and_cells_stay_text(tmp_path):
    objects = [{"p": "{{ 7*7 }} {a} {% if", "a": "x", "tags": ["b", "c"], "my col": "d"}]

    def filled(template):
        return rows_of(tmp_path, objects, prompt_template=template)[0].prompt

    assert filled("{{ p }}!") == filled("{{ p | trim }}!") == "{{ 7*7 }} {a} {% if!"
    loop = "{% for t in tags %}{{ t | upper }}{% endfor %} {my col} {prompt}"
    assert filled(loop) == "BC d {{ 7*7 }} {a} {% if"
    assert filled('{{"k": "{p}"}}') == '{"k": "{{ 7*7 }} {a} {% if"}'
    assert filled("{% raw %}{p}{% endraw %}{p}").startswith("{p}{{ 7")
    for template, message in [
        ("{{ p.__class__.__mro__ | list }}", "unsafe"),
        ("{% if p %}", "not valid"),
        ("{p} {{ tag | upper }}", "no column 'tag'"),
    ]:
        with pytest.raises(InputError, match=message):
            filled(template)


def test_a_loop_over_the_choices_sees_them_exchanged(tmp_path):
    template = "{prompt}{% for c in choices %} {{ 'AB'[loop.index0] }}) {{ c }}{% endfor %}"
    objects = [{"p": "Q", "a": "A", "choices": ["x", "y"]}]
    (row,) = rows_of(tmp_path, objects, {"choices": "choices"}, prompt_template=template)
    assert (row.prompt, row.corrupted_prompt) == ("Q A) x B) y", "Q A) y B) x")


def test_only_a_list_of_quoted_words_is_a_set_and_text_turns_that_off(tmp_path):
    sets = ["['a' 'b']", "{'b', 'a'}", "[np.str_('a'), np.str_('b')]", "['a', None, 'b']"]
    texts = ['("a", "b")', "[1, 2]", "['", " ['a', 'b']"]
    cells = [*sets, "[' ', 'x']", *texts]
    objects = [{"p": "p", "a": cell} for cell in cells]
    found = [(row.answer, *row.more_answers) for row in rows_of(tmp_path, objects)]
    assert found == [("a", "b")] * 4 + [(" ", "x"), *((text,) for text in texts)]
    assert rows_of(tmp_path, objects, answer_format="text")[0].answer == "['a' 'b']"


def test_where_digits_are_split_only_unambiguous_first_digits_count(tmp_path):
    objects = [{"p": "p", "a": 75}, {"p": "q", "a": 4}]
    row, small = rows_of(
        tmp_path, objects, tokenizer=tiny.tokenizer(), answer_format="greater_than"
    )
    assert [row.answer, *row.more_answers] == [str(n) for n in range(80, 100)]
    assert row.corrupted_answer == "69" and len(row.more_foils) == 69 and len(small.answer) == 2


@pytest.mark.parametrize(
    "answer, keys, message",
    [
        ("x", {"answer_format": "token_id"}, "'x' as a token id"),
        (10**6, {"answer_format": "token_id"}, "Use the model that the ids were made for"),
        (1834, {"answer_format": "greater_than"}, "up to 3 digits"),
        (2, {"answer_map": {0: "no", 1: "yes"}}, "label '2', and answer_map has only: 0, 1"),
        (0, {"answer_map": {0: "no", 1: ["no"]}}, "under two labels"),
        (0, {"answer_format": "token_ids"}, "did you mean 'token_id'"),
    ],
)
def test_a_cell_that_does_not_fit_its_format_is_named(tmp_path, answer, keys, message):
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path, [{"p": "p", "a": answer}], tokenizer=tiny.tokenizer(), **keys)


def test_an_answer_format_is_a_plugin(tmp_path):
    def shouted(read_rows, context):
        return (attrs.evolve(row, answer=row.answer.upper()) for row in read_rows())

    register(AnswerFormat("shouted", shouted))
    assert rows_of(tmp_path, [{"p": "p", "a": "x"}], answer_format="shouted")[0].answer == "X"


def test_jinja_conditions_see_truths_and_numbers(tmp_path):
    objects = [{"p": "a", "a": "x", "neg": False, "n": 1, "opts": ["u", "v"], "gap": ""}]

    def filled(template):
        return rows_of(tmp_path, objects, prompt_template=template)[0].prompt

    assert filled("{{ p }} is{% if neg %} not{% endif %} {{ neg }}") == "a is false"
    assert filled('{{ "Q: " ~ p }} {{ opts[n] }} {{- n + 1 }}') == "Q: a v2"
    assert filled("{p} {{ gap | title }}") == ""
    with pytest.raises(InputError, match="would put the answer into the prompt"):
        filled("Reply as {{a}}. {p}")
