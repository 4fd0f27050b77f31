"""A Hugging Face hub on loopback that serves one folder, and can be slow about its weights."""

import hashlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

MODEL = "acme/tiny"


class Hub(NamedTuple):
    env: dict[str, str]
    hurry: threading.Event  # Until it is set, weights come a byte at a time.


@contextmanager
def slow_hub(folder: Path, cache: Path) -> Iterator[Hub]:
    hurry = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self) -> None:
            self.send_head()

        def do_GET(self) -> None:
            content = self.send_head()
            sent = 0
            with suppress(ConnectionError):
                while self.path.endswith(".safetensors") and not hurry.is_set():
                    sent += self.wfile.write(content[sent : sent + 1])
                    time.sleep(0.05)
                self.wfile.write(content[sent:])

        def send_head(self) -> bytes:
            path = folder / self.path.rpartition("/")[2]
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        env |= {"HF_HOME": str(cache), "HF_HUB_CACHE": "", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        try:
            yield Hub(env, hurry)
        finally:
            hurry.set()
            server.shutdown()
