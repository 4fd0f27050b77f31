"""Runs `lockstep` processes for tests, on loopback, and always ends them."""

import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("LOCKSTEP_PROGRAM", ROOT / "build" / "lockstep"))
PATIENCE = 240.0  # Seconds. It bounds every wait, and no test depends on being quicker.

# Loopback needs no proxy, whatever the environment says.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

_PORTS = itertools.cycle(random.sample(range(10_000, 20_000), 10_000))

T = TypeVar("T")


def eventually(probe: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return result


def free_port() -> int:
    """It is below the kernel's own range, where any connection could take it before its server."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as listener:
            return int(listener.getsockname()[1])


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def run(
    *words: object, stdin: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end."""
    with tempfile.TemporaryDirectory() as incidents:
        return subprocess.run(
            [str(word) for word in (PROGRAM, *words)],
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            env={**os.environ, "XDG_STATE_HOME": incidents, **(env or {})},
            check=False,
        )


class Node:
    """One `lockstep` process in the background. `prefix` is a command that runs it."""

    def __init__(
        self, *words: object, env: Mapping[str, str] | None = None, prefix: Sequence[str] = ()
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*prefix, PROGRAM, *words)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "XDG_STATE_HOME": self._folder.name, **(env or {})},
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            self.stop()
        finally:
            self.process.kill()
            self.process.wait()
            if error_type:
                print(self.log)
            self._folder.cleanup()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        def probe() -> re.Match[str] | None:
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            if ended and not match:
                raise RuntimeError(f"lockstep ended without saying {pattern!r}:\n{self.log}")
            return match

        return eventually(probe, pattern)

    def wait(self) -> int:
        return self.process.wait(PATIENCE)

    def stop(self) -> int:
        self.process.send_signal(signal.SIGTERM)
        return self.wait()


class Server:
    """A cell that is ready. Without a port, it waits for `nodes[0]` to announce one."""

    def __init__(self, nodes: Sequence[Node], port: int = 0) -> None:
        self.nodes = nodes
        self.port = port or int(nodes[0].wait_for_log(r"ready at http://\S+:(\d+)\n")[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def request(self, path: str, body: object = None) -> tuple[int, Any]:
        """The status and the JSON, if any, of a GET, or of a POST if there is a body."""
        data = None if body is None else json.dumps(body).encode()
        try:
            reply = _OPENER.open(self.url + path, data, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.loads(reply.read() or "null")

    def ok(self, path: str, body: object = None) -> Any:
        status, reply = self.request(path, body)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {reply}")
        return reply

    def text(self, path: str) -> str:
        with _OPENER.open(self.url + path, timeout=PATIENCE) as reply:
            return str(reply.read().decode())

    def settled_cluster(self) -> Any:
        """/cluster once no request is left and the ranks' positions have caught up."""

        def probe() -> Any:
            before = self.ok("/cluster")
            time.sleep(0.5)  # Positions are reported ten times a second.
            idle = before["load"]["running"] + before["load"]["waiting"] == 0
            return before if idle and self.ok("/cluster") == before else None

        return eventually(probe, "the cell to settle")


@contextmanager
def serving(
    model: object, *flags: object, nodes: int = 1, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Serves `model` on a free port, on the CPU unless the flags say otherwise."""
    words = ["serve", "--model-path", model, "--device", "cpu", "--port", 0, *flags]
    if nodes > 1:
        words += ["--nnodes", nodes, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    with ExitStack() as stack:
        followers = [
            stack.enter_context(Node(*words, "--node-rank", rank, env=env))
            for rank in range(1, nodes)
        ]
        yield Server([stack.enter_context(Node(*words, env=env)), *followers])
