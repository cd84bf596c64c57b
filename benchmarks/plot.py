"""Draws the rates that the benchmarks printed: `python -m benchmarks.plot IMAGE < OUTPUT`."""

import re
import sys

from matplotlib.figure import Figure

_RATE = re.compile(r"(.+?) +([\d,.]+) \(([\d,.]+) to ([\d,.]+)\) (rows/s|GB/s)$")
_TITLES = {"rows/s": "Harvest", "GB/s": "Wire"}
_PEERS = ("SAELens", "whole models", "cut models", "the matmul rate", "plain TCP")


def draw(text: str) -> Figure:
    parts = [part for part in text.split("\n## ") if part.startswith(("harvest:", "wire:"))]
    lines = "\n".join(parts).splitlines()
    rates = [match.groups() for line in lines if (match := _RATE.match(line)) and "eight" not in line]
    panels = {unit: rows for unit in _TITLES if (rows := [rate[:4] for rate in rates if rate[4] == unit])}
    figure = Figure((9, 0.33 * len(rates) + 1.8), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=[len(rows) for rows in panels.values()])
    for axes, (unit, rows) in zip(grid[:, 0], panels.items(), strict=True):
        for name, *texts in reversed(rows):
            median, least, greatest = (float(text.replace(",", "")) for text in texts)
            colour = "0.7" if name.startswith(_PEERS) else "tab:blue"
            axes.barh(name, median, xerr=[[median - least], [greatest - median]], color=colour, ecolor="0.3")
            axes.annotate(texts[0], (greatest, name), xytext=(5, 0), textcoords="offset points", va="center")
        axes.set(title=_TITLES[unit], xlabel=f"{unit}: median, least and greatest", xmargin=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    draw(sys.stdin.read()).savefig(sys.argv[1], dpi=100)
