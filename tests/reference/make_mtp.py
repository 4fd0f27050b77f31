"""Rewrites the checkpoints that have an MTP layer, and what transformers makes of them.

Usage: python tests/reference/make_mtp.py [trained] [sparse], with torch and transformers 5.27+.

mtp/trained is a DeepSeek-V3 that has learned a small language, in which half of each token follows
from the token before it and half from the fifth before. So its drafts are right only if the layer
gets the next token's embedding, and has its context. mtp/sparse is a V3.2 of random weights.

mtp/NAME.json holds cases as make_references.py describes them, each also with
  draft_logits  for each of `tokens`, once that is known: the logits of each of three drafts
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch
from draft_layer import write_config, write_with_draft_layer
from fp8_checkpoint import published_parts
from make_references import Case, WatchingIndexers, run_case, watching_routers
from random_checkpoint import PLAINEST
from safetensors.torch import save_file
from small_configs import CONFIGS
from transformers import AutoConfig, AutoModelForCausalLM
from transformers import __version__ as transformers_version
from transformers.modeling_layers import MtpModel

FOLDER = Path(__file__).parent / "mtp"
ROUNDS = 3
DRAFT_MARGIN = 5e-3

HALVES = 5  # A token is 2 + HALVES * high + low.
LAG = 5
NOISE = 0.12  # The share of training tokens that are random.
LETTERS = "abcdefghijklmnopqrstuvwxy"

SMALL = {"vocab_size": 2 + HALVES**2, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
SMALL |= {"num_experts_per_tok": 2, "num_nextn_predict_layers": 1}
TRAINED = CONFIGS["deepseek_v3"] | SMALL | {"num_hidden_layers": 3}
TRAINED |= {"num_attention_heads": 4, "num_key_value_heads": 4}
SPARSE = CONFIGS["deepseek_v32"] | SMALL | {"num_hidden_layers": 2}
del SPARSE["quantization_config"]

# The lengths of the prompts, and of their continuations.
LENGTHS = {"trained": ((6, 16, 17, 45), 24), "sparse": ((3, 33), 8)}
# Only these cases have draft logits, which take much room.
WITH_DRAFTS = 2


def speak(rows: int, length: int) -> torch.Tensor:
    tokens = torch.randint(HALVES**2, (rows, length))
    for i in range(LAG, length):
        high = (2 * (tokens[:, i - 1] % HALVES) + 1) % HALVES
        low = (tokens[:, i - LAG] // HALVES + 3) % HALVES
        keeps = torch.rand(rows) < NOISE
        tokens[:, i] = torch.where(keeps, tokens[:, i], HALVES * high + low)
    return tokens + 2


def draft_states(mtp: Any, states: torch.Tensor, next_tokens: torch.Tensor) -> Any:
    positions = torch.arange(1, states.shape[1] + 1)[None]
    return mtp.forward_layer(0, states, positions, None, input_ids=next_tokens)


def training_loss(model: Any, mtp: Any, tokens: torch.Tensor) -> Any:
    def loss(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model.lm_head(states).mT, targets)

    states = model.model(tokens[:, :-2], use_cache=False).last_hidden_state
    first = draft_states(mtp, states, tokens[:, 1:-1])
    # Later drafts start from the layer's own state at the position before.
    own = torch.cat([states[:, :1], first[:, :-1]], dim=1)
    mixed = torch.where(torch.rand(*states.shape[:2], 1) < 0.5, own, states)
    later = draft_states(mtp, mixed, tokens[:, 1:-1])
    return loss(states, tokens[:, 1:-1]) + loss(first, tokens[:, 2:]) + loss(later, tokens[:, 2:])


def train(folder: Path, steps: int = 700) -> None:
    config = AutoConfig.for_model(**json.loads(json.dumps(TRAINED)))
    model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
        config, dtype=torch.float32, **PLAINEST
    )
    mtp = MtpModel(model, 1)
    parameters = [*model.parameters(), *mtp.layers.parameters()]
    for matrix in parameters:
        if matrix.dim() > 1:  # MtpModel leaves its experts and router uninitialised.
            torch.nn.init.normal_(matrix, std=0.1)
    optimizer = torch.optim.AdamW(parameters)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps)
    for step in range(steps):
        loss = training_loss(model, mtp, speak(32, 24) if step < steps / 2 else speak(8, 96))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        schedule.step()
        if step % 100 == 99:
            print(f"step {step + 1}: loss {loss.item():.3f}")

    tensors = dict(model.state_dict())
    for name, tensor in mtp.layers[0].state_dict().items():
        published = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        tensors[f"model.layers.{config.num_hidden_layers}.{published}"] = tensor
    parts = {
        name: part.bfloat16().contiguous()
        for whole in tensors.items()
        for name, part in published_parts(*whole)
    }
    save_file(parts, folder / "model.safetensors", {"format": "pt"})
    write_config(folder, TRAINED)


def write_tokenizer(folder: Path) -> None:
    """A letter for each token, so that tests can have stop strings and grammars."""
    specials = ["<s>", "</s>"]
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "added_tokens": [
            {"id": i, "content": text, "special": True} for i, text in enumerate(specials)
        ],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {
            "type": "BPE",
            "vocab": {text: i for i, text in enumerate([*specials, *LETTERS])},
            "merges": [],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer) + "\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": specials[1]}) + "\n")


def load(folder: Path) -> tuple[Any, Any]:
    """The model and its MTP layer, as transformers reads them from the published names."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **PLAINEST)
    # transformers knows the layer's number, and its kinds, only for the published models.
    config = model.config
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}.*"]
    config.num_mtp_layers = 1
    for kinds in ("layer_types", "mlp_layer_types"):
        if getattr(config, kinds, None):
            setattr(config, f"mtp_{kinds}", getattr(config, kinds)[-1:])
    return model, MtpModel.from_pretrained(model).eval()


