"""Draws the report of `lockstep bench --json` as bars, each decode beside its ceiling.

Usage: lockstep bench MODEL --json | python bench/chart.py > docs/performance.svg
"""

import json
import sys
from html import escape

LEFT, WIDTH, TOP, ROW = 130, 440, 34, 34


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def bar(y: int, width: float, colour: str) -> str:
    return f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="24" fill="{colour}"/>'


def main() -> None:
    report = json.load(sys.stdin)
    decodes = [result for result in report["results"] if result["kind"] == "decode"]
    height = TOP + ROW * len(decodes)
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" '
        'font-family="sans-serif" font-size="14">\n<rect width="100%" height="100%" fill="white"/>'
    )
    print(text(10, 20, f"Decoding on {report['device']}: tokens a second, and the ceiling"))
    for row, result in enumerate(decodes):
        y = TOP + row * ROW
        speed, ceiling = result["tokens_per_second"], result["ceiling_tokens_per_second"]
        reached = WIDTH * speed / ceiling
        print(text(10, y + 17, f"Batch {result['batch_size']}"))
        print(bar(y, WIDTH, "#dde3ea") + bar(y, reached, "#1f6feb"))
        label = f"{speed:,.0f} ({speed / ceiling:.0%})"
        print(text(LEFT + reached - 8, y + 17, label, 'fill="white" text-anchor="end"'))
        print(text(LEFT + WIDTH + 8, y + 17, f"{ceiling:,.0f}"))
    print("</svg>")


if __name__ == "__main__":
    main()
