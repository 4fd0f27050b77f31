"""The status page over an invented cell of 320 ranks. Run it to redraw docs/status.png."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from browser import browsing
from cell import ROOT


def stalled_cell() -> dict[str, Any]:
    """Rank 171 has stopped, and the other 319 wait for it."""
    op = "layers.4.moe.dispatch"
    ranks = [
        {"rank": rank, "node": rank // 8, "host": f"gpu-{rank // 8:02}", "pid": 4200 + rank % 8}
        | {"phase": "ready", "step": 412, "op": op, "wait_seconds": 0}
        | {"lane": rank, "stage": 0}
        for rank in range(320)
    ]
    incident = {
        "kind": "rank_stalled",
        "ranks": [171],
        "message": f"rank 171 on gpu-21 has stopped at step 412, before {op}",
        "waits": [f"ranks 0-170, 172-319 wait in {op} of step 412 for rank 171"],
        "advice": "Look at nvidia-smi and dmesg on gpu-21.",
        "time": 0,
        "outcome": "open",
    }
    load = {"running": 18432, "waiting": 960, "used_tokens": 71, "cache_tokens": 100}
    cell = {"state": "stalled", "epoch": 1, "ranks": ranks, "incidents": [incident], "load": load}
    return cell | {"experts_touched": [256] * 58}


@contextmanager
def showing(cell: dict[str, Any]) -> Iterator[str]:
    """The address of a page that shows `cell`, which may change meanwhile."""

    def metrics() -> str:
        tokens = 1000 * time.monotonic() if cell["state"] == "ready" else 0
        return f'vllm:generation_tokens_total{{model_name="a }} b"}} {tokens}\n'

    routes = {
        "/": (ROOT / "src" / "api" / "status_page.html").read_text,
        "/cluster": lambda: json.dumps(cell),
        "/metrics": metrics,
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(routes[self.path]().encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


if __name__ == "__main__":
    with showing(stalled_cell()) as address, browsing(address, "1400,930") as page:
        page.wait_for("#figures b", "0")
        (ROOT / "docs" / "status.png").write_bytes(page.screenshot())
