"""Writes data/tokenizers: small vocabularies behind the pipelines of real checkpoints, and what
the `tokenizers` library makes of sample and seeded strings with them.

    python tests/text/make_tokenizer_data.py SMOLLM2_FOLDER
"""

import argparse
import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

DATA = Path(__file__).parent / "data" / "tokenizers"
BLOCKS = 20
BLOCK_SIZE = 1000

DEEPSEEK_V2_SPLITS = [
    "[\r\n]",
    (
        "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
        "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
        "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
        "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
        "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
        "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
        "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
        "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
        "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
        "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
        "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
        "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943]+"
    ),
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    "\\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
]
DEEPSEEK_V3_SPLITS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    (
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
]
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_SPLIT = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
CLASSES = {
    "deepseek_v2": "LlamaTokenizerFast",
    "deepseek_v3": "LlamaTokenizerFast",
    "qwen": "Qwen2Tokenizer",
    "gpt2": "GPT2Tokenizer",
}
CATEGORIES = ["L", "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P", "S"]

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
ADDED_TOKENS = [
    *(AddedToken(text, special=True) for text in [BOS, EOS, "<|im_end|>", "｜DSML｜"]),
    *(AddedToken(text, normalized=True) for text in ["<think>", "</think>", "<｜User｜>", "<th"]),
    AddedToken("e\u0301e\u0301", normalized=True),
    AddedToken("[L]", lstrip=True, normalized=False),
    AddedToken("[R]", rstrip=True, normalized=False),
    AddedToken("ing", single_word=True, normalized=False),
]

# Seeded strings are made of these, and of single characters from the ranges.
WORDS = [
    "the The quick brown fox token tokens lockstep x I A ing naïve Straße ǅ",
    "'s 'S 't 'RE 've 'm 'll 'd 'ſ ' \" . , ! ?! ... -- _ ( ) { } [ ] < > \\ / $ # @ `",
    "0 7 42 123 2024 1234567 ² ½ Ⅳ ٣ ３ 你好 世界 ， 。 こんにちは カタカナ 한국어",
    "привет αβγ مرحبا नमस्ते 🙂 👩‍🔬 🩷 🫨 € ∑ © <| <｜ think> é",
]
FRAGMENTS = [
    *(word for line in WORDS for word in line.split()),
    *[" ", " ", " ", " ", "  ", "    ", "\n", "\n", "\n\n", "\r\n", "\t", " \n", "\n ", "\x0b"],
    *["\x00", "\x1c", "\x7f", "\x85", "\xa0", "\xad", "\u180e", "\u200b", "\u2028", "\u3000"],
    *["e\u0301", "\u0323", "\u0307", "\u212b", "\u1100", "\u1161", "\u11a7", "\u11a8", "\ufffd"],
    *(token.content for token in ADDED_TOKENS),
]
RANGES = [(0x20, 0x7F), (0, 0x530), (0x2000, 0x3400), (0x4E00, 0xD800), (0x1F300, 0x1FB00)]
SAMPLES = [
    "",
    "I'll say it's 1234567 tokens,  twice.\r\n\n   ",
    "a  \n \n b \n",
    "你好，世界。🩷🫨!x\u180e y",
    f"{BOS}<｜User｜>e\u0301e\u0301 éé<think><thi",
    "\u1100\u1161\u11a7 \u1100\u1161\u11a8 s\u0307\u0323",
    "a  [L] b [R]  \n c sing ing ing_ .ing.",
]


def random_numbers(key: int) -> Iterator[int]:
    """random_bits(key, 0), random_bits(key, 1), ... of base/random.h."""
    mask = 2**64 - 1
    while True:
        key = (key + 0x9E3779B97F4A7C15) & mask
        bits = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & mask
        bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & mask
        yield bits ^ (bits >> 31)


def seeded_string(seed: int) -> str:
    """tokenizer_test.cc makes the same strings, so they need not be stored."""
    numbers = random_numbers(seed)
    text = ""
    for _ in range(next(numbers) % 16):
        if next(numbers) % 5 == 0:
            low, high = RANGES[next(numbers) % len(RANGES)]
            text += chr(low + next(numbers) % (high - low))
        else:
            text += FRAGMENTS[next(numbers) % len(FRAGMENTS)]
    return text


def splits(*patterns: str) -> list[Any]:
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]


def pipelines() -> dict[str, list[Any]]:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    digits = pre_tokenizers.Digits(individual_digits=True)
    return {
        "deepseek_v2": [*splits(*DEEPSEEK_V2_SPLITS), digits, to_bytes],
        "deepseek_v3": [*splits(*DEEPSEEK_V3_SPLITS), to_bytes],
        "qwen": [*splits(QWEN_SPLIT), to_bytes],
        "llama3": [*splits(LLAMA3_SPLIT), to_bytes],
        "gpt2": [pre_tokenizers.ByteLevel(add_prefix_space=False)],
        "rare_options": [
            pre_tokenizers.Split("...", "removed"),
            pre_tokenizers.Split(Regex(r"[^@]+"), "removed", invert=True),
            pre_tokenizers.Digits(individual_digits=False),
            pre_tokenizers.ByteLevel(add_prefix_space=True),
        ],
    }


