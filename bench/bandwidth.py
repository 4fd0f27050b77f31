"""The best rate at which some threads read this machine's memory. Import it before numpy."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# The threads here are the only ones, and none of the library's is left spinning afterwards.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

PIECES = 64
PIECE_FLOATS = 4 << 20  # Together they are 1 GiB, far more than any cache holds.
ROW_FLOATS = 4096
PASSES = 3  # Of each way to read.


class Probe:
    """It keeps its memory, so that it can run right before and after what it is compared with."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pieces = np.ones((PIECES, PIECE_FLOATS), np.float32)
        self._row = np.ones(ROW_FLOATS, np.float32)

    def _two_streams(self, piece: int) -> None:
        np.dot(*self._pieces[piece].reshape(2, -1))

    def _several_streams(self, piece: int) -> None:
        np.dot(self._pieces[piece].reshape(-1, ROW_FLOATS), self._row)

    def bytes_per_second(self) -> float:
        """That of the quickest pass."""
        with ThreadPoolExecutor(self._threads) as pool:

            def seconds(read: Callable[[int], None]) -> float:
                begin = time.perf_counter()
                list(pool.map(read, range(PIECES)))
                return time.perf_counter() - begin

            shortest = min(map(seconds, [self._two_streams, self._several_streams] * PASSES))
        return float(self._pieces.nbytes / shortest)
