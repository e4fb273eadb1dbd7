"""Faults in the YAML files are found together, by key and line, before any model loads."""

import pytest

from circuitkit import InputError, get_task, list_tasks, read_discovery, register_task

from helpers import IOI_TASK, write_task

BASE = "model: {name: no/such-model}\ndiscovery:\n  algorithm: eap-ig\n  task: ioi\n"


def read(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
    return read_discovery(tmp_path / "config.yaml")


def test_values_are_read_as_typed(tmp_path):
    request = read(
        tmp_path,
        "\ufeff"
        + BASE
        + "  chat_template_mode: off\n  seed: 010\npruning: {target_sparsity: 1e-3}",
    )
    assert (request.task.chat_template_mode, request.settings.seed) == ("off", 10)
    assert request.selection.options["target_sparsity"] == 0.001
    task = write_task(tmp_path, columns=["No", "07"], schema={"prompt": "No", "answer": "07"})
    task.write_text(task.read_text().replace("'", ""))
    assert next(iter(get_task(task).rows(None))).answer == " Paris"


def test_all_faults_are_reported_together(tmp_path):
    with pytest.raises(InputError) as caught:
        read(
            tmp_path,
            BASE
            + "  level: egde\n  ig_stps: 3\n  ig_steps: 0\n  batch_size: 1.5\n  method: x\n"
            + "pruning:\n  target_sparsty: 0.1\n  target_sparsity: 30\n",
        )
    for fault in (
        "config.yaml has 7 faults",
        "discovery.level (line 5): Unknown level 'egde'; did you mean 'edge'?",
        "discovery.ig_stps (line 6): unknown key; did you mean 'ig_steps'?",
        "discovery.ig_steps (line 7): must be at least 1",
        "discovery.batch_size (line 8): expected a whole number",
        "discovery.method (line 9): not supported",
        "pruning.target_sparsty (line 11): unknown key; did you mean 'target_sparsity'?",
        "write 30% as 0.3",
    ):
        assert fault in str(caught.value)


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join(['*' + old] * 9)}]\n"
    for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    "text, message",
    [
        (BASE + "  task: ioi\n", "line 5.*appears twice"),
        (BASE + "\tlevel: node\n", "line 5: not valid YAML"),
        (BASE + "  intervention: zero\n", "'eap-ig' has no 'zero'"),
        (BASE + "output_path: notes.txt\n", "must end in .pt"),
        (BASE.replace("ioi", "oi"), "Unknown task 'oi'; did you mean 'ioi'"),
        (BASE.replace("{name: no/such-model}", "gpt2"), "expected a section with keys under it"),
        ("model: {name: gpt2}", "discovery: required"),
        ("", "must hold 'key: value' lines"),
        (IOI_TASK.read_text(), "this is a task file"),
        (BOMB, "aliases expand"),
        ("a: &a [*a]", "aliases expand"),
        ("a: " + "[" * 5000, "nested more than"),
        ("#" * 2**21, "1 MiB"),
    ],
    ids=range(13),
)
def test_a_faulty_config_names_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"metrc": "kl"}, "metrc .*did you mean 'metric'"),
        ({"metric": "kl"}, "'kl' is zero; use eap-ig"),
        ({"metric": "accuracy"}, "reporting only; discover with: logit_diff"),
        ({"corruption": {"strategy": "scramble"}}, "Unknown corruption strategy"),
        ({"source": {"type": "cvs", "path": "rows.csv"}}, "did you mean 'csv'"),
        ({"source": {"type": "csv", "path": "gone.csv"}}, "Cannot read .*gone.csv"),
    ],
)
def test_a_faulty_task_is_refused_before_the_model_loads(tmp_path, keys, message):
    write_task(tmp_path, **keys)
    with pytest.raises(InputError, match=message):
        read(tmp_path, BASE.replace("ioi", "task.yaml").replace("eap-ig", "eap"))


def test_another_algorithms_option_gets_a_note(tmp_path):
    request = read(tmp_path, BASE.replace("eap-ig", "eap") + "  ig_steps: 3\n")
    assert "discovery.ig_steps is ignored" in request.notes[0]


def test_the_resolved_config_reads_back_as_the_same_request(tmp_path):
    write_task(tmp_path)
    request = read(tmp_path, BASE.replace("ioi", "task.yaml").replace("eap-ig", "nap-ig-inputs"))
    assert read_discovery(request.resolved()) == request
    assert str(request.output_path) == "results/eap-ig_no_such-model_capitals_node.pt"


def test_a_registered_task_is_found_by_name(tmp_path):
    task = register_task(write_task(tmp_path))
    assert get_task("capitals") is task and {"capitals", "ioi"} <= set(list_tasks())