def train(corpus: list[str]) -> dict[str, Any]:
    """One model for every pipeline. It is trained on unsplit text, so that its merges cross the
    places where a pipeline cuts, and a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    model: dict[str, Any] = json.loads(tokenizer.to_str())["model"]
    return model


def build(name: str, steps: list[Any], model: dict[str, Any]) -> Tokenizer:
    vocab = dict(model["vocab"])
    merges = [tuple(merge) for merge in model["merges"]]
    options: dict[str, Any] = {}
    if name == "llama3":
        merges = merges[::2]  # So that many tokens can be reached only as whole words.
        options = {"ignore_merges": True}
    if name in ("deepseek_v2", "rare_options"):
        merges = [merge for merge in merges if not {"ĉ", "Ā"} & set(merge)]
        vocab["<unk>"], vocab["<gap>"] = vocab.pop("ĉ"), vocab.pop("Ā")  # Tab and zero go missing.
    if name == "rare_options":
        options = {"unk_token": "<unk>", "fuse_unk": True}

    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel()
    if name == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(ADDED_TOKENS)
    if name in ("llama3", "rare_options"):
        template = processors.TemplateProcessing(
            single=[BOS, "$A"] if name == "llama3" else [BOS, "$A", EOS],
            special_tokens=[(text, tokenizer.token_to_id(text)) for text in (BOS, EOS)],
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", "utf-8")


def write_folder(name: str, tokenizer: Tokenizer) -> Path:
    definition = json.loads(tokenizer.to_str())
    if name.startswith("deepseek"):
        definition["model"]["merges"] = [" ".join(pair) for pair in definition["model"]["merges"]]
    write_json(DATA / name / "tokenizer.json", definition)
    # add_bos_token says the opposite of the post-processor. The class decides which of them wins.
    adds_bos = bool(tokenizer.encode("").ids)
    config = {"bos_token": BOS, "eos_token": EOS, "add_bos_token": not adds_bos}
    config["tokenizer_class"] = CLASSES.get(name, "PreTrainedTokenizerFast")
    write_json(DATA / name / "tokenizer_config.json", config)
    return DATA / name


def expectations(folder: Path, strings: list[str]) -> dict[str, Any]:
    """Ids for the samples, and a CRC-32 of ids and decodings for each block of seeded strings."""
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    restores_bos = config["tokenizer_class"] == "LlamaTokenizerFast"
    if restores_bos:
        loaded.add_bos_token = config["add_bos_token"]  # As SGLang does after loading.
    tokenizer = loaded.backend_tokenizer

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text).ids
        # lockstep's one departure: add_bos_token does not double a BOS that the text starts with.
        return ids[1:] if restores_bos and ids[:2] == [loaded.bos_token_id] * 2 else ids

    checksums = [0] * BLOCKS
    for index, text in enumerate(strings):
        ids = encode(text)
        record = struct.pack(f"<{len(ids)}i", *ids)
        record += tokenizer.decode(ids, skip_special_tokens=False).encode()
        record += tokenizer.decode(ids[::2], skip_special_tokens=True).encode()
        checksums[index // BLOCK_SIZE] = zlib.crc32(record, checksums[index // BLOCK_SIZE])
    return {"samples": [encode(text) for text in SAMPLES], "checksums": checksums}


def class_checksums() -> dict[str, int]:
    """A CRC-32 of every character that each class matches, up to the end of plane 3."""
    everything = "".join(chr(code) for code in range(0x40000) if not 0xD800 <= code < 0xE000)
    result = {}
    for pattern in [r"\s+", r"\d+", *(rf"\p{{{name}}}+" for name in CATEGORIES)]:
        keep = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
        matched = "".join(piece for piece, _ in keep.pre_tokenize_str(everything))
        result[pattern] = zlib.crc32(matched.encode())
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small_model", type=Path)
    folders = {"smollm2": parser.parse_args().small_model}

    strings = [seeded_string(seed) for seed in range(BLOCKS * BLOCK_SIZE)]
    model = train(strings[:4000])
    for name, steps in pipelines().items():
        folders[name] = write_folder(name, build(name, steps, model))
    expected = {
        "fragments": FRAGMENTS,
        "ranges": RANGES,
        "block_size": BLOCK_SIZE,
        "samples": SAMPLES,
        "classes": class_checksums(),
        "tokenizers": {name: expectations(folder, strings) for name, folder in folders.items()},
    }
    write_json(DATA / "expected.json", expected)


if __name__ == "__main__":
    main()
