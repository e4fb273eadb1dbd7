"""The checkpoint's model card."""

import re
from collections.abc import Sequence
from pathlib import Path

import transformers
import yaml

from circuitkit import Job, Outcome
from circuitkit.models.sources.adapters import has_adapter
from circuitkit.storage.files import shareable

NAMES_LISTED = 400


def _text(value: str) -> str:
    """Users' words stay words in Markdown."""
    return re.sub(r"[\\`*\[\]<>|&]", lambda match: f"\\{match[0]}", " ".join(value.split()))


def model_card(job: Job, outcomes: Sequence[Outcome]) -> str:
    """Return the checkpoint's README, which says what was done and measured."""
    circuit = job.circuit
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["circuitkit"],
    }
    if job.original.stock.name_or_path and not Path(job.original.name).is_dir():
        metadata["base_model"] = job.model_name
    is_causal = type(job.model.stock.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = "AutoModelForCausalLM" if is_causal else "AutoModelForImageTextToText"
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {_text(job.model_name)}, adapted to {_text(job.task.name)}",
        f"Made by CircuitKit from {_text(circuit.algorithm)} scores at {circuit.level} level. It "
        f"loads with `{auto}.from_pretrained` and needs no other code. The base model's licence "
        "applies. Only what is below was measured; other abilities may have suffered more.",
    ]
    if has_adapter(job.original.given):
        name = shareable(circuit.provenance.found_with.adapter)
        parts.append(f"An adapter{f', {_text(name)},' if name else ''} is merged into the weights.")
    if problem := circuit.provenance.performance.get("problem"):
        parts.append(f"**The scores that guided this may mean little.** {_text(problem)}")
    for outcome in outcomes:
        parts.append(f"## {_text(outcome.title)}")
        parts.append(
            "\n".join(
                f"- **{_text(label)}:** {_text(text)}" for label, text in outcome.lines.items()
            )
        )
        if outcome.effects:
            rows = [("Measure", "Before", "After"), ("---", "---:", "---:"), *outcome.table()]
            parts.append("\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows))
        if removed := outcome.values.get("removed"):
            listed = ", ".join(removed) if len(removed) <= NAMES_LISTED else "see `circuitkit.json`"
            parts.append(f"Removed, as numbered in the base model: {listed}.")
    return "\n\n".join(filter(None, parts)) + "\n"
