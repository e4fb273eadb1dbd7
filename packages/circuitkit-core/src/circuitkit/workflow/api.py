"""The three calls that most programs need: `discover`, `discover_circuit`, `evaluate_circuit`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import attrs

from circuitkit.config.document import from_keywords
from circuitkit.config.sections import ConfigLike, ModelConfig
from circuitkit.config.yaml_file import parse_yaml, read_text
from circuitkit.errors import InputError
from circuitkit.monitor import Monitor
from circuitkit.storage.files import check_writable
from circuitkit.storage.native import files_of
from circuitkit.workflow.circuit import Circuit, load_circuit, result_path, task_for
from circuitkit.workflow.loading import name_and_stock
from circuitkit.workflow.plans.discovery import Discovery, read_discovery
from circuitkit.workflow.plans.evaluation import check_pillars, plan_evaluation
from circuitkit.workflow.plans.flat import MODEL_KEYS, request_from_call
from circuitkit.workflow.plans.tasks import TaskLike
from circuitkit.workflow.report import Report
from circuitkit.workflow.workbench import Workbench


def discover(
    model: Any,
    task: TaskLike,
    *,
    tokenizer: Any = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> Circuit:
    """Find a circuit and return it. Nothing is written.

    Args:
        model: a hub id, a folder, or a loaded transformers model, which is not changed.
        task: a task's name or file, a `Task`, or a list of `Row`s, paired or not.
        tokenizer: by default, the one that has the model's name.
        monitor: receives notes and progress. By default, notes go to the `circuitkit` logger.
        settings: `algorithm`, `level`, `num_examples`, `intervention`, `seed` and the options of
            the algorithm and level; `positions`; `faithfulness`, `top`, `sparsity` or a `selector`
            with its options, and `scope`, `keep` and `drop`; `revision`, `adapter`, `precision`,
            `device`, `device_map` and `trust_remote_code`; and `metric` and `corruption`, in place
            of the task's own. An algorithm or a metric may be a function.
    """
    name, stock = name_and_stock(model)
    config = from_keywords(
        ModelConfig, name=name, **{key: settings.pop(key, None) for key in MODEL_KEYS}
    )
    request = request_from_call("discover()", config, task, **settings)
    return Workbench(request.model, monitor, stock, tokenizer).discover(request)


def discover_circuit(
    config: ConfigLike | Discovery,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    monitor: Monitor | None = None,
) -> Circuit:
    """Find a circuit, and write it to the config's `output_path`.

    Args:
        config: a discovery config, as a dict or the path of a YAML file.
        overrides: values for dotted keys, such as `{"discovery.level": "edge"}`.
        model: a loaded transformers model to use in place of `model.name`. It is not changed.
        tokenizer: likewise.
        monitor: receives notes and progress. By default, notes go to the `circuitkit` logger.
    """
    request = config if isinstance(config, Discovery) else read_discovery(config, overrides)
    check_writable(request.output_path)
    return Workbench(request.model, monitor, model, tokenizer).discover(request, write=True)


def _is_config(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        if Path(value).suffix not in (".yaml", ".yml"):
            return False
        keys, _ = parse_yaml(read_text(Path(value)), str(value))
        return isinstance(keys, Mapping) and "discovery" in keys
    return isinstance(value, Mapping)


def evaluate_circuit(
    circuit: Circuit | ConfigLike,
    pruned_artifact_path: str | os.PathLike[str] | None = None,
    *,
    task: TaskLike | None = None,
    pillars: Sequence[str] | str | None = None,
    num_examples: int | str | None = None,
    model: Any = None,
    tokenizer: Any = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    precision: str | None = None,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    report_path: str | os.PathLike[str] | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> Report:
    """Say how faithful a circuit is, on rows that discovery did not see.

    Args:
        circuit: a `Circuit`, its file, or the discovery config that wrote it.
        pruned_artifact_path: with a config, the circuit's file if it is not at `output_path`.
        task: by default the circuit's own.
        pillars: by default the quick ones.
        model: a name or a loaded model; by default the circuit's own, at its `revision` and with
            its `adapter`.
        report_path: where to write the report too, if anywhere.
        options: `seed`, `metric`, `batch_size`, `allow_other_weights`, and the pillars' own.
    """
    plan = plan_evaluation(num_examples=num_examples, task=task, pillars=pillars, **options)
    if _is_config(circuit):
        request = read_discovery(cast(ConfigLike, circuit))
        plan = attrs.evolve(plan, task=plan.task or request.task)
        model = model or request.model.name
        circuit = pruned_artifact_path or result_path(request)
    elif pruned_artifact_path:
        raise InputError("The second argument goes with a config; give a task as `task=`")
    settings = {
        "revision": revision,
        "adapter": adapter and str(adapter),
        "precision": precision,
        "device": device,
        "device_map": device_map,
        "trust_remote_code": trust_remote_code,
    }
    if not isinstance(circuit, Circuit):
        circuit = load_circuit(str(circuit), model, task=plan.task, tokenizer=tokenizer, **settings)
    # All that can be refused without the model is refused before it loads.
    own_task = task_for(circuit, plan.task)
    check_pillars(plan, own_task, circuit.provenance.repeatable)
    if report_path:
        check_writable(Path(report_path), spare=files_of(circuit), suffixes=(".json", ".html"))
    bench = Workbench.for_circuit(circuit, model, tokenizer, monitor, **settings)
    report = bench.evaluate(circuit, attrs.evolve(plan, task=own_task))
    if report_path:
        report.save(report_path)
    return report
