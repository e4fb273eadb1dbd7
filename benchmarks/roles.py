"""Find induction heads with `explain`, and ablate them beside as many random heads.

python benchmarks/roles.py [MODEL ...]
"""

import random
import statistics
import sys

import torch
import transformers

from circuitkit import Monitor, Row, Task, Workbench, discover, explain

MODELS = ("distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct")
CONTROLS = 5


def induction_task(tokenizer: transformers.PreTrainedTokenizerBase) -> Task:
    """Ten random words, and the first five again. The corrupted prompt had another sixth."""
    texts = (tokenizer.decode([token]) for token in range(1000, 8000))
    words = [text for text in texts if text[:1] == " " and text[1:].isalpha() and len(text) > 4]
    draws, rows = random.Random(0), []
    for _ in range(256):
        *said, foil = draws.sample(words, 11)
        other = [*said[:5], foil, *said[6:]]
        rows.append(Row("".join(said + said[:5]), said[5], "".join(other + said[:5]), foil))
    return Task(name="induction", rows=lambda _: rows, chat_template_mode="off")


def ablated(name: str) -> tuple[list[str], list[float]]:
    """The heads, and the answer's probability on unseen rows: whole, without, and controls."""
    task, quiet = induction_task(transformers.AutoTokenizer.from_pretrained(name)), Monitor(True)
    circuit = discover(name, task, num_examples=64, monitor=quiet)
    heads = explain(circuit, monitor=quiet).with_role("induction")
    evaluation = Workbench.for_circuit(circuit, monitor=quiet).evaluation(circuit, num_examples=64)
    experiment = evaluation.experiment.but(
        intervention="mean", metric=lambda readout: readout.log_probability().exp()
    )
    others = [n for n in circuit.graph.nodes.names if n.startswith("A") and n not in heads]
    sets = [
        [],
        heads,
        *(random.Random(seed).sample(others, len(heads)) for seed in range(CONTROLS)),
    ]
    masks = torch.stack([~circuit.graph.find(names) for names in sets])
    return heads, experiment.per_example(lambda batch: batch.measure(masks)).mean(1).tolist()


if __name__ == "__main__":
    print("| Model | Induction heads | Whole | Without them | Without random heads |")
    for name in sys.argv[1:] or MODELS:
        heads, (whole, without, *controls) = ablated(name)
        figures = (f"{value:.3f}" for value in (whole, without, statistics.mean(controls)))
        print(f"| {name} | {', '.join(heads)} | {' | '.join(figures)} |", flush=True)
