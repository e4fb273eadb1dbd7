"""TransformerLens's layer × position × head grid on GPT-2. Runs in that tool's own environment."""

import csv
import json
import sys
import time
from pathlib import Path

import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge


@torch.no_grad()
def main(rows_file: str) -> dict[str, object]:
    model = TransformerBridge.boot_transformers("gpt2", device="cpu")
    model.enable_compatibility_mode()
    with Path(rows_file).open(newline="") as file:
        rows = list(csv.DictReader(file))
    clean, corrupted, answers, foils = (
        model.to_tokens([row[column] for row in rows], prepend_bos="prompt" in column)
        for column in ("prompt", "corrupted_prompt", "answer", "corrupted_answer")
    )

    def logit_diff(logits: torch.Tensor) -> torch.Tensor:
        return (logits[:, -1].gather(1, answers) - logits[:, -1].gather(1, foils)).mean()

    start = time.perf_counter()
    _, cache = model.run_with_cache(clean)
    grid = patching.get_act_patch_attn_head_out_by_pos(model, corrupted, cache, logit_diff)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "metric": grid.transpose(1, 2).flatten(0, 1).tolist()}


print(json.dumps(main(**json.loads(sys.argv[1]))))
