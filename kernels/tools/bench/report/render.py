"""A report as a Markdown table and as an SVG plot."""

import html
import math
import re

from .results import Report, Row, Shape, fastest

GROUP_TITLES = {
    "peers": "Beside the fastest open kernel",
    "layer": "A feed-forward layer",
    "fp8-decode": "FP8 weights, few rows",
    "fp8-prefill": "FP8 row-scale, many rows",
    "fp8-library": "FP8 row-scale, against the library's best kernel",
    "fp8-block": "FP8 with 128-element blocks",
    "bf16-fp4": "BF16 by FP4 weights",
    "bf16-fp8": "BF16 by FP8 weights",
    "fp4-mx-prefill": "FP4 and MX pairs, many rows",
    "prefill": "Every pair, many rows",
    "fp4-decode": "FP4 weights, one row",
    "quantize": "Quantize",
    "quantize-torchao": "Quantize, against torchao",
    "quantize-dynamic": "Quantize with a dynamic tensor scale",
    "quantize-batch": "64 Quantize calls as a batch (time)",
    "floor": "Common shapes",
    "cdna4": "CDNA4 shapes",
    "scaling-m": "Ten times the rows (speed per operation)",
    "scaling-n": "A vocabulary's N (speed per operation)",
    "resident": "Resident size (MiB)",
}
FASTER, SLOWER = "#2a7f62", "#c0392b"


def groups(rows: list[Row]) -> dict[str, list[Row]]:
    by_title: dict[str, list[Row]] = {}
    for row in rows:
        by_title.setdefault(GROUP_TITLES.get(row["group"], row["group"]), []).append(row)
    return by_title


def plain(text: str) -> str:
    """`text` with nothing that Markdown would act on."""
    return re.sub(r"([\\`*|<>\[\]&]|(?<!\w)_)", r"\\\1", " ".join(text.split()))


def costs(row: Row, shape: Shape) -> str:
    if shape["own"] is None:
        return "failed"
    unit = 1 << 20 if row["comparison"] == "wire_size" else 1
    values = [side["cost"] / unit for side in (shape["own"], fastest(shape["peers"])) if side]
    return " / ".join(f"{value:.{1 if value < 100 else 0}f}" for value in values)


def table_line(row: Row) -> str:
    peers = [fastest(shape["peers"]) for shape in row["shapes"]]
    names = sorted({re.split(r" \(|,|(?<=OpenBLAS) ", peer["name"])[0] for peer in peers if peer})
    cells = [
        row["label"],
        ", ".join(names),
        "; ".join(costs(row, shape) for shape in row["shapes"]),
        "" if row["ratio"] is None else f"{row['ratio']:.2f}",
    ]
    return "| " + " | ".join(map(plain, cells)) + " |"


def peers_grid(rows: list[Row]) -> list[str]:
    """A line for each pair and a column for each M, with the mean ratio and the worst shape's."""
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        pair, m = row["label"].split()
        worst = min(shape["ratio"] or 0 for shape in row["shapes"])
        cells.setdefault(pair, {})[m] = f"{row['ratio']:.2f} ({worst:.2f})"
    columns = list(dict.fromkeys(m for line in cells.values() for m in line))
    lines = [["Speed over the fastest open kernel", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[plain(pair), *(line.get(m, "") for m in columns)] for pair, line in cells.items()]
    return ["| " + " | ".join(line) + " |" for line in lines]


def table(report: Report, plot_file: str) -> str:
    peers = {p["name"] for row in report["rows"] for s in row["shapes"] for p in s["peers"]}
    libraries = sorted(name for name in peers if re.search(r"\d\.\d|BLAS", name))
    lines = [
        f"### {plain(report['backend'])}: {plain(report['device'])}",
        "",
        f"Libraries: {plain('; '.join(libraries)) or 'none'}.",
        "",
        f"![Speed over the peer's]({plot_file})",
    ]
    raced = [row for row in report["rows"] if row["group"] == "peers" and row["ratio"]]
    if raced:
        lines += ["", *peers_grid(raced)]
    if others := [row for row in report["rows"] if row not in raced]:
        lines += ["", "| Row | Peer | qmm / peer for each shape, us | Ratio |", "|---|---|---|--:|"]
    for title, rows in groups(others).items():
        lines += [f"| **{plain(title)}** | | | |", *map(table_line, rows)]
    return "\n".join(lines) + "\n"


def plot(report: Report) -> str:
    """A bar for each speed, on a logarithmic scale; only the strongest peers', if it has those."""
    width, left, level, step = 790, 270, 440, 14
    speeds = [row for row in report["rows"] if not row["lower_is_better"] and row["ratio"]]
    shown = [row for row in speeds if row["group"] == "peers"] or speeds
    octaves = [math.log2(row["ratio"] or 1) for row in shown]
    per_octave = min(150 / max([1, *(-o for o in octaves)]), 290 / max([1, *octaves]))

    def text(x: float, y: int, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y}" {style}>{html.escape(words)}</text>'

    parts = [text(8, 18, f"{report['device']}: speed over the peer's", 'font-size="14"')]
    y = 32
    for title, rows in groups(shown).items():
        y += step + 6
        parts.append(text(8, y, title, 'font-weight="bold"'))
        for row in rows:
            y += step
            length = per_octave * math.log2(row["ratio"] or 1)
            parts += [
                text(left - 8, y, row["label"], 'text-anchor="end"'),
                f'<rect x="{level + min(length, 0):.0f}" y="{y - 9}" width="{abs(length):.0f}" '
                f'height="10" fill="{SLOWER if length < 0 else FASTER}"/>',
                text(level + max(length, 0) + 6, y, f"{row['ratio']:.2f}x"),
            ]
    parts += [
        f'<path d="M{level} 42V{y + 6}" stroke="black"/>',
        text(level, 38, "as fast as the peer", 'text-anchor="middle"'),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y + step}" '
        'font-family="sans-serif" font-size="11">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
