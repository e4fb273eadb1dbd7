"""How many bits each sublayer's weights get."""

from collections.abc import Mapping

from circuitkit import InputError, Job
from circuitkit.graph.nodes import layer_of
from circuitkit_algos.applying.baselines import sublayer_scores
from circuitkit_algos.applying.options import Quantize

HIGH_FRACTION = 0.3


def _neediest_first(job: Job, options: Quantize, weights: Mapping[int, int]) -> list[int]:
    if options.guide == "none":  # the first and last layers are the usual choice
        middle = (job.model.shape.layers - 1) / 2
        return sorted(weights, key=lambda site: -abs(layer_of(site) - middle))
    scores = sublayer_scores(job, options.guide)
    return sorted(weights, key=lambda site: -float(scores[site]) / weights[site])


def bit_widths(
    job: Job, options: Quantize, weights: Mapping[int, int], other_bytes: int
) -> dict[int, int]:
    """Return the bits by site.

    Args:
        weights: by site, how many weights are rounded.
        other_bytes: of all else in the checkpoint, and of the groups' steps.
    """
    total, extra = sum(weights.values()), options.high_bits - options.bits
    fraction = HIGH_FRACTION if options.high_fraction is None else options.high_fraction
    room = fraction * total
    if options.size is not None:
        before = sum(weight.nbytes for weight in job.original.stock.parameters())
        least = other_bytes + total * options.bits / 8
        if least > options.size * before:
            raise InputError(
                f"At {options.bits} bits the checkpoint has {least / before:.3f} of the bytes, "
                f"which is over the size of {options.size}. Give fewer bits, or prune first."
            )
        room = (options.size * before - least) * 8 / max(extra, 1)
    widths = dict.fromkeys(weights, options.bits)
    for site in _neediest_first(job, options, weights):
        if weights[site] <= room:
            widths[site], room = options.high_bits, room - weights[site]
    return widths
