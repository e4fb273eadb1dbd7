"""Commands that say what a circuit or a component does: `explain`, `patch` and `generate`."""

from pathlib import Path
from typing import Any

import rich_click as click

from circuitkit import write_files
from circuitkit.config.conversion import to_plain
from circuitkit.storage.files import json_bytes
from circuitkit.storage.naming import numbered
from circuitkit.workflow.rendering import write_page
from circuitkit_cli.display import console, monitored, say, show_lines, table
from circuitkit_cli.flags import check_output, model_flags, parse_pairs

PICTURES = (".svg", ".pdf", ".png")


@click.command()
@click.argument("circuit")
@click.option("--top", metavar="N", help="How many of the strongest nodes. Default: 40.")
@click.option("--nodes", multiple=True, metavar="NAMES", help="Also these, such as A4.11,A2.2.")
@click.option("-n", "--num-examples", metavar="N", help="Rows to use. Default: up to 64.")
@click.option("--seed", metavar="N", help="Default: 0.")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help=".json, the page as .html, or the roles as .svg, .pdf or .png. Default: beside it.",
)
@model_flags
def explain(circuit: str, output: str | None, **flags: Any) -> None:
    """Say what a CIRCUIT's strongest nodes do: where they act, what they read, and their roles."""
    if output:
        check_output(Path(output), {".json": '{"nodes"'}, (".html", *PICTURES))
    with monitored() as monitor:
        from circuitkit.workflow.report import stored_report
        from circuitkit_algos.explanation import api

        found = api.explain(circuit, monitor=monitor, **flags)
    if output and output.endswith(".json"):
        found.save(output)
        written = [output]
    else:
        written = [str(found.save_beside_circuit())]
    if output and output not in written:
        extras = {"explanation": found, "figure": "roles" if output.endswith(PICTURES) else None}
        written.append(output)
        write_page(Path(output), found.circuit, stored_report(found.circuit), **extras)
    say(f"Explained on {found['num_examples']:,} rows of {found['task']}\n")
    for entry in found.nodes.values():
        console().print(entry["sentence"])
    say()
    by_role = {
        role: [n for n in found.nodes if found.role_here(n) == role] for role in found["roles"]
    }
    show_lines({role: ", ".join(names) for role, names in by_role.items() if names})
    say(f"\nWrote {' and '.join(written)}")


@click.command()
@click.argument("circuit", required=False)
@click.option(
    "--site",
    "sites",
    metavar="A,B",
    help="stream, attention, mlp, heads (default), q, k, v or pattern.",
)
@click.option("--direction", metavar="NAME", help="noising (default), denoising or both.")
@click.option("--positions", metavar="BY", help="spans, tokens or none.")
@click.option(
    "--receivers", multiple=True, metavar="NAMES", help="Patch paths into these: 9.9q, m3, logits."
)
@click.option("--senders", multiple=True, metavar="NAMES", help="Default: every earlier node.")
@click.option("--together", is_flag=True, help="Patch the senders at once, not one by one.")
@click.option("--through-mlps", is_flag=True, help="Count paths that pass through MLPs.")
@click.option("-n", "--num-examples", metavar="N", help="Rows to use. Default: 32.")
@click.option("--seed", metavar="N", help="Default: 0.")
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    metavar="FILE",
    help=".csv, .json, .svg, .pdf or .png; may be repeated. Default: results/patching.csv.",
)
@model_flags
def patch(outputs: tuple[str, ...], sites: str | None, **flags: Any) -> None:
    """Patch activations exactly, over layers, heads and positions, or along paths.

    Give a model and a task, or a CIRCUIT that has them.
    """
    free = (path for path in numbered(Path("results/patching.csv")) if not path.exists())
    paths = list(map(Path, outputs)) or [next(free)]
    for path in paths:
        check_output(path, {".csv": "site,direction,", ".json": '{"num_examples"'}, PICTURES)
    with monitored() as monitor:
        from circuitkit.workflow.report import describe_performance
        from circuitkit_algos.patching import api

        found = api.patch(sites=sites or (), monitor=monitor, **flags)
    for path in paths:
        found.save(path)
    say(f"On {found.num_examples:,} rows. {describe_performance(found.performance)}")
    for each in found.tables:
        say(f"\n{each.site}, {each.direction}: the strongest effects, as a {each.unit}")
        cells = ((name, place, str(effect)) for name, place, effect in each.strongest())
        table(["Component", "Position", "Effect [95% interval]"], cells)
    say(f"\nWrote {' and '.join(map(str, paths))}")


@click.command()
@click.argument("circuit", required=False)
@click.option("-p", "--prompt", required=True, metavar="TEXT")
@click.option("--corrupted-prompt", metavar="TEXT", help="Patch the circuit's outside from this.")
@click.option("--intervention", metavar="NAME", help="Or else take its mean (default) or zero.")
@click.option("--invert", is_flag=True, help="Ablate the circuit, and keep the rest.")
@click.option("--span", "spans", multiple=True, metavar="NAME=TEXT", help="For a circuit by spans.")
@click.option("--zero", multiple=True, metavar="NAMES", help="With no circuit: zero these.")
@click.option("--mean", multiple=True, metavar="NAMES", help="Give these their means over --task.")
@click.option("--scale", multiple=True, metavar="NAMES=X", help="Multiply these, as in A9.9=2.")
@click.option("--steering", metavar="FILE", help="Or add the vector that `steer` wrote.")
@click.option("--coefficient", metavar="X", help="Multiplies it. Default: its own.")
@click.option("-n", "--max-new-tokens", metavar="N", help="Default: 20.")
@click.option("--temperature", metavar="T", help="Default: 0, which takes the likeliest token.")
@click.option("--top-p", metavar="P", help="Sample among the tokens that make up this share.")
@click.option("--seed", metavar="N", help="Default: 0.")
@click.option("--chat-template-mode", metavar="MODE", help="auto, on or off.")
@click.option("-o", "--output", metavar="FILE.json", help="Also write the result.")
@model_flags
def generate(
    scale: tuple[str, ...], spans: tuple[str, ...], output: str | None, **flags: Any
) -> None:
    """Continue a prompt under a CIRCUIT, an ablation or a steering vector, and plainly."""
    factors, named = (
        parse_pairs("--scale", scale, "A9.9=2"),
        parse_pairs("--span", spans, "IO=Mary"),
    )
    if output:
        check_output(Path(output), {".json": '{"prompt"'})
    with monitored() as monitor:
        from circuitkit_algos import generation

        found = generation.generate(scale=factors, spans=named, monitor=monitor, **flags)
    for label, each in (("The plain model", found.plain), (found.change, found.changed)):
        choices = ", ".join(f"{text!r} {chance:.0%}" for text, chance in each.first_choices.items())
        say(f"{label}\n  {each.text!r}\n  First token: {choices}")
    if output:
        write_files({Path(output): json_bytes(to_plain(found))})
        say(f"\nWrote {output}")
