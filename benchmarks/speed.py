"""Time CircuitKit beside this machine's matrix-product floor and beside its peers.

Every case runs in a process of its own, one at a time, and the tables are printed as Markdown.
`nox -s benchmark` builds the peers' environments and runs this.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from inputs import write_task

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LEVELS = ("node", "neuron", "edge")
OURS = Path(sys.executable).with_name("circuitkit")
AUTO_CIRCUIT_BATCHES = (8, 32)
SPREAD = {"ig_rule": "spread"}
PEER_ALGORITHMS = """eap eap-ig eap-ig-activations eap-clean-corrupted eap-exact atp-gd eap-gp relp
peap eap-ifr acdc ibcircuit cdt""".split()


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        cells = (
            f"{cell:.{1 if cell >= 10 else 2}f}" if isinstance(cell, float) else str(cell)
            for cell in row
        )
        print(f"| {' | '.join(cells)} |", flush=True)


class Bench:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self.folder, self.arguments, self.peers = folder, arguments, arguments.peers.absolute()

    def task(self, shape: str, rows: int) -> Path:
        return write_task(self.folder, shape, rows, self.arguments.seed)

    def _run(self, command: Sequence[Any], limit: float | None = None) -> str:
        result = subprocess.run(
            list(map(str, command)), cwd=self.folder, capture_output=True, text=True, timeout=limit
        )
        if result.returncode:
            raise RuntimeError(f"{command} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
        return result.stdout

    def _case(self, *command: Any, **settings: Any) -> dict[str, Any]:
        return json.loads(self._run([*command, json.dumps(settings, default=str)]).splitlines()[-1])

    def ours(
        self, case: str, shape: str, rows: int, model: str = "gpt2", **settings: Any
    ) -> dict[str, Any]:
        settings |= {"model": model, "task": self.task(shape, rows), "rows": rows}
        return self.case(case, **settings)

    def case(self, case: str, **settings: Any) -> dict[str, Any]:
        return self._case(sys.executable, HERE / "cases.py", case, **settings)

    def peer(self, name: str, **settings: Any) -> dict[str, Any]:
        script = HERE / f"peers/{name.replace('-', '_')}_case.py"
        return self._case(self.peers / name / "bin/python", script, **settings)

    def command(self, *command: Any, limit: float | None = None) -> float:
        start = time.perf_counter()
        self._run(command, limit)
        return time.perf_counter() - start

    def discover(self, task: Path, *flags: Any, model: str = "gpt2") -> float:
        return self.command(
            OURS, "discover-yaml", "-m", model, "-t", task, "-o", "ours.pt", "-s", 0.3, *flags
        )

    def peer_discover(
        self, task: Path, *flags: Any, model: str = "gpt2", limit: float | None = None
    ) -> float | str:
        (output := self.folder / "peer.pt").unlink(missing_ok=True)
        command = (
            self.peers / "circuitkit/bin/circuitkit",
            "discover-yaml",
            "-m",
            model,
            "-o",
            output,
        )
        try:
            taken = self.command(*command, "-t", task.with_name("peer.yaml"), *flags, limit=limit)
        except subprocess.TimeoutExpired:
            return f"over {limit:g}"
        except RuntimeError:
            return "failed"
        return taken if output.exists() else "failed"

    def ratios(self) -> None:
        exact, short = {"precision": "float32"}, self.task("short", 128)
        edge = self.ours("attribution", "short", 128, level="edge", repeats=3, **exact | SPREAD)
        five = self.ours("attribution", "short", 128, level="edge", curve=True, **exact)
        others = [
            self.peer("auto-circuit", folder=short.parent, batch_size=size, curve=size == 32)
            for size in AUTO_CIRCUIT_BATCHES
        ]
        other = min(others, key=itemgetter("seconds"))
        command = statistics.median(self.discover(short) for _ in range(3))
        peer_command = self.peer_discover(short)
        assert isinstance(peer_command, float), f"CircuitKit 0.2.0 {peer_command}"
        rows = [
            (
                "auto-circuit's edge scores ÷ ours under `spread`, s",
                other["seconds"],
                edge["seconds"],
            ),
            ("The same at five points each, s", other["seconds"], five["seconds"]),
            (
                "Our peak memory ÷ auto-circuit's, GB",
                edge["peak"] / 1e9,
                other["peak"] / 1e9,
            ),
            ("auto-circuit's edge curve ÷ ours, s", others[-1]["curve"], five["curve"]),
            ("CircuitKit 0.2.0's `discover-yaml` ÷ ours, s", peer_command, command),
        ]
        table(
            "Beside the peers",
            ["Measure", "First", "Second", "Ratio"],
            [(*row, row[1] / row[2]) for row in rows],
        )
        table(
            "auto-circuit by batch size",
            ["Batch", "Scores, s", "Peak GB"],
            [
                (size, found["seconds"], found["peak"] / 1e9)
                for size, found in zip(AUTO_CIRCUIT_BATCHES, others, strict=True)
            ],
        )

    def evaluating(self) -> None:
        def row(level: str) -> tuple[Any, ...]:
            flags = OURS, "discover", "-m", "gpt2", "-t", "ioi", "-l", level, "-s", 0.3
            plain = min(self.command(*flags, "-o", "plain.pt") for _ in range(2))
            evaluated = self.command(*flags, "-o", f"{level}.pt", "--evaluate")
            report = self.command(OURS, "report", f"{level}.pt")
            return level, plain, evaluated, report, (evaluated + report) / plain

        table(
            "Whole commands on GPT-2's `ioi`, in seconds",
            ["Level", "discover -s 0.3", "With --evaluate", "Then report", "Both ÷ the first"],
            map(row, ("node", "edge")),
        )

    def inputs(self) -> None:
        def row(model: str, shape: str, rows: int, level: str, precision: str) -> tuple[Any, ...]:
            found = self.ours("attribution", shape, rows, model, level=level, precision=precision)
            taken, name = found["seconds"], model.rpartition("/")[2]
            return (
                name,
                shape,
                rows,
                level,
                precision,
                taken,
                taken / found["floor"],
                found["peak"] / 1e9,
            )

        cases = [
            *(("gpt2", "short", rows, "node", "float32") for rows in (16, 128, 512)),
            *(("gpt2", "short", 128, level, "float32") for level in LEVELS[1:]),
            ("gpt2", "long", 8, "node", "float32"),
            ("gpt2", "unequal", 128, "node", "float32"),
            (SMOL, "short", 64, "edge", "float32"),
        ]
        if self.case("processor")["bfloat16"]:
            cases += [("gpt2", "short", 128, level, "bfloat16") for level in LEVELS]
        header = ["Model", "Prompts", "Rows", "Level", "Precision", "Seconds", "× floor", "Peak GB"]
        table("eap-ig by input", header, (row(*case) for case in cases))

    def algorithms(self) -> None:
        task, limit = self.task("short", 16), self.arguments.limit
        times = [self.ours("algorithms", "short", 16, level=level, limit=limit) for level in LEVELS]
        times.append(self.ours("algorithms", "short", 16, SMOL, level="node", limit=limit))

        def commands(name: str) -> tuple[float | str, float | str]:
            if name not in PEER_ALGORITHMS or isinstance(times[0][name], str):
                return "", ""
            flags = "-a", name, "--num-examples", 16
            return self.discover(task, *flags), self.peer_discover(
                task, *flags, "-b", 16, limit=4 * limit
            )

        table(
            "Algorithms on 16 rows, in seconds",
            ["Algorithm", "Node", "Neuron", "Edge", "SmolLM2, node", "Command", "CircuitKit 0.2.0"],
            (
                (f"`{name}`", *(each.get(name, "") for each in times), *commands(name))
                for name in times[0]
            ),
        )

    def stages(self) -> None:
        task = self.task("short", 16)
        python = self.ours("stages", "short", 16)
        peer = self.peer("circuitkit", model="gpt2", rows_file=task.with_name("train.csv"), rows=16)
        self.discover(task, "-n", 16)
        commands = {
            "all quick pillars": ("evaluate", "-a", "ours.pt", "-n", 16),
            "report": ("report", "ours.pt", "-r", "ours_report.json"),
            "prune, repair and export": ("prune", "-a", "ours.pt", "--scope", "heads", "-o", "out"),
        }
        timed = {name: self.command(OURS, *words) for name, words in commands.items()}
        table(
            "After discovery, on 16 rows, in seconds",
            ["Stage", "Python", "Command", "CircuitKit 0.2.0, Python"],
            (
                (name, *(each.get(name, "") for each in (python, timed, peer)))
                for name in python | timed
            ),
        )

    def patching(self) -> None:
        def row(shape: str) -> tuple[Any, ...]:
            rows_file = self.task(shape, self.arguments.grid_rows).with_name("train.csv")
            other = self.peer("transformer-lens", rows_file=rows_file)
            ours = self.ours("grid", shape, self.arguments.grid_rows)
            cells = zip(chain(*ours["metric"]), chain(*other["metric"]), strict=True)
            difference = f"{max(abs(a - b) for a, b in cells):.0e}"
            times = other["seconds"], ours["seconds"]
            return shape, *times, times[0] / times[1], difference

        table(
            f"A layer × head × position grid on {self.arguments.grid_rows} rows",
            ["Prompts", "TransformerLens, s", "Ours, s", "Ratio", "Largest difference"],
            map(row, self.arguments.grid_shapes),
        )

    def explaining(self) -> None:
        def row(model: str, shape: str, rows: int, level: str) -> tuple[Any, ...]:
            found = self.ours("explanation", shape, rows, model, level=level)
            times = found["discover"], found["explain"]
            return model.rpartition("/")[2], shape, rows, level, *times, times[1] / times[0]

        cases = [
            *(("gpt2", "example", 128, level) for level in LEVELS),
            ("gpt2", "long", 32, "node"),
            ("HuggingFaceTB/SmolLM2-135M-Instruct", "unequal", 128, "node"),
        ]
        table(
            "explain beside discover",
            ["Model", "Prompts", "Rows", "Level", "discover, s", "explain, s", "Ratio"],
            (row(*case) for case in cases),
        )

    def types(self) -> None:
        times = [self.ours("types", "short", 64, level=level) for level in ("node", "edge")]
        table(
            "Other models, on 64 rows",
            ["Type", "Node, s", "× Llama", "Edge, s", "× Llama"],
            (
                (
                    f"`{kind}`",
                    *(x for each in times for x in (each[kind], each[kind] / each["llama"])),
                )
                for kind in times[0]
            ),
        )


def main() -> None:
    sections = "ratios inputs evaluating algorithms stages patching explaining types".split()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"by default {', '.join(sections)}")
    parser.add_argument("--peers", type=Path, required=True, help="holds each peer's environment")
    parser.add_argument("--seed", type=int, default=1, help="of the generated rows")
    parser.add_argument("--limit", type=float, default=12, help="seconds for one algorithm")
    parser.add_argument("--grid-rows", type=int, default=4, help="of a patching grid")
    parser.add_argument("--grid-shapes", nargs="+", default=["short", "no-start"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments)
        for section in arguments.sections or sections:
            getattr(bench, section)()


if __name__ == "__main__":
    main()
