"""The built-in algorithms, pillars, pruning and export, listed without importing torch."""

from typing import Any

from circuitkit import Algorithm, Application, Exporter, Pillar, hookimpl
from circuitkit_algos import options


@hookimpl
def circuitkit_algorithms() -> list[Algorithm]:
    home = "circuitkit_algos.discovery"
    paired: dict[str, Any] = {
        "interventions": ("patching",),
        "needs_pairs": True,
        "gradients": "path",
    }
    return [
        Algorithm(
            "eap",
            f"{home}.eap:eap",
            summary="Attribution patching: one gradient, on the clean run",
            aliases=("nap",),
            gradients="clean",
        ),
        Algorithm(
            "eap-ig",
            f"{home}.eap:eap_ig",
            summary="Attribution patching with gradients integrated over the input",
            aliases=("nap-ig-inputs", "eap-ig-inputs"),
            options=options.Integration,
            **paired,
        ),
        Algorithm(
            "eap-ig-activations",
            f"{home}.eap:eap_ig_activations",
            summary="Gradients integrated over each site's own output",
            aliases=("nap-ig-activations",),
            options=options.Integration,
            gradients="path",
        ),
        Algorithm(
            "eap-clean-corrupted",
            f"{home}.eap:eap_clean_corrupted",
            summary="The mean of the clean and the corrupted gradient",
            **paired,
        ),
        Algorithm("eap-exact", f"{home}.exact:eap_exact", summary="Ablate each component alone"),
        Algorithm(
            "atp-gd",
            f"{home}.atp_gd:atp_gd",
            summary="Attribution patching with each block's gradient dropped in turn",
            gradients="clean",
        ),
        Algorithm(
            "eap-gp",
            f"{home}.eap_gp:eap_gp",
            summary="Gradients along a path that follows the logits",
            options=options.GradPath,
            **paired,
        ),
        Algorithm(
            "relp",
            f"{home}.backward_rules:relp",
            summary="Relevance patching",
            options=options.Relp,
            gradients="clean",
        ),
        Algorithm(
            "gim",
            f"{home}.backward_rules:gim",
            summary="Gradient interaction modifications",
            options=options.Gim,
            gradients="clean",
        ),
        Algorithm(
            "peap",
            f"{home}.peap:peap",
            summary="Attribution patching by position",
            options=options.Peap,
            gradients="clean",
        ),
        Algorithm(
            "eap-ifr",
            f"{home}.ifr:eap_ifr",
            summary="Information flow routes",
            levels=("node", "edge"),
            ablates=False,
        ),
        Algorithm(
            "acdc",
            f"{home}.acdc:acdc",
            summary="Greedy removal under a threshold",
            options=options.Acdc,
            levels=("node", "edge"),
        ),
        Algorithm(
            "ibcircuit",
            f"{home}.ibcircuit:ibcircuit",
            summary="Learned information bottlenecks",
            options=options.Ibcircuit,
            levels=("node", "neuron"),
            ablates=False,
        ),
        Algorithm(
            "cdt",
            f"{home}.cdt:cdt",
            summary="Contextual decomposition",
            options=options.Cdt,
            levels=("node",),
            ablates=False,
        ),
        Algorithm(
            "mattr",
            f"{home}.mattr:mattr",
            summary="Matryoshka attribution: a learned ranking",
            options=options.Mattr,
            gradients="path",
        ),
        Algorithm(
            "mask-search",
            f"{home}.mask_search:mask_search",
            summary="A ranking learned for faithfulness or for performance",
            options=options.MaskSearch,
            gradients="path",
        ),
        Algorithm("random", f"{home}.chance:random", summary="A random ranking", ablates=False),
    ]


@hookimpl
def circuitkit_pillars() -> list[Pillar]:
    home = "circuitkit_algos.pillars"
    return [
        Pillar(
            "patching",
            f"{home}.sufficiency:patching",
            summary="Faithfulness with everything else patched",
            keys=("patching_score",),
            default=True,
            needs_pairs=True,
        ),
        Pillar(
            "ablation",
            f"{home}.sufficiency:ablation",
            summary="Faithfulness with everything else zeroed or averaged",
            options=options.Ablation,
            keys=("ablation_score", "ablation_empty"),
            default=True,
        ),
        Pillar(
            "necessity",
            f"{home}.sufficiency:necessity",
            summary="What is left when only the circuit is removed",
            keys=("necessity_remaining", "necessity_random"),
            default=True,
        ),
        Pillar(
            "baselines",
            f"{home}.baselines:baselines",
            summary="A test against random circuits of the same size",
            options=options.Baselines,
            keys=("baseline_comparison",),
            default=True,
        ),
        Pillar(
            "curve",
            f"{home}.curve:curve",
            summary="Faithfulness at MIB's ten sizes, with CPR and CMD",
            options=options.Curve,
            keys=("cpr", "cmd", "curve", "smallest_faithful"),
            default=True,
        ),
        Pillar(
            "stability",
            f"{home}.stability:stability",
            summary="Agreement between discoveries on different rows",
            options=options.Stability,
            keys=("stability",),
            needs_signal=False,
            rediscovers=True,
        ),
        Pillar(
            "robustness",
            f"{home}.elsewhere:robustness",
            summary="The circuit on prompts that the strategies have varied",
            options=options.Robustness,
            keys=("robustness",),
        ),
        Pillar(
            "generalization",
            f"{home}.elsewhere:generalization",
            summary="The circuit on another task",
            options=options.Generalization,
            keys=("generalization",),
        ),
    ]


@hookimpl
def circuitkit_applications() -> list[Application]:
    return [
        Application(
            "prune",
            "circuitkit_algos.pruning.prune:prune",
            summary="Remove the weakest components, and repair the rest",
            options=options.Prune,
            check="circuitkit_algos.pruning.prune:check",
        )
    ]


@hookimpl
def circuitkit_exporters() -> list[Exporter]:
    return [
        Exporter(
            "huggingface",
            "circuitkit_algos.export.checkpoint:export",
            summary="A stock transformers checkpoint",
        )
    ]
