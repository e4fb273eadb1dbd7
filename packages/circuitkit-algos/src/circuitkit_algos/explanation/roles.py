"""The built-in roles. Each is a test that can be run on any model and task.

The first three follow Olsson et al. (2022), and the movers and inhibition Wang et al. (2022).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from circuitkit import InputError
from circuitkit_algos.explanation import wording
from circuitkit_algos.explanation.gaze import Gaze
from circuitkit_algos.explanation.study import LEAST_SHARE, Evidence, Node, Study
from circuitkit_algos.patching.paths import Paths

PATTERN_WEIGHT = 0.3
"""The attention that a pattern must get on random tokens. An even spread gives it 0.03."""
TOKEN_WEIGHT = 0.1
"""The attention that a token of the task must get."""
WRITER_SHARE = 0.05


def _pattern(
    study: Study, node: Node, keys: Callable[[Gaze], Tensor], what: str
) -> Evidence | None:
    if (repeats := study.gaze_on_repeats(node)) is None:
        return None
    weight, gaze = repeats.on(keys(repeats)) or 0.0, study.gaze(node)
    on_task = gaze and gaze.on(keys(gaze))
    text = f"gives {what} {weight:.0%} of its attention on repeated random tokens"
    text += "" if on_task is None else f", and {on_task:.0%} on this task"
    values = {"on_random_tokens": weight, "on_task": on_task, "threshold": PATTERN_WEIGHT}
    return Evidence(weight >= PATTERN_WEIGHT, values, text, (on_task or 0) >= TOKEN_WEIGHT)


def previous_token(study: Study, node: Node) -> Evidence | None:
    """Test for attention to the token just before."""
    return _pattern(study, node, lambda gaze: gaze.distances == 1, "the token before")


def duplicate_token(study: Study, node: Node) -> Evidence | None:
    """Test for attention to earlier copies of the present token."""
    return _pattern(study, node, lambda gaze: gaze.copies, "a token's earlier copy")


def induction(study: Study, node: Node) -> Evidence | None:
    """Test for attention to what followed an earlier copy of the present token."""
    return _pattern(
        study, node, lambda gaze: gaze.copies.roll(1, 1), "what followed a token's earlier copy"
    )


def _direct(study: Study, node: Node, sign: int, moves: bool) -> Evidence | None:
    """A node that writes the answer `moves` it if it also attends to it."""
    share, weight = study.direct_share(node), study.attention_on_answer(node)
    if share is None or (moves and weight is None):
        return None
    least = LEAST_SHARE if moves else WRITER_SHARE
    holds = sign * share >= least and ((weight or 0) >= TOKEN_WEIGHT) == moves
    looks = wording.attending(study, node)
    if moves:
        looks = [f"gives the answer's token {weight:.0%} of its attention"]
    text = ", and ".join([*looks, wording.writing(share)])
    values = {"direct_share": share, "attention_on_answer": weight, "threshold": sign * least}
    return Evidence(holds, values, text)


def mover(study: Study, node: Node) -> Evidence | None:
    """Test whether a head attends to the answer in the prompt, and raises it."""
    return _direct(study, node, 1, moves=True)


def negative_mover(study: Study, node: Node) -> Evidence | None:
    """Test whether a head attends to the answer in the prompt, and lowers it."""
    return _direct(study, node, -1, moves=True)


def promoter(study: Study, node: Node) -> Evidence | None:
    """Test whether a node raises the answer without attending to it."""
    return _direct(study, node, 1, moves=False)


def suppressor(study: Study, node: Node) -> Evidence | None:
    """Test whether a node lowers the answer without attending to it."""
    return _direct(study, node, -1, moves=False)


def _through_movers(study: Study) -> dict[int, float]:
    """For each head that attends to the foil, its share of the gap via the movers' queries."""
    movers = [n for n in study.nodes if (found := study.evidence("mover", n)) and found.holds]
    senders = [
        node.index
        for node in study.wanted
        if (study.attention_on_answer(node, foil=True) or 0) >= TOKEN_WEIGHT
        and any(node.layer < later.layer for later in movers)
    ]
    if not senders:
        return {}
    try:
        paths = Paths(study.experiment.model, [f"{node.name}<q>" for node in movers])
    except InputError as error:
        study.experiment.monitor.note(f"Inhibition is not tested. {error}")
        return {}
    alone = torch.nn.functional.one_hot(torch.tensor(senders), len(study.nodes)).bool()
    changes = paths.patched(study.experiment, alone, "noising", study.places, [study.end])
    return dict(zip(senders, (-changes.mean((1, 2)) / study.gap).tolist(), strict=True))


def inhibition(study: Study, node: Node) -> Evidence | None:
    """Test whether a head attends to the foil, and helps by way of the movers' queries."""
    if "inhibition" not in study.results:
        study.results["inhibition"] = _through_movers(study)
    if (share := study.results["inhibition"].get(node.index)) is None:
        return None
    weight = study.attention_on_answer(node, foil=True)
    text = (
        f"gives the foil's token {weight:.0%} of its attention, and carries {share:.0%} of the gap "
        "by steering the movers' queries"
    )
    values = {"through_movers": share, "attention_on_foil": weight, "threshold": WRITER_SHARE}
    return Evidence(share >= WRITER_SHARE, values, text)
