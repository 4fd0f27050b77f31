"""Rewrites variants.json: one case for each of variants.py, as transformers loads that folder.

Usage: python tests/reference/make_variants.py, with torch and transformers 5.27+.
"""

import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import variants
from make_references import Case, run_case, save_cases
from random_checkpoint import PLAINEST
from transformers import AutoModelForCausalLM

PROMPT_LENGTH = 30  # More than any of these models' index_topk.
NEW_TOKENS = 2


def case_of(name: str) -> Case:
    with tempfile.TemporaryDirectory() as folder:
        variants.copy(variants.VARIANTS[name], Path(folder), for_reference=True)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **PLAINEST
        )
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"{name} lacks {report['missing_keys']}")
    rng = random.Random(name)
    for _ in range(500):
        prompt = [rng.randrange(2, model.config.vocab_size) for _ in range(PROMPT_LENGTH)]
        case, clear = run_case(model, prompt, NEW_TOKENS)
        if clear and model.config.eos_token_id not in case["tokens"]:
            return {"variant": name} | case
    raise RuntimeError(f"no prompt of {name} is clear of ties")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    save_cases("variants", [case_of(name) for name in variants.VARIANTS])
