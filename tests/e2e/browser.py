"""One page in headless Chromium, driven over a pipe with the DevTools protocol."""

import base64
import json
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from cell import PATIENCE, eventually


class Page:
    def __init__(self, pipe: socket.socket) -> None:
        self._pipe = pipe
        self._unread = b""
        self._calls = 0
        self._session: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)

    def call(self, method: str, **params: object) -> Any:
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        while True:
            while b"\0" not in self._unread:
                if not (piece := self._pipe.recv(1 << 20)):
                    raise RuntimeError("Chromium has gone")
                self._unread += piece
            message, _, self._unread = self._unread.partition(b"\0")
            if (reply := json.loads(message)).get("id") == self._calls:
                return reply.get("result")

    def value(self, script: str) -> Any:
        """None if the script throws, or the page is still loading."""
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        return reply and reply["result"].get("value")

    def text(self, selector: str) -> str:
        return str(self.value(f"document.querySelector({selector!r}).innerText") or "")

    def count(self, selector: str) -> int:
        return int(self.value(f"document.querySelectorAll({selector!r}).length"))

    def wait_for(self, selector: str, text: str) -> None:
        eventually(lambda: text in self.text(selector), f"{text!r} in {selector}")

    def submit(self, field: str, text: str) -> None:
        element = f"document.querySelector({field!r})"
        self.value(f"{element}.value = {json.dumps(text)}; {element}.form.requestSubmit()")

    def screenshot(self) -> bytes:
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])


@contextmanager
def browsing(url: str, size: str = "1400,830") -> Iterator[Page]:
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not program:
        pytest.skip("Chromium is not installed")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe"]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    ours, theirs = socket.socketpair()
    ours.settimeout(PATIENCE)
    with ours, theirs, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags += [f"--user-data-dir={profile}", f"--window-size={size}"]
        # Chromium reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null', "sh", program, *flags]
        with subprocess.Popen(command, stdin=theirs.fileno(), stderr=subprocess.DEVNULL) as process:
            theirs.close()
            try:
                page = Page(ours)
                page.call("Page.navigate", url=url)
                yield page
            finally:
                process.terminate()
