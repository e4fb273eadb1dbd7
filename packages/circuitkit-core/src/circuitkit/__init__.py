"""Find circuits in transformer language models.

These names are the public interface, for users and for plugins. The ones that need torch are
imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

from circuitkit.config.document import at_least, is_fraction
from circuitkit.data.task import Context, Record, Request, Row, Task
from circuitkit.errors import InputError
from circuitkit.hookspecs import (
    Algorithm,
    Corruption,
    Family,
    Metric,
    NamedTask,
    Pillar,
    Renderer,
    Source,
    hookimpl,
)
from circuitkit.monitor import Monitor
from circuitkit.tasks import get_task, list_tasks, register_task

if TYPE_CHECKING:
    from circuitkit.circuit import Circuit
    from circuitkit.discovery import discover_circuit
    from circuitkit.engine.batch import Batch, Point
    from circuitkit.engine.experiment import Experiment
    from circuitkit.engine.readout import Readout
    from circuitkit.evaluating import evaluate_circuit
    from circuitkit.evaluation import Estimate, Evaluation, Finding
    from circuitkit.report import Report
    from circuitkit.storage import load_circuit

_LAZY = {
    "Batch": "engine.batch",
    "Circuit": "circuit",
    "Estimate": "evaluation",
    "Evaluation": "evaluation",
    "Finding": "evaluation",
    "Report": "report",
    "evaluate_circuit": "evaluating",
    "Experiment": "engine.experiment",
    "Point": "engine.batch",
    "Readout": "engine.readout",
    "discover_circuit": "discovery",
    "load_circuit": "storage",
}

__all__ = [
    "Algorithm",
    "Batch",
    "Circuit",
    "Context",
    "Corruption",
    "Estimate",
    "Evaluation",
    "Experiment",
    "Family",
    "Finding",
    "InputError",
    "Metric",
    "Monitor",
    "NamedTask",
    "Pillar",
    "Point",
    "Readout",
    "Record",
    "Renderer",
    "Report",
    "Request",
    "Row",
    "Source",
    "Task",
    "at_least",
    "discover_circuit",
    "evaluate_circuit",
    "get_task",
    "hookimpl",
    "is_fraction",
    "list_tasks",
    "load_circuit",
    "register_task",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'circuitkit' has no attribute '{name}'")
    return getattr(importlib.import_module(f"circuitkit.{_LAZY[name]}"), name)
