"""Turns race.py's results into a chart of the ratios, or into a table of the times.

Usage: python3 bench/race/report.py svg|table < race.jsonl
"""

import json
import math
import sys
from html import escape
from typing import Any

from loads import LOADS

Results = dict[tuple[str, str, str], Any]  # By shape, load and engine.

LABELS, PANEL, TOP, ROW = 90, 200, 76, 24
PARITY = 44  # From a panel's left edge.
DOUBLING = 62  # The length of a bar for twice the speed.


def ratio(results: Results, shape: str, load: str) -> float:
    """Of each engine's best run."""
    peer, own = (min(results[shape, load, engine]["seconds"]) for engine in ("vllm", "lockstep"))
    return float(peer / own)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def panel(results: Results, shape: str, left: int) -> list[str]:
    parity = left + PARITY
    parts = [text(parity, TOP - 12, shape, 'font-weight="bold"')]
    for row, load in enumerate(LOADS):
        speed = ratio(results, shape, load)
        y, length = TOP + row * ROW, DOUBLING * math.log2(speed)
        colour = "#1f6feb" if speed >= 1 else "#cf222e"
        place = f'x="{parity + min(length, 0):.1f}" y="{y}" width="{abs(length):.1f}"'
        parts.append(f'<rect {place} height="{ROW - 6}" fill="{colour}"/>')
        parts.append(text(parity + max(length, 0) + 5, y + 14, f"{speed:.2f}×"))
    return [*parts, f'<path d="M{parity} {TOP - 4}v{len(LOADS) * ROW + 2}" stroke="#57606a"/>']


def svg(results: Results, shapes: list[str]) -> list[str]:
    peer = results[shapes[0], next(iter(LOADS)), "vllm"]
    width, height = LABELS + PANEL * len(shapes), TOP + ROW * len(LOADS) + 8
    title = f"lockstep's speed over that of vLLM {peer['version']}, on one {peer['gpu']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(10, 20, title, 'font-size="15"'),
        text(10, 38, "The line is a tie, and bars are logarithmic.", 'fill="#57606a"'),
    ]
    parts += [text(10, TOP + row * ROW + 14, load) for row, load in enumerate(LOADS)]
    for column, shape in enumerate(shapes):
        parts += panel(results, shape, LABELS + column * PANEL)
    return [*parts, "</svg>"]


def best_and_spread(seconds: list[float]) -> str:
    return f"{min(seconds):#.3g} (+{max(seconds) / min(seconds) - 1:.0%})"


def table(results: Results, shapes: list[str]) -> list[str]:
    rows = [["Shape", "", *LOADS], ["---"] * (2 + len(LOADS))]
    for shape in shapes:
        for first, engine, name in ((f"`{shape}`", "lockstep", "lockstep"), ("", "vllm", "vLLM")):
            times = [best_and_spread(results[shape, load, engine]["seconds"]) for load in LOADS]
            rows.append([first, name, *times])
    return [f"| {' | '.join(row)} |" for row in rows]


def main(form: str) -> None:
    lines = [json.loads(line) for line in sys.stdin if line.strip()]
    results = {(line["shape"], line["load"], line["engine"]): line for line in lines}
    shapes = list(dict.fromkeys(line["shape"] for line in lines))
    print("\n".join({"svg": svg, "table": table}[form](results, shapes)))


if __name__ == "__main__":
    main(*sys.argv[1:])
