"""`circuitkit graph`."""

from pathlib import Path
from typing import Any

import rich_click as click

from circuitkit import InputError
from circuitkit.config.conversion import converter
from circuitkit.storage.naming import numbered
from circuitkit_cli.display import monitored, say, show_lines, table
from circuitkit_cli.flags import check_output, parse_pairs

LISTED = 10


@click.command()
@click.option("-m", "--model", required=True, metavar="NAME", help="Hub id or local folder.")
@click.option("-p", "--prompt", required=True, metavar="TEXT")
@click.option(
    "--transcoders", multiple=True, metavar="PATH", help="Folder or hub id. Default: use neurons."
)
@click.option("--target", metavar="TOKEN", help="Explain this next token, such as ' Paris'.")
@click.option("--max-nodes", metavar="N", help="Default: 2,000 neurons or 7,500 features.")
@click.option("--node-threshold", metavar="SHARE", help="Of the influence to keep. Default: 0.8.")
@click.option("--edge-threshold", metavar="SHARE", help="Default: 0.98.")
@click.option("--check", metavar="N", help="Ablate this many of the strongest. Default: 20.")
@click.option("--ablate", multiple=True, metavar="NAMES", help="Also these: L12/345@7, or G1.")
@click.option("--scale", multiple=True, metavar="NAMES=X", help="Or multiply them, as in G1=2.")
@click.option("--seed", metavar="N", help="Of the random nodes. Default: 0.")
@click.option("--least-variance-explained", metavar="SHARE", help="By transcoders. Default: 0.2.")
@click.option("--centred", is_flag=True, default=None, help="They read a centred stream.")
@click.option("--chat-template-mode", metavar="MODE", help="off (default), on or auto.")
@click.option("--reply-prefix", metavar="TEXT", help="How a chat's reply begins.")
@click.option("--revision", metavar="NAME", help="A branch, tag or commit of the model on the hub.")
@click.option("--adapter", metavar="NAME", help="A PEFT adapter's folder or hub id.")
@click.option("--device", metavar="DEVICE", help="auto (default), cpu, cuda, cuda:N or mps.")
@click.option("--trust-remote-code", is_flag=True, help="Let the model's repository run its code.")
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    metavar="FILE",
    help=".json for Neuronpedia, or .html; may be repeated. Default: results/graph.html.",
)
def graph(
    outputs: tuple[str, ...], ablate: tuple[str, ...], scale: tuple[str, ...], **flags: Any
) -> None:
    """Find the attribution graph of one prompt. It needs no corrupted partner and no task."""
    free = (path for path in numbered(Path("results/graph.html")) if not path.exists())
    paths = list(map(Path, outputs)) or [next(free)]
    for path in paths:
        check_output(path, {".json": '{"metadata"'}, (".html",))
    asked = [(names, 0.0) for names in ablate]
    for pair in scale:  # one name may be given at several factors
        ((names, factor),) = parse_pairs("--scale", (pair,), "G1=2").items()
        try:
            asked.append((names, converter.structure(factor, float)))
        except ValueError as error:
            raise InputError(f"--scale {names}: {error}") from None
    with monitored() as monitor:
        from circuitkit_algos.prompt_graph.api import attribution_graph

        found = attribution_graph(monitor=monitor, **flags)
        try:
            found.asked.extend(found.intervene(*each) for each in asked)
        finally:  # a mistyped name does not cost the graph
            for path in paths:
                found.save(path)
    show_lines(found.lines)
    group_of = {name: group for group, names in found.groups.items() for name in names}
    units = [node for node in found.nodes.values() if node.kind == "unit"][:LISTED]
    rows = (
        (
            n.name,
            repr(found.tokens[n.position]),
            f"{n.effect:+.2f}",
            group_of.get(n.name, ""),
            n.label,
        )
        for n in units
    )
    say()
    table(["Most influential", "At", "Effect", "Group", ""], rows, ["Effect"])
    say(f"\nWrote {' and '.join(map(str, paths))}")
