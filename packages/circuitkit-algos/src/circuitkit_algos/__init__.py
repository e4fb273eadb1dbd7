"""The built-in algorithms, pillars, pruning and export, listed without importing torch."""

from typing import Any

from circuitkit import (
    Algorithm,
    Application,
    Exporter,
    Format,
    Level,
    Pillar,
    PublicName,
    Renderer,
    Role,
    Selector,
    hookimpl,
)
from circuitkit_algos import options
from circuitkit_algos.applying import options as application_options


@hookimpl
def circuitkit_levels() -> list[Level]:
    """Offer the neuron, edge and feature levels."""
    home = "circuitkit_algos.levels"
    return [
        Level(
            "neuron",
            f"{home}.neurons:neuron_space",
            summary="Heads' coordinates and MLPs' hidden units",
            options=options.NeuronLevel,
            check=f"{home}.neurons:check_neurons",
        ),
        Level(
            "edge",
            f"{home}.edges:Edges",
            summary="Each node's output into each later input",
            check=f"{home}.edges:check_edges",
        ),
        Level(
            "feature",
            f"{home}.features:Features",
            summary="The features and errors of sparse dictionaries",
            options=options.FeatureLevel,
            check=f"{home}.features:check_features",
        ),
    ]


@hookimpl
def circuitkit_selectors() -> list[Selector]:
    """Offer the default rules of `discover` and of `prune`."""
    return [
        Selector(
            "faithful",
            "circuitkit_algos.faithful:faithful",
            summary="Keep the smallest circuit that is faithful on discovery's rows",
            options=options.Faithful,
            needs_model=True,
        ),
        Selector(
            "even",
            "circuitkit_algos.pruning.even:even",
            summary="Remove alike from each layer, so that a checkpoint can shrink",
            options=options.Even,
            needs_model=True,
        ),
    ]


@hookimpl
def circuitkit_formats() -> list[Format]:
    """Offer other tools' circuit files, and lists of names."""
    home = "circuitkit_algos.formats"
    return [
        Format(
            "mib",
            f"{home}.mib:read",
            summary="MIB's importances",
            suffixes=(".json", ".gz", ".pt"),
            writer=f"{home}.mib:write",
        ),
        Format(
            "names",
            f"{home}.names:read",
            summary="A list of the kept components",
            suffixes=(".txt", ".yaml", ".yml"),
            writer=f"{home}.names:write",
        ),
        Format(
            "peer",
            f"{home}.peer:read",
            summary="The other CircuitKit's node scores",
            suffixes=(".json", ".pt"),
        ),
    ]


@hookimpl
def circuitkit_renderers() -> list[Renderer]:
    """Offer the page, and figures for papers."""
    page = Renderer(
        "html",
        "circuitkit_algos.report.page:render",
        summary="One page to explore, which works offline",
        extras=("explanation", "beside", "outcomes"),
    )
    figures = (
        Renderer(
            suffix,
            f"circuitkit_algos.figures.circuit:{suffix}",
            summary=summary,
            extras=("explanation", "figure"),
        )
        for suffix, summary in (
            ("svg", "A vector figure"),
            ("pdf", "A vector figure"),
            ("png", "A picture"),
        )
    )
    return [page, *figures]


@hookimpl
def circuitkit_roles() -> list[Role]:
    """Offer the built-in roles. A node that has several is known by the first."""
    summaries = {
        "negative_mover": "Attends to the answer in the prompt, and writes against it",
        "previous_token": "Attends to the token just before",
        "duplicate_token": "Attends to earlier copies of the present token",
        "induction": "Attends to what followed an earlier copy of the present token",
        "inhibition": "Attends to the foil, and turns the movers away from it",
        "mover": "Attends to the answer in the prompt, and copies it to the output",
        "promoter": "Raises the answer's lead directly, without attending to the answer",
        "suppressor": "Lowers the answer's lead directly, without attending to the answer",
    }
    home = "circuitkit_algos.explanation.roles"
    return [Role(name, f"{home}:{name}", summary=text) for name, text in summaries.items()]


@hookimpl
def circuitkit_algorithms() -> list[Algorithm]:
    """Offer the built-in algorithms."""
    home = "circuitkit_algos.discovery"
    within_one_site = ("node", "neuron", "edge")  # levels whose every component has one site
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
            levels=within_one_site,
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
            levels=within_one_site,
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
            by_position=False,
            ablates=False,
        ),
        Algorithm(
            "acdc",
            f"{home}.acdc:acdc",
            summary="Greedy removal under a threshold",
            options=options.Acdc,
            by_position=False,
            levels=("node", "edge"),
        ),
        Algorithm(
            "ibcircuit",
            f"{home}.ibcircuit:ibcircuit",
            summary="Learned information bottlenecks",
            options=options.Ibcircuit,
            levels=("node", "neuron"),
            check=options.check_ibcircuit,
            by_position=False,
            ablates=False,
        ),
        Algorithm(
            "cdt",
            f"{home}.cdt:cdt",
            summary="Contextual decomposition",
            options=options.Cdt,
            levels=("node",),
            by_position=False,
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
            aims_at_selection=True,
            gradients="path",
        ),
        Algorithm("random", f"{home}.chance:random", summary="A random ranking", ablates=False),
    ]


