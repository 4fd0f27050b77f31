"""The race's loads, and a client that sends one to /v1/completions on loopback."""

import asyncio
import json
import random
import re
import time
from typing import NamedTuple

MODEL_NAME = "raced"
PROMPT_IDS = range(10, 16000)
TIME_LIMIT = 180


class Load(NamedTuple):
    streams: int
    prompt: int
    output: int


LOADS = {
    "decode 1": Load(1, 512, 256),
    "decode 16": Load(16, 512, 256),
    "decode 64": Load(64, 512, 256),
    "decode 256": Load(256, 512, 256),
    "prefill 2k": Load(1, 2048, 1),
    "8 x 8k": Load(8, 8192, 1),
    "4 x 32k": Load(4, 32768, 128),
}
# Not timed. They reach the kernels that an engine compiles on first use.
WARM_UPS = [Load(1, 512, 4), Load(16, 512, 4), Load(256, 32, 8), Load(1, 2048, 1), Load(1, 9000, 4)]


def encode_request(load: Load, rng: random.Random) -> bytes:
    body = json.dumps(
        {
            "model": MODEL_NAME,
            "prompt": rng.choices(PROMPT_IDS, k=load.prompt),
            "max_tokens": load.output,
            "ignore_eos": True,
            "temperature": 1,
            "top_p": 0.95,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


async def read_stream(port: int, request: bytes, tokens: int) -> None:
    """It parses nothing but the count at the end, so that the client is never the slower side."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request)
    end = b""
    while b"data: [DONE]" not in end and (piece := await reader.read(1 << 16)):
        end = end[-1024:] + piece
    writer.close()
    if not re.search(rb'"completion_tokens": ?%d\b' % tokens, end):
        raise RuntimeError(f"a stream did not end with {tokens} tokens, but with {end[-500:]!r}")


def seconds_for(port: int, load: Load, seed: str) -> float:
    """From the first request until the last stream has ended. A seed decides the prompts."""
    rng = random.Random(seed)
    requests = [encode_request(load, rng) for _ in range(load.streams)]

    async def send_all() -> float:
        began = time.perf_counter()
        streams = [read_stream(port, request, load.output) for request in requests]
        await asyncio.wait_for(asyncio.gather(*streams), TIME_LIMIT)
        return time.perf_counter() - began

    return asyncio.run(send_all())
