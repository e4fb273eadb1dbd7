"""llmcompressor's GPTQ on given tokens. Runs in that tool's own environment."""

import json
import sys
from pathlib import Path

import transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier


def main(model: str, tokens_file: str, bits: int, group_size: int, output: str) -> dict[str, str]:
    passages = json.loads(Path(tokens_file).read_text())
    stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    weights = {"num_bits": bits, "symmetric": True, "strategy": "group", "group_size": group_size}
    scheme = {"targets": ["Linear"], "weights": weights}
    rows = {"input_ids": passages, "attention_mask": [[1] * len(own) for own in passages]}
    oneshot(
        model=stock,
        dataset=Dataset.from_dict(rows),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(passages),
    )
    stock.bfloat16().save_pretrained(output, save_compressed=True)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(output)
    return {"output": output}


print(json.dumps(main(**json.loads(sys.argv[1]))))
