"""Times lockstep's CUDA kernels beside FlashMLA's, DeepGEMM's and cuDNN's, at the same shapes.

It runs attention_bench and kernel_bench, and then the peer of each case that has one. Both sides
are timed alike: the main kernel alone, by CUPTI, after a rest, with the weights or the cache out of
L2 and the activations in it. It needs torch.
"""

import argparse
import functools
import importlib
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from peer import run
from torch import Tensor

SAMPLES = 11
REST_SECONDS = 0.0027
PAGE = 64
LATENT, ROPE, HEAD_DIM = 512, 64, 128
INDEX_HEADS, TOP_K = 64, 2048
HIDDEN = 7168
BLOCK = 128  # The values that share a scale.


def microseconds(kernel: str, launch: Callable[[], object], *activations: Tensor) -> float:
    """The median time of the kernel whose name matches."""
    evictor = torch.zeros(256 << 20, dtype=torch.uint8)  # Reading it leaves no line to write back.
    launch()
    kernels = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=kernels, acc_events=True) as profile:
        for _ in range(SAMPLES):
            evictor.max()
            for activation in activations:
                activation.view(torch.uint8).add_(0)
            torch.cuda.synchronize()
            time.sleep(REST_SECONDS)
            launch()
        torch.cuda.synchronize()
    launches = [event for event in profile.events() if event.device_time > 0]
    times = [event.device_time for event in launches if re.search(kernel, event.name)]
    if len(times) != SAMPLES:
        names = {event.name[:100] for event in launches}
        sys.exit(f"{len(times)} launches match {kernel}, and not {SAMPLES}, among {names}")
    return float(statistics.median(times))