@hookimpl
def circuitkit_pillars() -> list[Pillar]:
    """Offer the built-in pillars."""
    home = "circuitkit_algos.pillars"
    return [
        Pillar(
            "patching",
            f"{home}.sufficiency:patching",
            summary="Faithfulness with everything else patched",
            keys=(
                "patching_score",
                "row_error",
                "kl_divergence",
                "kl_empty",
                "top_token_agreement",
                "top_token_empty",
            ),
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
            "minimality",
            f"{home}.parts:minimality",
            summary="What each kept node adds to the circuit",
            keys=("minimality",),
        ),
        Pillar(
            "completeness",
            f"{home}.parts:completeness",
            summary="The circuit against the model, with a part removed from both",
            options=options.Completeness,
            keys=("completeness",),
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
    """Offer the built-in applications."""
    return [
        Application(
            "prune",
            "circuitkit_algos.pruning.prune:prune",
            summary="Remove the weakest components, and repair the rest",
            options=application_options.Prune,
            check="circuitkit_algos.pruning.prune:check",
        ),
        Application(
            "heal",
            "circuitkit_algos.training.heal:heal",
            summary="Distil the original model into the pruned one, with LoRA",
            options=application_options.Heal,
            check="circuitkit_algos.training.loop:check",
        ),
        Application(
            "quantize",
            "circuitkit_algos.quantizing.quantize:quantize",
            summary="Round the weights, with more bits for some layers",
            options=application_options.Quantize,
            check="circuitkit_algos.quantizing.quantize:check",
        ),
        Application(
            "selective_finetune",
            "circuitkit_algos.training.finetune:finetune",
            summary="Train only the circuit's parts on the task's rows",
            options=application_options.Finetune,
            check="circuitkit_algos.training.loop:check",
        ),
        Application(
            "steer",
            "circuitkit_algos.steering.steer:steer",
            summary="Push the circuit's heads from one set of texts towards another",
            options=application_options.Steer,
            check="circuitkit_algos.steering.steer:check",
            edits="activations",
        ),
        Application(
            "benchmark",
            "circuitkit_algos.benchmark:benchmark",
            summary="Run lm-evaluation-harness on the model before and after",
            options=application_options.Benchmark,
            check="circuitkit_algos.benchmark:check",
            edits="nothing",
        ),
        Application(
            "scale_heads",
            "circuitkit_algos.scale_heads:scale_heads",
            summary="Multiply some heads' outputs in every pass, with no change to the weights",
            options=application_options.ScaleHeads,
            edits="activations",
        ),
    ]


@hookimpl
def circuitkit_exporters() -> list[Exporter]:
    """Offer the built-in exporters."""
    return [
        Exporter(
            "huggingface",
            "circuitkit_algos.export.huggingface:export",
            summary="A stock transformers checkpoint",
        )
    ]


@hookimpl
def circuitkit_public_names() -> list[PublicName]:
    """Offer the built-in public names."""
    summary = "Discover, evaluate, apply and export on one load of the model"
    return [
        PublicName("Pipeline", f"{__name__}.pipeline.stages:Pipeline", summary=summary),
        *(
            PublicName(target.partition(":")[2], f"{__name__}.{target}", summary=text)
            for target, text in {
                "explanation.api:explain": "Say what a circuit's nodes do",
                "explanation.result:Explanation": "What explain returns",
                "explanation.study:Study": "What a role is given",
                "explanation.study:Evidence": "What a role returns",
                "explanation.gaze:Gaze": "One head's attention, for a role",
                "patching.api:patch": "Patch activations, as grids or along paths",
                "patching.result:Patching": "What patch returns",
                "patching.tables:PatchTable": "One of its tables",
                "prompt_graph.api:attribution_graph": "Find the graph of one prompt",
                "prompt_graph.api:PromptGraph": "What attribution_graph returns",
                "generation:generate": "Write text under a circuit, an ablation or steering",
            }.items()
        ),
        PublicName("diff", f"{__name__}.difference:diff", summary="Compare two circuits"),
        PublicName(
            "check_model",
            f"{__name__}.model_check.abilities:check_model",
            summary="Say what can be done with a model",
        ),
    ]
