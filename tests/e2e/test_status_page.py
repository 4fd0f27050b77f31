"""The page at /, in headless Chromium."""

import urllib.request

from browser import browsing
from cell import eventually, serving
from mock_cell import showing, stalled_cell
from reference import EXACT, FOLDER


def test_the_page_needs_no_key_and_may_load_nothing():
    with serving(FOLDER / "llama", *EXACT, "--api-key", "secret") as server:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url) as reply:
            assert reply.headers["Content-Type"].startswith("text/html")
            assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
            assert b"<title>lockstep</title>" in reply.read()
        assert server.request("/cluster")[0] == 401


def test_a_real_cell_behind_a_key(small_model):
    with serving(small_model, "--api-key", "secret") as server, browsing(server.url) as page:
        page.wait_for("#state", "locked")
        page.submit("#key", "secret")
        page.wait_for("#state", "ready")
        assert page.count(".rank.ready") == 1
        assert "lane 0 · stage 0" in page.text(".rank")
        page.submit("#prompt", "What is the capital of France?")
        eventually(lambda: page.text("#reply"), "a reply")
        assert page.count("#reply .failed") == 0, page.text("#reply")
        eventually(lambda: " ms" in page.text("#figures"), "a latency")
        server.nodes[0].process.kill()
        page.wait_for("#state", "unreachable")


def test_the_cells_behind_a_router():
    cells = [
        stalled_cell() | {"url": "http://a:1", "role": "decode", "problem": None},
        {"url": "http://b:1", "role": "prefill", "state": "refused", "problem": "<img src=x>"}
        | {"ranks": [], "incidents": []},
    ]
    router = stalled_cell() | {"state": "recovering", "ranks": [], "incidents": [], "cells": cells}
    with showing(router) as address, browsing(address) as page:
        page.wait_for("#summary", "0 of 2 cells ready")
        assert page.text(".rank.culprit") == "171"
        assert "<img src=x>" in page.text("#nodes") and page.count("img") == 0


def test_an_incident_among_320_ranks():
    cell = stalled_cell()
    markup = "<img src=x onerror=alert(1)>"
    cell["ranks"][0]["host"] = cell["incidents"][0]["advice"] = markup
    with showing(cell) as address, browsing(address) as page:
        page.wait_for("#verdict", "rank 171 on gpu-21 has stopped")
        assert page.text(".rank.culprit") == "171"
        assert (page.count(".rank.culprit"), page.count(".rank.waiting")) == (1, 319)
        assert page.count("#paths path") > 0
        assert markup in page.text("#verdict") and markup in page.text("#nodes")
        assert page.count("img") == 0

        cell.update(state="ready", experts_touched=[70, 84])
        page.wait_for("#figures", "77")
        page.wait_for("#history", "rank_stalled")
        assert (page.count(".rank.ready"), page.count("#paths path")) == (320, 0)
        for rank in cell["ranks"]:
            rank["wait_seconds"] = 1 if rank["rank"] == 40 else 2
        page.wait_for("#figures", "rank 40")

        cell.update(left_out_nodes=[40, 41])
        page.wait_for("#summary", "degraded: without node 40, 41")

        cell.update(state="starting", missing_nodes=[3, 9])
        page.wait_for("#startup", "Waiting for node 3, 9")
