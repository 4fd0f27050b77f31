"""Rewrites the small checkpoints and transformers' float32 outputs, so that tests need neither.

Usage: python tests/reference/make_references.py [NAME...], with torch and transformers 5.17+.

NAME/ is a checkpoint, and NAME.json holds {"cases": [...]}, each with:
  prompt           token ids
  prompt_logprobs  of prompt[1:]
  tokens           the greedy continuation
  logprobs         of `tokens`
  top_logprobs     for each of `tokens`, the best five [token, logprob]
smollm2.json has no checkpoint here. Its cases also hold "messages" and "text".
"""

import argparse
import json
import random
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from random_checkpoint import load_reference, write_checkpoint
from small_configs import CONFIGS

FOLDER = Path(__file__).parent
PROMPT_LENGTHS = (1, 2, 7, 16, 17, 45, 96, 150)
NEW_TOKENS = 20
TOP = 5
SHARDED = ("deepseek_v2_lite", "qwen3_moe")
SPELT_BY_TRANSFORMERS = ("qwen3", "qwen3_moe")

# Rounding must not change a choice, so a prompt is drawn again if its run comes this near a tie.
GREEDY_MARGIN = 0.02
TOP_MARGIN = 1e-3
ROUTER_NOISE = 3e-4

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TOKENS = 32
CHATS = (
    [{"role": "user", "content": "Explain what gravity is."}],
    [
        {"role": "system", "content": "You are a patient teacher of programming."},
        {"role": "user", "content": "Write a Python function that reverses a string."},
    ],
    [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is Paris."},
        {"role": "user", "content": "Tell me about its cafés, in some detail."},
    ],
)

Case = dict[str, Any]


def continue_greedily(model: Any, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return [int(token) for token in output[0, len(prompt) :]]


@contextmanager
def watching_routers(model: Any) -> Iterator[list[bool]]:
    """Yields a list that gains, for each call of a router, whether a little noise sways it."""
    swayed: list[bool] = []

    def chosen(outputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return next(part for part in outputs if not part.is_floating_point()).sort().values

    def watch(router: Any, inputs: tuple[torch.Tensor], outputs: tuple[torch.Tensor, ...]) -> None:
        for _ in range(8):
            shaken = router.forward(inputs[0] + ROUTER_NOISE * torch.randn_like(inputs[0]))
            swayed.append(not torch.equal(chosen(shaken), chosen(outputs)))

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(watch) for router in routers]
    yield swayed
    for hook in hooks:
        hook.remove()


def run_case(model: Any, prompt: list[int], count: int) -> tuple[Case, bool]:
    """The outputs for one prompt, and whether they are clear of every tie."""
    tokens = continue_greedily(model, prompt, count)
    with watching_routers(model) as swayed:
        logprobs = model(torch.tensor([prompt + tokens[:-1]])).logits[0].log_softmax(-1)
    scores = [round(float(logprobs[i, token]), 5) for i, token in enumerate((prompt + tokens)[1:])]
    best, best_ids = logprobs[len(prompt) - 1 :].topk(TOP + 1)
    gaps = best[:, :-1] - best[:, 1:]
    case = {
        "prompt": prompt,
        "prompt_logprobs": scores[: len(prompt) - 1],
        "tokens": tokens,
        "logprobs": scores[len(prompt) - 1 :],
        "top_logprobs": [
            [[int(ids[i]), round(float(values[i]), 5)] for i in range(TOP)]
            for ids, values in zip(best_ids, best, strict=True)
        ],
    }
    return case, bool(
        gaps[:, 0].min() > GREEDY_MARGIN and gaps.min() > TOP_MARGIN and not any(swayed)
    )


def draw_case(model: Any, length: int, rng: random.Random) -> Case:
    for _ in range(500):
        prompt = [rng.randrange(2, model.config.vocab_size) for _ in range(length)]
        case, clear = run_case(model, prompt, NEW_TOKENS)
        varied = len(set(case["tokens"])) >= NEW_TOKENS // 4
        if clear and varied and model.config.eos_token_id not in case["tokens"]:
            return case
    raise RuntimeError(f"no prompt of {length} tokens gives a varied output clear of ties")


def small_checkpoint_cases(name: str) -> list[Case]:
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    write_checkpoint(
        folder,
        CONFIGS[name],
        gain=1.4,
        max_shard_size="100KB" if name in SHARDED else "5GB",
        keep_spelling=name not in SPELT_BY_TRANSFORMERS,
    )
    model = load_reference(folder)
    rng = random.Random(name)
    return [draw_case(model, length, rng) for length in PROMPT_LENGTHS]


def chat_cases() -> list[Case]:
    model = load_reference(SMALL_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    cases = []
    for messages in CHATS:
        prompt: Any = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        case, clear = run_case(model, prompt, CHAT_TOKENS)
        if not clear or model.config.eos_token_id in case["tokens"]:
            raise RuntimeError(f"this chat ends early or comes near a tie: {messages}")
        cases.append({"messages": messages, "text": tokenizer.decode(case["tokens"])} | case)
    return cases


def main() -> None:
    known = [*CONFIGS, "smollm2"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=known, help=f"any of {', '.join(known)}")
    torch.set_grad_enabled(False)
    for name in parser.parse_args().names:
        if name not in known:
            parser.error(f"{name} is none of {', '.join(known)}")
        cases = chat_cases() if name == "smollm2" else small_checkpoint_cases(name)
        lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
        (FOLDER / f"{name}.json").write_text(
            f'{{"transformers": "{transformers.__version__}", "cases": [\n{lines}\n]}}\n'
        )


if __name__ == "__main__":
    main()
