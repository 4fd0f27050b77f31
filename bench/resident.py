"""A lockstep server that stays loaded between timings, so that they can alternate with others."""

import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from prefix_cache import timed_post

PATIENCE = 60  # Seconds, for the server to stop.


class Resident:
    """Each timing is of one whole HTTP request, in tokens a second."""

    def __init__(self, url: str, vocabulary: int, context: int) -> None:
        self._address = urlsplit(url).netloc
        self._tokens = range(vocabulary)
        self._rng = random.Random(0)
        self._context = self._rng.choices(self._tokens, k=context)
        self._generate([self._context], 1, cached=0)

    def _generate(self, prompts: list[list[int]], steps: int, cached: int) -> float:
        sampling = {"max_new_tokens": steps, "temperature": 1, "top_p": 0.95, "ignore_eos": True}
        request = {"input_ids": prompts, "sampling_params": sampling}
        # The server would close a connection that was kept while the peer is timed.
        with closing(HTTPConnection(self._address, timeout=600)) as server:
            seconds, replies = timed_post(server, request)
        for reply in replies:
            info: dict[str, Any] = reply["meta_info"]
            if (info["cached_tokens"], info["completion_tokens"]) != (cached, steps):
                sys.exit(f"expected {cached} cached tokens and {steps} new: {json.dumps(info)}")
        return seconds

    def decode(self, batch: int, steps: int) -> float:
        """The context is cached, so every step computes one token of each sequence."""
        prompts = [[*self._context, token] for token in self._rng.sample(self._tokens, batch)]
        return batch * steps / self._generate(prompts, steps, cached=len(self._context))

    def prefill(self, length: int) -> float:
        return length / self._generate([self._rng.choices(self._tokens, k=length)], 1, cached=0)


@contextmanager
def serving(*words: object) -> Iterator[str]:
    """Runs a `lockstep serve` command on a free port, and gives its URL."""
    command = [str(word) for word in (*words, "--port", 0)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            log = ""
            while not (ready := re.search(r"ready at (\S+)\n", log)):
                line = server.stderr.readline()
                if not line:
                    sys.exit(f"{' '.join(command)} failed:\n{log}")
                log += line
            yield ready[1]
        finally:
            server.terminate()
            server.communicate(timeout=PATIENCE)
