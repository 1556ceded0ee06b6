"""Print the Markdown tables of some results, or bring a page's tables and its chart up to date.

python -m benchmarks.report cuda.json vulkan.json --chart chart.svg
python -m benchmarks.report --page docs/performance.md --chart docs/performance.svg
"""

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import geometric_mean

from benchmarks.record import Json

FIGURES = Path(__file__).with_name("figures")

_ENDS = "lowest", "highest"
_AHEAD, _BEHIND = "#2a7f62", "#d1803a"
_VERDICTS = {True: "", False: ", missed", None: ", open"}
# An HTML comment that names a file in FIGURES and globs for its rows, and the table that follows.
_TABLE = re.compile(r"^(<!-- (\S+\.json)(.*) -->\n\n)(?:\|.*\n)*", re.MULTILINE)
_HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)


def table(rows: Iterable[Json], targets: bool = False) -> str:
    """Medians, with their largest distance from any run. Several cases give a geometric mean."""
    lines = [["Row", "greta", "Peers", "Ratio", "Target"], ["---"] * 5]
    for row in rows:
        cases = row["cases"]
        peers = zip(*(case["peers"] for case in cases), strict=True)
        lines.append(
            [
                f"`{row['name']}`",
                _figure([case["ours"] for case in cases], f" {cases[0]['unit']}"),
                "; ".join(f"{peer[0]['side']} {_figure(peer)}" for peer in peers),
                "" if row["ratio"] is None else f"{row['ratio']:.2f}",
                f"{row['target']:g}{_VERDICTS[row['met']]}" if row["target"] else "",
            ]
        )
    return "\n".join(f"| {' | '.join(line[: 4 + targets])} |" for line in lines)


def refreshed(page: str) -> tuple[str, list[Json]]:
    """The page with each table rebuilt from the JSON file named above it, and the runs shown."""
    runs = []

    def replacement(found: re.Match[str]) -> str:
        comment, name, globs = found.groups()
        run = json.loads((FIGURES / name).read_text("utf-8"))
        rows = _matching(run["rows"], globs.split() or ["*"])
        heading = ["", *_HEADING.findall(page, 0, found.start())][-1]
        runs.append(run | {"rows": rows, "title": heading})
        return f"{comment}{table(rows)}\n"

    return _TABLE.sub(replacement, page), runs


def _matching(rows: Sequence[Json], globs: Sequence[str]) -> list[Json]:
    """In the order of the globs, each of which must match a row."""
    found = {}
    for glob in globs:
        if not (matches := {row["name"]: row for row in rows if fnmatchcase(row["name"], glob)}):
            raise ValueError(f"no row matches {glob}")
        found |= matches
    return list(found.values())


def _figure(sides: Sequence[Json], unit: str = "") -> str:
    if any("error" in side for side in sides):
        return "(no figure)"
    rate = geometric_mean(side["median"] for side in sides)
    spread = max(abs(side[end] / side["median"] - 1) for side in sides for end in _ENDS)
    return f"{rate:,.0f}{unit} ±{spread:.0%}" if rate >= 100 else f"{rate:.3g}{unit} ±{spread:.0%}"


def _title(results: Json) -> str:
    device = results["device"]
    described = f"{device['name']}, {device['kind']}" + ", on tiny work" * results["tiny"]
    return results.get("title", described)


def draw(runs: Sequence[Json], path: Path) -> None:
    """A bar from 1 to each row's ratio, on a logarithmic axis."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullLocator

    latest: dict[str, Json] = {}  # Runs with one title share a panel.
    for run in runs:
        latest.setdefault(_title(run), {}).update({r["name"]: r for r in run["rows"] if r["ratio"]})
    panels = {title: list(rows.values()) for title, rows in latest.items() if rows}
    heights = [len(rows) + 2 for rows in panels.values()]
    figure = Figure(figsize=(10, 0.6 + 0.22 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    for (axes,), (title, rows) in zip(grid, panels.items(), strict=True):
        places = range(len(rows))
        colours = [_AHEAD if row["ratio"] >= 1 else _BEHIND for row in rows]
        axes.barh(places, [row["ratio"] - 1 for row in rows], 0.7, left=1, color=colours)
        axes.axvline(1, color="black", linewidth=0.5)
        axes.set_yticks(places, [row["name"] for row in rows], fontsize=8)
        figures = axes.secondary_yaxis("right")
        figures.set_yticks(places, [f"{row['ratio']:.2f}" for row in rows], fontsize=8)
        axes.set_ylim(len(rows), -1)
        axes.set_title(title, loc="left", fontsize=10)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(2))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.tick_params("x", labelsize=7)
    axes.set_xlabel("greta's rate over its peer's", fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "greta"}):
        figure.savefig(path, metadata={"Date": None})


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="files of `python -m benchmarks`")
    parser.add_argument("--page", type=Path, help="a Markdown page whose tables to rewrite")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args(arguments)
    try:
        runs = [json.loads(path.read_text("utf-8")) for path in options.results]
        page, shown = refreshed(options.page.read_text("utf-8")) if options.page else ("", [])
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the results: {error}")
    if not runs + shown:
        parser.error("give files of results, or a page that names some")
    for run in runs:
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        print(f"### {_title(run)}\n\nMedians, with {versions}.\n")
        print(table(run["rows"], targets=True), end="\n\n")
    if options.page:
        options.page.write_text(page, "utf-8")
    if options.chart:
        draw(runs + shown, options.chart)


if __name__ == "__main__":
    main()