def bf16(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def fp8(*shape: int) -> Tensor:
    return (100 * bf16(*shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


def scales(*shape: int) -> Tensor:
    return (1 + torch.rand(shape)) / 1000


def as_bytes(*parts: Tensor) -> Tensor:
    return torch.cat([part.view(torch.uint8) for part in parts], dim=-1)


def scattered_pages(rows: int, context: int) -> Tensor:
    return torch.randperm(rows * context // PAGE).int().view(rows, -1)


def spread_selection(visible: Tensor) -> Tensor:
    """For each token, a random position from each of TOP_K equal stretches of what it sees."""
    shares = (torch.arange(TOP_K) + torch.rand(len(visible), TOP_K)) / TOP_K
    return torch.minimum((shares * visible[:, None]).long(), visible[:, None] - 1)


def dense_decode(heads: int, rows: int, context: int) -> float:
    """FlashMLA's takes only a bfloat16 cache."""
    peer = importlib.import_module("flash_mla")
    q, cache = bf16(rows, 1, heads, LATENT + ROPE), bf16(rows * context, LATENT + ROPE)
    pages, contexts = scattered_pages(rows, context), torch.full((rows,), context).int()
    paged, (plan, _) = cache.view(-1, PAGE, 1, LATENT + ROPE), peer.get_mla_metadata()
    return microseconds(
        "splitkv_mla",
        lambda: peer.flash_mla_with_kvcache(q, paged, pages, contexts, LATENT, plan),
        q,
    )


def sparse_decode(heads: int, rows: int, context: int) -> float:
    """FlashMLA's takes only an FP8 cache, and at least 64 heads."""
    peer = importlib.import_module("flash_mla")
    q, tokens = bf16(rows, 1, max(heads, 64), LATENT + ROPE), rows * context
    cache = as_bytes(fp8(tokens, LATENT), scales(tokens, LATENT // BLOCK), bf16(tokens, ROPE))
    paged, (plan, _) = cache.view(tokens // PAGE, PAGE, 1, -1), peer.get_mla_metadata()
    positions = spread_selection(torch.full((rows,), context))
    places = scattered_pages(rows, context).gather(1, positions // PAGE) * PAGE + positions % PAGE
    options = {"is_fp8_kvcache": True, "indices": places.int()[:, None]}
    return microseconds(
        "splitkv_mla",
        lambda: peer.flash_mla_with_kvcache(q, paged, None, None, LATENT, plan, **options),
        q,
    )


def sparse_prompt(heads: int, length: int, context: int) -> float:
    """FlashMLA's takes only bfloat16 that is not paged, and at least 64 heads."""
    peer = importlib.import_module("flash_mla")
    q, cache = bf16(length, max(heads, 64), LATENT + ROPE), bf16(context, 1, LATENT + ROPE)
    positions = spread_selection(torch.arange(context - length, context) + 1).int()[:, None]
    return microseconds(
        "sparse_attn_fwd", lambda: peer.flash_mla_sparse_fwd(q, cache, positions, 0.135), q
    )


def dense_prompt(heads: int, length: int, context: int) -> float:
    """cuDNN's: FlashMLA has none for Hopper. After a prefix it gets as many pairs, unmasked."""
    keys = context if length == context else context - length // 2
    q, k = bf16(1, heads, length, HEAD_DIM + ROPE), bf16(1, heads, keys, HEAD_DIM + ROPE)
    v, attend = bf16(1, heads, keys, HEAD_DIM), torch.nn.functional.scaled_dot_product_attention
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        return microseconds("sdpa", lambda: attend(q, k, v, is_causal=length == context), q)


def index_decode(rows: int, context: int) -> float:
    peer = importlib.import_module("deep_gemm")
    q, weights = fp8(rows, 1, INDEX_HEADS, HEAD_DIM), torch.randn(rows, INDEX_HEADS)
    pages, contexts = scattered_pages(rows, context), torch.full((rows, 1), context).int()
    cache = as_bytes(fp8(pages.numel(), PAGE * HEAD_DIM), scales(pages.numel(), PAGE))
    paged = cache.view(pages.numel(), PAGE, 1, -1)
    plan = peer.get_paged_mqa_logits_metadata(contexts, PAGE, peer.get_num_sms())
    return microseconds(
        "mqa_logits",
        lambda: peer.fp8_paged_mqa_logits(q, paged, weights, contexts, pages, plan, context),
        q,
    )


def index_prompt(length: int, context: int) -> float:
    """DeepGEMM's takes keys that are not paged."""
    peer = importlib.import_module("deep_gemm")
    q, weights = fp8(length, INDEX_HEADS, HEAD_DIM), torch.randn(length, INDEX_HEADS)
    keys = fp8(context, HEAD_DIM), scales(context)
    begins, ends = torch.zeros(length).int(), torch.arange(context - length, context).int() + 1
    return microseconds(
        "mqa_logits", lambda: peer.fp8_mqa_logits(q, keys, weights, begins, ends, False), q
    )


def block_scaled(*shape: int) -> tuple[Tensor, Tensor]:
    return fp8(*shape), scales(*shape[:-2], -(-shape[-2] // BLOCK), shape[-1] // BLOCK)


def row_scaled(*shape: int) -> tuple[Tensor, Tensor]:
    align = importlib.import_module("deep_gemm").get_mn_major_tma_aligned_tensor
    return fp8(*shape), align(scales(*shape[:-1], shape[-1] // BLOCK))


def linear(rows: int, n: int, k: int) -> float:
    peer = importlib.import_module("deep_gemm")
    a, b, out = row_scaled(rows, k), block_scaled(n, k), bf16(rows, n)
    return microseconds("fp8_gemm", lambda: peer.fp8_gemm_nt(a, b, out), a[0])


def grouped(count: int, each: int, n: int, k: int) -> float:
    """In DeepGEMM's layout for decoding, or past 1,024 rows each in the one for prompts."""
    peer = importlib.import_module("deep_gemm")
    b = block_scaled(count, n, k)
    if each > 1024:
        a, out = row_scaled(count * each, k), bf16(count * each, n)
        owners = torch.arange(count).int().repeat_interleave(each)
        launch = functools.partial(peer.m_grouped_fp8_gemm_nt_contiguous, a, b, out, owners)
    else:
        room = max(each, 256)
        a, out = row_scaled(count, room, k), bf16(count, room, n)
        used = torch.full((count,), each).int()
        launch = functools.partial(peer.m_grouped_fp8_gemm_nt_masked, a, b, out, used, each)
    return microseconds("fp8_gemm", launch, a[0])


def experts(rows: int, count: int, width: int) -> float:
    """Both of their products."""
    each = rows // count
    return grouped(count, each, 2 * width, HIDDEN) + grouped(count, each, HIDDEN, width)


# By the names of lockstep's cases.
PEERS: dict[str, Callable[..., float]] = {
    r"dense (\d+) heads \w+ decode (\d+) x (\d+)": dense_decode,
    r"dense (\d+) heads \w+ prompt (\d+) of (\d+)": dense_prompt,
    r"sparse (\d+) heads \w+ decode (\d+) x (\d+)": sparse_decode,
    r"sparse (\d+) heads \w+ prompt (\d+) of (\d+)": sparse_prompt,
    r"indexer \w+ decode (\d+) x (\d+)": index_decode,
    r"indexer \w+ prompt (\d+) of (\d+)": index_prompt,
    r"gemm fp8 linear (\d+) x (\d+) x (\d+)": linear,
    r"gemm fp8 experts (\d+) x 1 of (\d+) x (\d+)": experts,
}


@functools.cache
def peer_time(peer: Callable[..., float], sizes: tuple[str, ...]) -> float:
    return peer(*map(int, sizes))


def own_times(build: Path, texts: list[str]) -> Iterator[tuple[str, float]]:
    for program in ("attention_bench", "kernel_bench"):
        report = run(build / program, *texts).stdout
        print(report, end="", flush=True)
        for line in report.splitlines():
            if kernels := re.findall(r"\| kernel *([\d.]+) us", line):
                yield line.partition("|")[0].strip(), sum(map(float, kernels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", help="only the cases whose names contain one of these")
    parser.add_argument("--flashmla", required=True, help="the folder that holds flash_mla, built")
    parser.add_argument("--deepgemm", required=True, help="the folder that holds deep_gemm, built")
    parser.add_argument("--build", type=Path, default=Path("build-cuda"))
    arguments = parser.parse_args()
    sys.path += [arguments.flashmla, arguments.deepgemm]
    own = dict(own_times(arguments.build, arguments.texts))

    torch.set_default_device("cuda")
    print(f"\n{'':<46}{'lockstep':>12}{'peer':>12}   speed")
    for name, ours in own.items():
        for pattern, peer in PEERS.items():
            if match := re.fullmatch(pattern, name):
                theirs = peer_time(peer, match.groups())
                print(f"{name:<46}{ours:9.1f} us{theirs:9.1f} us{theirs / ours:8.0%}", flush=True)


if __name__ == "__main__":
    main()
