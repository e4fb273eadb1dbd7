"""Find circuits in transformer language models.

These names are the public interface, for users and for plugins. The ones that need torch are
imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

from circuitkit.config.discovery import Discovery, read_discovery
from circuitkit.config.document import at_least, checked, is_fraction, strategy
from circuitkit.data.choices import multiple_choice
from circuitkit.data.example import Example, Target
from circuitkit.data.task import Context, Record, Request, Row, Strategy, Task, column_key
from circuitkit.errors import InputError, is_out_of_memory
from circuitkit.files import (
    check_writable,
    csv_bytes,
    json_bytes,
    read_json,
    shareable,
    write_files,
)
from circuitkit.hookspecs import (
    Algorithm,
    Application,
    Corruption,
    Exporter,
    Family,
    Metric,
    NamedTask,
    Pillar,
    Renderer,
    Source,
    hookimpl,
)
from circuitkit.monitor import Monitor
from circuitkit.naming import own_name
from circuitkit.processes import sharded
from circuitkit.tasks import get_task, list_tasks, register_task

if TYPE_CHECKING:
    from circuitkit.applying import Job, Outcome
    from circuitkit.circuit import Circuit, Provenance, Scores, Table
    from circuitkit.discovery import discover_circuit
    from circuitkit.engine.attention import Attention
    from circuitkit.engine.batch import Batch
    from circuitkit.engine.block import Block
    from circuitkit.engine.experiment import Experiment
    from circuitkit.engine.gradients import Point
    from circuitkit.engine.model import Model
    from circuitkit.engine.norm import Norm
    from circuitkit.engine.overrides import Overrides
    from circuitkit.engine.products import own_modes, product
    from circuitkit.engine.readout import Readout, divergence
    from circuitkit.engine.walk import Walk
    from circuitkit.evaluating import evaluate_circuit
    from circuitkit.evaluation import Evaluation, Finding
    from circuitkit.formats.tensor_file import read_stored, tensor_bytes
    from circuitkit.graph import Graph, Shape, share
    from circuitkit.pipeline import Pipeline
    from circuitkit.report import Report
    from circuitkit.storage import load_circuit
    from circuitkit.uncertainty import Estimate
    from circuitkit.workbench import Workbench

_LAZY = {
    "applying": ("Job", "Outcome"),
    "circuit": ("Circuit", "Provenance", "Scores", "Table"),
    "discovery": ("discover_circuit",),
    "engine.attention": ("Attention",),
    "engine.batch": ("Batch",),
    "engine.gradients": ("Point",),
    "engine.norm": ("Norm",),
    "engine.overrides": ("Overrides",),
    "engine.block": ("Block",),
    "engine.experiment": ("Experiment",),
    "engine.model": ("Model",),
    "engine.products": ("own_modes", "product"),
    "formats.tensor_file": ("read_stored", "tensor_bytes"),
    "workbench": ("Workbench",),
    "engine.readout": ("Readout", "divergence"),
    "engine.walk": ("Walk",),
    "evaluating": ("evaluate_circuit",),
    "evaluation": ("Evaluation", "Finding"),
    "uncertainty": ("Estimate",),
    "graph": ("Graph", "Shape", "share"),
    "pipeline": ("Pipeline",),
    "report": ("Report",),
    "storage": ("load_circuit",),
}

__all__ = [
    "Algorithm",
    "Application",
    "Attention",
    "Batch",
    "Block",
    "Circuit",
    "Context",
    "Corruption",
    "Discovery",
    "Estimate",
    "Evaluation",
    "Example",
    "Experiment",
    "Exporter",
    "Family",
    "Finding",
    "Graph",
    "InputError",
    "Job",
    "Metric",
    "Model",
    "Monitor",
    "NamedTask",
    "Norm",
    "Outcome",
    "Overrides",
    "Pillar",
    "Pipeline",
    "Point",
    "Provenance",
    "Readout",
    "Record",
    "Renderer",
    "Report",
    "Request",
    "Row",
    "Scores",
    "Shape",
    "Source",
    "Strategy",
    "Table",
    "Target",
    "Task",
    "Walk",
    "Workbench",
    "at_least",
    "check_writable",
    "checked",
    "column_key",
    "csv_bytes",
    "discover_circuit",
    "divergence",
    "evaluate_circuit",
    "get_task",
    "hookimpl",
    "is_fraction",
    "is_out_of_memory",
    "json_bytes",
    "list_tasks",
    "load_circuit",
    "multiple_choice",
    "own_modes",
    "own_name",
    "product",
    "read_discovery",
    "read_json",
    "read_stored",
    "register_task",
    "sharded",
    "share",
    "shareable",
    "strategy",
    "tensor_bytes",
    "write_files",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"circuitkit.{module}"), name)
    raise AttributeError(f"module 'circuitkit' has no attribute '{name}'")
