"""The pipeline file. Its sections are also what the methods of `Pipeline` take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from circuitkit import Application, Discovery, InputError
from circuitkit.config.document import Document, resolve
from circuitkit.config.sections import ConfigLike
from circuitkit.plugins.offers import NoOptions
from circuitkit.plugins.registry import registry
from circuitkit.storage.files import check_writable
from circuitkit.storage.folders import check_replaceable
from circuitkit.workflow.plans.evaluation import EvaluationPlan, check_pillars, read_evaluation
from circuitkit.workflow.plans.flat import read_flat_request
from circuitkit.workflow.rendering import find_renderer
from circuitkit.workflow.workbench import NEEDS_ONE_DEVICE, NEEDS_PLAIN_WEIGHTS
from circuitkit_algos.pipeline.sections import (
    CustomData,
    ExportSection,
    VisualizeSection,
    custom_task,
)

OUTPUT_DIR = "./pipeline_output"


@attrs.frozen(kw_only=True)
class _File:
    """The top-level keys. Those typed Any are checked by their own readers."""

    model: Any = None
    task: Any = None
    custom_data: Any = None
    revision: Any = None
    adapter: Any = None
    precision: Any = None
    device: Any = None
    device_map: Any = None
    trust_remote_code: Any = None
    output_dir: str = OUTPUT_DIR
    discovery: dict[str, Any] | None = None
    evaluate: dict[str, Any] | None = None
    applications: Any = None
    benchmark: dict[str, Any] | None = None
    export: Any = None
    visualize: Any = None


@attrs.frozen
class _Switch:
    enabled: bool


Step = tuple[Application, Any]
"""An application and its options."""


@attrs.frozen
class PipelinePlan:
    """A pipeline file that has been checked. A stage that is left out is None."""

    discovery: Discovery
    evaluation: EvaluationPlan | None
    applications: list[Step]
    export: ExportSection | None
    page: Path | None


def read_application(document: Document, values: Any, *path: str) -> Step | None:
    """Read one application with its options, or record why it cannot be read."""
    options = dict(values) if isinstance(values, Mapping) else {"type": values}
    with document.at(*path, "type"):
        if not (name := options.pop("type", None)):
            raise InputError(f"required; choose from: {', '.join(registry().names(Application))}")
        offer = registry().find(Application, str(name))
        notes_before = len(document.notes)
        (chosen,) = document.read_options({Application: [offer]}, NoOptions, options, path)
        while len(document.notes) > notes_before:  # here, another application's key is a mistake
            document.fault((), document.notes.pop().replace(" is ignored", ""))
        return offer, chosen
    return None


def _read_applications(document: Document) -> list[Step]:
    listed = document.values.get("applications") or []
    if isinstance(listed, Mapping) and "type" not in listed:
        for name, options in listed.items():
            if not isinstance(options, Mapping | None):
                document.fault(("applications", name), "expected a section with its options")
        entries: dict[str, Any] = {
            name: {**(options if isinstance(options, Mapping) else {}), "type": name}
            for name, options in listed.items()
        }
    else:
        entries = {
            str(i): entry
            for i, entry in enumerate(listed if isinstance(listed, list) else [listed])
        }
    steps = (
        read_application(document, entry, "applications", key) for key, entry in entries.items()
    )
    return [step for step in steps if step]


def _read_benchmark(document: Document) -> list[Step]:
    """The section stands for a last application, so that its figures reach the model card."""
    if not isinstance(section := document.values.get("benchmark"), Mapping):
        return []
    options = {**section, "type": "benchmark"}
    switch = document.read(_Switch, {"enabled": options.pop("enabled", True)}, "benchmark")
    step = switch and switch.enabled and read_application(document, options, "benchmark")
    if not step or step[1] is None:
        return []
    application, chosen = step
    tasks = (str(document.locate(t)) if t.endswith((".yaml", ".yml")) else t for t in chosen.tasks)
    return [(application, attrs.evolve(chosen, tasks=tuple(tasks)))]


def read_export(document: Document, model: str, *others: Path) -> ExportSection | None:
    """Read the `export` section. `others` are files that the export must not swallow."""
    if (export := document.read(ExportSection, document.values["export"], "export")) is not None:
        with document.at("export", "path"):
            check_replaceable(export.folder, [Path(model), *others])
    return export


def read_page(document: Document, folder: Path) -> Path | None:
    """Return where the report page goes, or None if it is turned off."""
    section = document.read(VisualizeSection, document.values.get("visualize") or {}, "visualize")
    if section is None or not section.enabled:
        return None
    page = (
        resolve(Path(), section.output) if section.output else folder / "faithfulness_report.html"
    )
    with document.at("visualize", "output"):
        find_renderer(page)
        if section.output:
            check_writable(page)
    return page


def _read_request(document: Document) -> Discovery | None:
    if "custom_data" not in document.values:
        return read_flat_request(document)
    if (custom := document.read(CustomData, document.values["custom_data"], "custom_data")) is None:
        return None
    document.values["task"] = custom_task(custom, document.locate(custom.path))
    return read_flat_request(document, task_key="custom_data")


def read_pipeline(source: ConfigLike, overrides: Mapping[str, Any] | None = None) -> PipelinePlan:
    """Check all of a pipeline file, and the places that it writes to."""
    document = Document(source, "The pipeline")
    document.override(overrides or {})
    values = document.values
    if isinstance(values.get("model"), Mapping):
        document.fault(("model",), "must be a name here; run a discovery config with discover-yaml")
        document.finish()
    document.read(_File, values)
    if request := _read_request(document):
        request = request.in_folder(resolve(Path(), str(values.get("output_dir") or OUTPUT_DIR)))
        with document.at("output_dir"):
            check_writable(request.output_path)
    evaluation = None
    if isinstance(values.get("evaluate", False), Mapping | None):
        evaluation = read_evaluation(document, values["evaluate"] or {})
        evaluation = evaluation if evaluation and evaluation.settings.enabled else None
    if evaluation and request:
        with document.at("evaluate", "pillars"):
            check_pillars(evaluation, evaluation.task or request.task, repeatable=True)
    applications = _read_applications(document) + _read_benchmark(document)
    if applications and values.get("device_map"):
        document.fault(("applications",), NEEDS_ONE_DEVICE)
    edits = [application.edits for application, _ in applications]
    edits += ["weights"] * (values.get("export") is not None)
    if "activations" in edits and "weights" in edits[edits.index("activations") :]:
        document.fault(("applications",), NEEDS_PLAIN_WEIGHTS)
    page = read_page(document, request.output_path.parent if request else Path())
    export = None
    if values.get("export") is not None:
        outputs = [
            path for path in (request and request.output_path, page) if isinstance(path, Path)
        ]
        export = read_export(document, request.model.name if request else "model", *outputs)
        if not values.get("applications"):
            document.fault(("export",), "needs an application before it, such as prune")
    document.finish()
    assert request
    return PipelinePlan(request, evaluation, applications, export, page)
