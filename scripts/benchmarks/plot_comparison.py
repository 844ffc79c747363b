#!/usr/bin/env python3
"""Draw the throughput rows of compare_servers.py --json reports as an SVG, with a column for each report.

plot_comparison.py bf16.json int8.json > docs/images/comparison.svg
"""

from __future__ import annotations

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

ROWS = {
    "decode: decode tok/s": "Decode, one client",
    "prefill: prefill tok/s": "Prefill, 1024 tokens",
    "long: prefill tok/s": "Prefill, 4096 tokens",
    "long: decode tok/s": "Decode at 4096 tokens",
    "serve: output tok/s": "16 clients",
}
NAMES = {"llama-server": "llama.cpp", "ik-llama-server": "ik_llama.cpp", "vllm": "vLLM"}
OURS, PEER = "#0969da", "#afb8c1"
COLUMN = 420
LABEL = 110
LONGEST_BAR = 250
LINE = 17


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def column(report: dict[str, Any], left: int) -> tuple[list[str], int]:
    """Returns one report's SVG shapes, and their height. Each row has a scale of its own."""
    title = f"{report['model']}, {report['precision']}: tokens a second"
    shapes = [text(left, 24, title, 'font-size="14" font-weight="bold"')]
    y = 24
    for metric, label in ROWS.items():
        rates = {name: medians[metric] for name, medians in report["medians"].items() if metric in medians}
        y += LINE + 12
        shapes.append(text(left, y, label, 'font-weight="bold"'))
        for name, rate in rates.items():
            y += LINE
            width = LONGEST_BAR * rate / max(rates.values())
            fill = OURS if name.startswith("pypto") else PEER
            shapes += [
                text(left, y, NAMES.get(name, name)),
                f'<rect x="{left + LABEL}" y="{y - 11}" width="{width:.0f}" height="13" fill="{fill}"/>',
                text(left + LABEL + width + 5, y, f"{rate:.{int(rate < 100)}f}"),
            ]
    return shapes, y + LINE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path, metavar="JSON")
    reports = [json.loads(path.read_text()) for path in parser.parse_args().reports]
    columns = [column(report, 16 + index * COLUMN) for index, report in enumerate(reports)]
    size = f'width="{COLUMN * len(columns) + 16}" height="{max(height for _, height in columns)}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">')
    print(f'<rect {size} fill="white"/>', *(shape for shapes, _ in columns for shape in shapes), "</svg>", sep="\n")


if __name__ == "__main__":
    main()
