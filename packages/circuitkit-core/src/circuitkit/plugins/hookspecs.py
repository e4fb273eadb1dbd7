"""The hooks that a plugin's module may implement. Each returns a list of offers."""

import pluggy

from circuitkit.plugins import offers

INTERFACE = 3
"""The version of the plugin interface. It goes up whenever a hook or an operation is added."""

hookspec = pluggy.HookspecMarker("circuitkit")
hookimpl = pluggy.HookimplMarker("circuitkit")


@hookspec
def circuitkit_interface() -> int:
    """Return the lowest version of the interface that this plugin works with."""
    return 1


@hookspec
def circuitkit_algorithms() -> list[offers.Algorithm]:
    """Return the discovery algorithms that this plugin offers."""
    return []


@hookspec
def circuitkit_levels() -> list[offers.Level]:
    """Return the component spaces that this plugin offers."""
    return []


@hookspec
def circuitkit_selectors() -> list[offers.Selector]:
    """Return the selection rules that this plugin offers."""
    return []


@hookspec
def circuitkit_corruptions() -> list[offers.Corruption]:
    """Return the corruption strategies that this plugin offers."""
    return []


@hookspec
def circuitkit_sources() -> list[offers.Source]:
    """Return the source types that this plugin offers."""
    return []


@hookspec
def circuitkit_answer_formats() -> list[offers.AnswerFormat]:
    """Return the answer formats that this plugin offers."""
    return []


@hookspec
def circuitkit_tasks() -> list[offers.NamedTask]:
    """Return the tasks that this plugin offers."""
    return []


@hookspec
def circuitkit_task_readers() -> list[offers.TaskReader]:
    """Return the readers of task files that this plugin offers."""
    return []


@hookspec
def circuitkit_preparers() -> list[offers.Preparer]:
    """Return the row preparers that this plugin offers."""
    return []


@hookspec
def circuitkit_metrics() -> list[offers.Metric]:
    """Return the metrics that this plugin offers."""
    return []


@hookspec
def circuitkit_families() -> list[offers.Family]:
    """Return the model families that this plugin offers."""
    return []


@hookspec
def circuitkit_pillars() -> list[offers.Pillar]:
    """Return the evaluation pillars that this plugin offers."""
    return []


@hookspec
def circuitkit_roles() -> list[offers.Role]:
    """Return the tests of what a node does that this plugin offers."""
    return []


@hookspec
def circuitkit_formats() -> list[offers.Format]:
    """Return the circuit formats that this plugin offers."""
    return []


@hookspec
def circuitkit_renderers() -> list[offers.Renderer]:
    """Return the report formats that this plugin offers."""
    return []


@hookspec
def circuitkit_applications() -> list[offers.Application]:
    """Return the applications that this plugin offers."""
    return []


@hookspec
def circuitkit_exporters() -> list[offers.Exporter]:
    """Return the checkpoint formats that this plugin offers."""
    return []


@hookspec
def circuitkit_commands() -> list[offers.Command]:
    """Return the commands that this plugin offers."""
    return []


@hookspec
def circuitkit_public_names() -> list[offers.PublicName]:
    """Return the names that this plugin adds to `circuitkit`."""
    return []
