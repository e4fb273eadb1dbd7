"""Dictionaries and prompts' graphs, beside the libraries that they come from.

python benchmarks/features.py --peers .nox/.cache/peers [readers agreement speed long circuits]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from circuitkit import Context, Monitor, attribution_graph, discover, evaluate_circuit, get_task
from circuitkit_algos.dictionaries.loading import load_dictionaries
from circuitkit_algos.pruning import general_text
from speed import Bench, table

SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
PROMPT = "Fact: the capital of the state that contains the city of Dallas is"
ANY_FIT = {"least_variance_explained": -1e9}
FEATURES, ACTIVE = 4096, 32
TRAINED_ON = ("ioi", "greater_than", "sva", "capital_country", "gender_bias")


def relative(found: torch.Tensor, wanted: torch.Tensor) -> str:
    return f"{(found - wanted).abs().max() / wanted.abs().max():.0e}"


def random_transcoders(folder: Path, stock: Any, tokens: list[int]) -> None:
    """With a bias at which `ACTIVE` features fire at a token of this prompt, on average."""
    inputs, width, draws = [], stock.config.hidden_size, torch.Generator().manual_seed(0)
    for block in stock.model.layers:
        block.mlp.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0, 1:]))
    stock(torch.tensor([tokens]))
    folder.mkdir()
    for layer, read in enumerate(inputs):
        encoder, decoder = torch.randn(2, FEATURES, width, generator=draws) / width**0.5
        bias = -(read @ encoder.T).quantile(1 - ACTIVE / FEATURES) * torch.ones(FEATURES)
        tensors = {"W_enc": encoder, "W_dec": decoder.clone(), "b_enc": bias}
        save_file(tensors | {"b_dec": torch.zeros(width)}, folder / f"layer_{layer}.safetensors")
    hooks = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
    (folder / "config.yaml").write_text(json.dumps({"model_kind": "transcoder_set", **hooks}))


class Features(Bench):
    def _samples(self, peer: str) -> dict[str, str]:
        return self.peer(peer, case="samples", folder=tempfile.mkdtemp(dir=self.folder))

    def _their_graph(self, model: Any, stock: Any, folder: Any, tokens: Any, **keys: Any) -> Any:
        base, output = stock.config.rope_parameters["rope_theta"], self.folder / "graph.safetensors"
        keys |= {"model": model, "folder": folder, "rotary_base": base, "tokens": tokens}
        found = self.peer("circuit-tracer", case="graph", output=output, **keys)
        return found | {key: value.clone() for key, value in load_file(output).items()}

    def readers(self) -> None:
        def row(name: str, folder: str) -> tuple[str, ...]:
            own, wanted = (
                load_dictionaries([folder])[0],
                load_file(f"{folder}/expected.safetensors"),
            )
            active, features = own.activations(wanted["inputs"]), 0 * wanted["features"]
            features[active.tokens, active.features] = active.values
            outputs = own.amounts(wanted["inputs"]).spread(own.decoder[:, 0])
            outputs += own.rest(wanted["inputs"])
            return (
                name,
                relative(features, wanted["features"]),
                relative(outputs, wanted["outputs"]),
            )

        samples = self._samples("dictionaries") | self._samples("circuit-tracer")
        header = ["Files", "Activations", "Reconstruction"]
        table("Largest differences, as shares", header, (row(*each) for each in samples.items()))

    def agreement(self) -> None:
        words = transformers.AutoTokenizer.from_pretrained(SMOL)
        sizes = {"hidden_size": 32, "num_hidden_layers": 3, "intermediate_size": 48}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
        torch.manual_seed(0)
        stock = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=len(words), **sizes, **heads)
        )
        stock.save_pretrained(model := self.folder / "tiny")

        def row(name: str, folder: str) -> tuple[Any, ...]:
            ours = attribution_graph(
                stock, PROMPT, folder, tokenizer=words, monitor=Monitor(True), **ANY_FIT
            )
            tokens, count = ours.interventions.units.run.tokens, len(ours.matrix.nodes)
            other = self._their_graph(model, stock, folder, tokens, cap=10_000, batch=64)
            logits = len(ours.logits)
            edges = torch.cat([other["edges"][:count], other["edges"][-logits:]])[:, :-logits]
            kept, _ = ours.matrix.pruned(0.8, 0.98)
            scores = max(abs(other[key] - value) for key, value in ours.scores.items())
            differing = (
                int((kept != other["kept"][:-logits]).sum()),
                len(ours.edges) - int(other["links"].sum()),
            )
            return name, count, relative(ours.matrix.values, edges), f"{scores:.0e}", *differing

        samples = list(self._samples("circuit-tracer").items())[:2]
        header = [
            "Transcoders",
            "Features",
            "Edges",
            "Scores",
            "Other nodes kept",
            "More edges kept",
        ]
        table("Differences from circuit-tracer's graph", header, (row(*each) for each in samples))

    def speed(self) -> None:
        stock = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        words = transformers.AutoTokenizer.from_pretrained(SMOL)
        tokens, folder, cap = (
            [words.bos_token_id, *words.encode(PROMPT)],
            self.folder / "random",
            4096,
        )
        with torch.no_grad():
            random_transcoders(folder, stock, tokens)
        settings = {"model": SMOL, "prompt": PROMPT, "transcoders": folder, "max_nodes": cap}
        ours, rows = self.case("prompt_graph", check=0, **settings, **ANY_FIT), []
        for batch in self.arguments.batches:
            other = self._their_graph(SMOL, stock, folder, tokens, cap=cap, batch=batch)
            names = {f"L{layer}/{index}@{at}" for layer, at, index in other["features"].tolist()}
            times, peaks = ([each[key] for each in (other, ours)] for key in ("seconds", "peak"))
            shared = len(names & set(ours["nodes"])) / cap
            rows.append(
                (batch, *times, times[0] / times[1], peaks[0] / 1e9, peaks[1] / 1e9, shared)
            )
        header = ["Its batch", "Its s", "Our s", "Ratio", "Its GB", "Our GB", "Nodes shared"]
        table(f"{cap:,} of {ours['active']:,} features on {len(tokens)} tokens", header, rows)

    def long(self) -> None:
        words = transformers.AutoTokenizer.from_pretrained(SMOL)
        prose = Path(general_text.__file__).with_name("text_to_fit.txt").read_text("utf-8")
        found = self.case(
            "prompt_graph", model=SMOL, prompt=words.decode(words.encode(prose)[:999])
        )
        row = len(found["nodes"]), found["seconds"], found["peak"] / 1e9
        table("A neuron graph on 1,000 tokens", ["Nodes", "Seconds", "Peak GB"], [row])

    @torch.no_grad()
    def _trained(self) -> Path:
        """An autoencoder of each MLP's output, on prose and on the tasks' discovery prompts."""
        stock = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
        words, outputs = transformers.AutoTokenizer.from_pretrained(PYTHIA), {}
        prose = Path(general_text.__file__).with_name("text_to_fit.txt").read_text("utf-8")
        texts = prose.split("\n\n")
        for name in TRAINED_ON:
            texts += [row.prompt for row in list(get_task(name).rows(Context(words, 0)))[:256]]
        for name, module in stock.base_model.named_modules():
            if name.endswith(".mlp"):
                own = outputs[name] = []
                module.register_forward_hook(lambda _, __, out, own=own: own.append(out[0, 1:]))
        for text in texts:
            stock.base_model(torch.tensor([[words.bos_token_id, *words.encode(text)]]))
        save_file(
            {name: torch.cat(own) for name, own in outputs.items()}, file := self.folder / "x"
        )
        settings = {"activations": file, "features": 2048, "k": 16, "steps": 300}
        self.peer("dictionaries", case="train", folder=self.folder / "trained", **settings)
        return self.folder / "trained"

    def circuits(self) -> None:
        trained, quiet = self._trained(), Monitor(quiet=True)

        def row(task: str, level: str) -> tuple[Any, ...]:
            own = {"dictionaries": [trained]} if level == "feature" else {}
            circuit = discover(PYTHIA, task, level=level, scope="mlp", monitor=quiet, **own)
            report = evaluate_circuit(circuit, pillars="patching", monitor=quiet)
            in_mlps, sizes = circuit.graph.in_scope("mlp"), circuit.values.abs()
            errors = circuit.graph.find("*:error") if own else 0 * in_mlps > 0
            kept = [int((circuit.mask & kind).sum()) for kind in (in_mlps & ~errors, errors)]
            without = (
                evaluate_circuit(circuit - "*:error", pillars="patching", monitor=quiet)
                if own
                else report
            )
            share = float(sizes[errors].sum() / sizes[in_mlps].sum())
            return task, level, *kept, report.patching_score, without.patching_score, share

        header = [
            "Task",
            "Level",
            "Kept",
            "Errors kept",
            "Faithfulness",
            "With no errors",
            "Errors' share",
        ]
        cases = [
            (task, level) for task in ("sva", "greater_than") for level in ("feature", "neuron")
        ]
        table("Pythia-70m's MLPs, with all heads kept", header, (row(*case) for case in cases))
        print(*(note for note in quiet.notes if "variance" in note), sep="\n")


if __name__ == "__main__":
    sections = ["readers", "agreement", "speed", "long", "circuits"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=sections)
    parser.add_argument("--peers", type=Path, required=True, help="holds each peer's environment")
    parser.add_argument("--batches", type=int, nargs="+", default=[256], help="circuit-tracer's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for section in arguments.sections:
            getattr(Features(Path(folder), arguments), section)()
