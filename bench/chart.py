#!/usr/bin/env python3
"""Draw the reports of `meshard-bench --json` as an SVG chart, with a panel for each.

Needs: pip install matplotlib
"""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

LINES = {"time_us": "meshard", "mpi_time_us": "MPI", "nccl_time_us": "NCCL"}
PANELS_IN_A_ROW = 3


@dataclass(frozen=True)
class Panel:
    title: str
    machine: str
    lines: dict[str, list[tuple[float, float]]]


def number(row: dict[str, Any], key: str) -> float:
    value = row[key]
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ValueError(f'"{key}" is {json.dumps(value)}, but must be a number, 0 or more')
    return float(value)


def point(row: dict[str, Any], key: str, *, as_time: bool) -> tuple[float, float]:
    time = number(row, key)
    # Where the peer works in place, so does the call of meshard that the speedup is for.
    if key == "time_us" and row.get("speedup") and row.get("mpi_time_us"):
        time = number(row, "mpi_time_us") / number(row, "speedup")
    if time == 0:
        raise ValueError(f'"{key}" is 0, which is no time')
    # A peer moves the same bytes, so its bandwidth follows from its time.
    value = time if as_time else number(row, "busbw") * number(row, "time_us") / time
    return number(row, "bytes"), value


def read_panel(path: Path, *, as_time: bool) -> Panel:
    report = json.loads(path.read_bytes())
    rows = sorted(report["results"], key=lambda row: number(row, "bytes"))
    if any(number(row, "wrong") > 0 for row in rows):
        raise ValueError("the run had wrong results, so its times mean nothing")
    rows = [row for row in rows if row["bytes"] > 0]
    if not rows:
        raise ValueError("it has no result above 0 bytes to draw")
    names = LINES | {"mpi_time_us": str(report.get("peer", "MPI"))}
    lines = {
        name: [point(row, key, as_time=as_time) for row in rows if row.get(key) is not None]
        for key, name in names.items()
    }
    dtypes = " to ".join(dict.fromkeys([report["dtype"], report["out_dtype"]]))
    machine = report["machine"]
    return Panel(
        f"{report['operation']}, {dtypes}, {report['buffers']} buffers",
        f"{machine['cpu']}; {report['device']}; ranks: {machine['ranks']}, "
        f"nodes: {machine['nodes']}",
        {name: points for name, points in lines.items() if points},
    )


def size_name(size: float, _position: int) -> str:
    power = min(max(int(math.log2(size)) // 10, 0), 4)
    return f"{size / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def printable(text: str) -> str:
    """XML has no way to hold control characters."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def draw(axes: Axes, panel: Panel, *, as_time: bool) -> None:
    for name, points in panel.lines.items():
        style = "o-" if name == "meshard" else "s--"
        axes.plot(*zip(*points, strict=True), style, label=printable(name), markersize=4)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=7))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(size_name))
    if as_time:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_ylim(bottom=0)
    axes.set_title(printable(panel.title))
    axes.set_xlabel(printable(panel.machine))
    axes.set_ylabel("time, µs" if as_time else "bus bandwidth, GB/s")
    axes.grid(alpha=0.3)
    axes.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+", metavar="REPORT")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="SVG")
    parser.add_argument("--time", action="store_true", help="draw the time, not the bandwidth")
    args = parser.parse_args()
    if args.output.suffix.lower() != ".svg":
        parser.error(f"the output's name must end in .svg, but is {args.output}")

    panels = []
    for path in args.reports:
        try:
            panels.append(read_panel(path, as_time=args.time))
        except KeyError as key:
            sys.exit(f"error: {path} is no report of meshard-bench: it lacks {key}")
        except (OSError, TypeError, ValueError) as error:
            sys.exit(f"error: cannot draw {path}: {error}")

    # Text stays text, and equal reports give equal files.
    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "", "font.size": 9}
    )
    columns = min(len(panels), PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4.4 * columns, 3.2 * rows), layout="constrained")
    for index, panel in enumerate(panels):
        draw(figure.add_subplot(rows, columns, index + 1), panel, as_time=args.time)
    try:
        figure.savefig(args.output, format="svg", metadata={"Date": None, "Creator": None})
    except OSError as error:
        sys.exit(f"error: cannot write {args.output}: {error.strerror}")


if __name__ == "__main__":
    main()
