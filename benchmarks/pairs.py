"""Print the pairs that the swaps make of facts.csv on GPT-2, and how many rows they cover.

A language model wrote the facts without seeing the strategies. Do not tune on them.
"""

from pathlib import Path

import torch

from circuitkit import Context, Monitor, Row, Workbench, get_task
from circuitkit.config.sections import ModelConfig

TASK = {
    "name": "facts",
    "source": {"path": Path(__file__).with_name("facts.csv")},
    "schema": {"prompt": "prompt", "answer": "answer"},
}


@torch.no_grad()
def rank_of_answer(bench: Workbench, row: Row) -> int:
    """By the stock model, for the answer's first token. The likeliest has rank 1."""
    encode = bench.model.tokenizer.encode
    logits = bench.model.stock(torch.tensor([encode(f"<|endoftext|>{row.prompt}")])).logits[0, -1]
    return int((logits >= logits[encode(f" {row.answer}")[0]]).sum())


def main() -> None:
    bench = Workbench(ModelConfig(name="gpt2", precision="float32"), Monitor(quiet=True))
    ranks = {row.line: rank_of_answer(bench, row) for row in get_task(TASK).rows(Context(None, 0))}
    for name in ("entity_swap", "token_swap"):
        sample, result = bench.check_data(get_task(TASK | {"corruption": {"strategy": name}}), 128)
        print(f"\n## {name}: {len(sample.rows)} pairs, flip rate {result.flip_rate:.2f}")
        for top in (1, 5):
            answered = {line for line, rank in ranks.items() if rank <= top}
            paired = answered & {row.line for row in sample.rows}
            print(f"Paired {len(paired)} of {len(answered)} rows with the answer in the top {top}")
        for row in sample.rows:
            print(f"{row.line} | rank {ranks[row.line]} | {row.prompt} →{row.answer} | ", end="")
            print(f"{row.corrupted_prompt} →{row.corrupted_answer}")


if __name__ == "__main__":
    main()
