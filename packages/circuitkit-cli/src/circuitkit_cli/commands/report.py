"""`circuitkit report`: a circuit's page or one of its figures, with what that needs measured."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import rich_click as click

from circuitkit import InputError, Monitor
from circuitkit.storage.files import check_writable
from circuitkit.workflow.rendering import find_renderer, write_page
from circuitkit_algos.options import NODES_EXPLAINED, Explain
from circuitkit_cli.display import monitored, say
from circuitkit_cli.flags import model_flags, open_circuit, selection_flags, take_selection

if TYPE_CHECKING:
    from circuitkit import Circuit, Report
    from circuitkit_algos.explanation.result import Explanation
    from circuitkit_algos.setting import Setting

OUTDATED = "This evaluation is not of the circuit's own task as its data and plugins now stand."
NEEDS = {
    "graph": "explanation",
    "roles": "explanation",
    "heatmap": None,
    "curve": "evaluation",
    "lens": "explanation",
    "attention": "explanation",
}
"""What each figure is drawn from, beside the circuit."""


@attrs.frozen
class _Results:
    """A circuit's results: those that are stored beside it, or else new ones."""

    circuit: "Circuit"
    flags: dict[str, Any]
    monitor: Monitor
    may_run: bool

    @cached_property
    def _setting(self) -> "Setting | InputError":
        """The model is loaded, or fails to load, only once."""
        from circuitkit_algos.setting import Setting

        try:
            return Setting.load(self.circuit, tokenizer=None, monitor=self.monitor, **self.flags)
        except InputError as error:
            return error

    def _get[T](
        self, noun: str, stored: Callable[..., T | None], run: Callable[..., T]
    ) -> T | None:
        has_flags = any(self.flags.values())
        result = None if has_flags else stored(self.circuit)
        if result is not None or not self.may_run:
            return result
        try:
            if isinstance(self._setting, InputError):
                raise self._setting
            return run(self._setting)
        except InputError as error:
            if has_flags:
                raise
            self.monitor.note(f"There is no {noun}. {error}")
            return None

    def report(self, path: str | None = None) -> "Report | None":
        from circuitkit import Report
        from circuitkit.workflow.plans.evaluation import plan_evaluation
        from circuitkit.workflow.report import is_outdated, stored_report

        def run(setting: "Setting") -> Report:
            allowed = self.flags["allow_other_weights"]
            plan = plan_evaluation(task=setting.given_task, allow_other_weights=allowed)
            report = setting.bench.evaluate(self.circuit, plan)
            report.save_beside_circuit()
            return report

        if not path:
            return self._get("evaluation", stored_report, run)
        report = Report.load(path, self.circuit)
        report["notes"].extend([OUTDATED] * is_outdated(report))
        return report

    def explanation(self, path: str | None = None) -> "Explanation | None":
        from circuitkit_algos.explanation.api import explain_in
        from circuitkit_algos.explanation.result import Explanation

        wanted = min(NODES_EXPLAINED, int(self.circuit.kept_nodes()[1:].sum()))

        def stored(circuit: "Circuit") -> Explanation | None:
            found = Explanation.stored(circuit)
            return found if found and (len(found.nodes) >= wanted or not self.may_run) else None

        def run(setting: "Setting") -> Explanation:
            explanation = explain_in(setting, Explain(top=NODES_EXPLAINED))
            explanation.save_beside_circuit()
            return explanation

        return (
            Explanation.load(path, self.circuit) if path else self._get("explanation", stored, run)
        )


@click.command()
@click.argument("artifact", metavar="CIRCUIT")
@click.option(
    "-o", "--output", metavar="FILE", help=".html, .svg, .pdf or .png. Default: a page beside it."
)
@click.option("--figure", type=click.Choice(list(NEEDS)), help="Which to draw. Default: graph.")
@click.option("--beside", metavar="CIRCUIT", help="Show another circuit next to it.")
@click.option("-r", "--report-path", metavar="FILE.json", help="The evaluation to show.")
@click.option("-e", "--explanation-path", metavar="FILE.json", help="The explanation to show.")
@selection_flags
@click.option("--no-evaluate", is_flag=True, help="Load no model, and show only what is stored.")
@model_flags
def report(
    artifact: str,
    output: str | None,
    figure: str | None,
    beside: str | None,
    report_path: str | None,
    explanation_path: str | None,
    no_evaluate: bool,
    **flags: Any,
) -> None:
    """Draw a CIRCUIT as one page that works offline, or as a figure for a paper.

    It shows the fullest current evaluation and explanation beside the circuit, or else runs them.
    """
    selection = take_selection(flags)
    if report_path and any(flags.values()):
        raise InputError("-r shows a finished evaluation, so it takes no model or task flags")
    renderer = find_renderer(Path(output or "page.html"))
    for name, value in (("figure", figure), ("beside", beside)):
        if value and name not in renderer.extras:
            raise InputError(f"--{name} does not go with a .{renderer.name} file; see -o")
    needs = {"evaluation", "explanation"}
    if "figure" in renderer.extras:
        needs &= {NEEDS[figure or "graph"]}
    with monitored() as monitor:
        from circuitkit.workflow.report import default_report_path, is_outdated
        from circuitkit_algos.report.view import View

        circuit = open_circuit(artifact, selection, flags, monitor)
        other = open_circuit(beside, {}, flags, monitor) if beside else None
        page = Path(output) if output else default_report_path(circuit).with_suffix(".html")
        check_writable(page, spare=[Path(artifact)])
        results = _Results(circuit, flags, monitor, not no_evaluate)
        result = results.report(report_path) if "evaluation" in needs else None
        extras: dict[str, Any] = {"figure": figure}
        if "explanation" in needs.intersection(renderer.extras):
            extras["explanation"] = results.explanation(explanation_path)
        if other is not None:
            results = attrs.evolve(results, circuit=other)
            extras["beside"] = View(other, results.report(), results.explanation())
    is_foreign = result and (result.get("model_difference") or is_outdated(result))
    if not output and (selection or is_foreign):  # the plain name is for the circuit as it is
        mark = result.get("request", circuit.fingerprint) if result else circuit.fingerprint
        page = page.with_stem(f"{page.stem}_{mark[:8]}")
    if not output and other is not None:
        page = page.with_stem(f"{page.stem}_{other.fingerprint[:8]}")
    write_page(page, circuit, result, **extras)
    say(f"Wrote {page}")