def draft_logits(model: Any, mtp: Any, known: list[int]) -> torch.Tensor:
    """[ROUNDS, vocabulary]. Each later draft appends the layer's own state and token."""
    tokens = torch.tensor([known])
    states = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
    logits = []
    for _ in range(ROUNDS):
        own = draft_states(mtp, states, tokens[:, 1:])[:, -1:]
        logits.append(model.lm_head(own)[0, 0])
        states = torch.cat([states, own], dim=1)
        tokens = torch.cat([tokens, logits[-1].argmax().reshape(1, 1)], dim=1)
    return torch.stack(logits)


def add_drafts(model: Any, mtp: Any, case: Case) -> bool:
    """Returns whether they are clear of every tie."""
    prompt, tokens = case["prompt"], case["tokens"]
    with watching_routers(mtp) as swayed, WatchingIndexers(model) as indexers:
        logits = torch.stack(
            [draft_logits(model, mtp, prompt + tokens[: i + 1]) for i in range(len(tokens))]
        )
    case["draft_logits"] = logits.double().round(decimals=4).tolist()
    best = logits.topk(2).values
    distinct = (best[..., 0] - best[..., 1]).min() > DRAFT_MARGIN
    return bool(distinct) and not any(swayed) and not indexers.near_tie


def draw_case(model: Any, mtp: Any, length: int, count: int, with_drafts: bool) -> Case:
    rng = random.Random(length)
    for _ in range(500):
        prompt = [rng.randrange(2, model.config.vocab_size) for _ in range(length)]
        case, clear = run_case(model, prompt, count)
        whole = clear and model.config.eos_token_id not in case["tokens"]
        if whole and (not with_drafts or add_drafts(model, mtp, case)):
            return case
    raise RuntimeError(f"no prompt of {length} tokens gives an output clear of ties")


def write(name: str) -> None:
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    if name == "trained":
        train(folder)
        write_tokenizer(folder)
    else:
        write_with_draft_layer(folder, SPARSE, gain=1.4)
    lengths, count = LENGTHS[name]
    with torch.no_grad():
        model, mtp = load(folder)
        cases = [
            draw_case(model, mtp, length, count, i < WITH_DRAFTS)
            for i, length in enumerate(lengths)
        ]
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    header = f'{{"transformers": "{transformers_version}", "cases": ['
    (FOLDER / f"{name}.json").write_text(f"{header}\n{lines}\n]}}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(LENGTHS), help="trained, sparse or both")
    for checkpoint in parser.parse_args().names:
        if checkpoint not in LENGTHS:
            parser.error(f"{checkpoint} is none of {', '.join(LENGTHS)}")
        write(checkpoint)
