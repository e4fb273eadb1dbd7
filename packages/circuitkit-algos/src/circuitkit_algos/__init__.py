"""The built-in algorithms. This module lists them without importing torch."""

from circuitkit import Algorithm, hookimpl
from circuitkit_algos import options


@hookimpl
def circuitkit_algorithms() -> list[Algorithm]:
    return [
        Algorithm(
            "eap",
            "circuitkit_algos.eap:eap",
            summary="Attribution patching: one gradient, on the clean run",
            aliases=("nap",),
            gradients="clean",
        ),
        Algorithm(
            "eap-ig",
            "circuitkit_algos.eap:eap_ig",
            summary="Attribution patching with gradients integrated over the input",
            aliases=("nap-ig-inputs", "eap-ig-inputs"),
            options=options.Integration,
            interventions=("patching",),
            needs_pairs=True,
            gradients="path",
        ),
    ]
