"""Tables, charts and paragraphs, for a terminal, Markdown or one HTML file."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from typing import Any

import rich.box
import rich.table
from rich.console import Console

from gateway.lab.extra import need

Cell = str | int | float | None

_COLOURS = ("#0f62fe", "#8d8d8d", "#009d9a", "#ff832b", "#8a3ffc", "#d02670", "#b28600", "#002d9c")
_STYLE = {
    "font.size": 10,
    "text.color": "#161616",
    "text.parse_math": False,  # a dollar sign in a name is not a formula
    "axes.edgecolor": "#c6c6c6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "xtick.color": "#525252",
    "ytick.color": "#161616",
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays text, so any script can be shown
    "svg.hashsalt": "report",  # the same chart gives the same bytes
}
_WIDTH_IN = 8.5


def show(cell: Cell) -> str:
    """Three significant digits, and never an exponent."""
    if cell is None or (isinstance(cell, float) and not math.isfinite(cell)):
        return "-"
    if isinstance(cell, str):
        return cell
    if isinstance(cell, int) or cell == 0:
        return f"{cell:,.0f}"
    return f"{cell:,.{max(0, 2 - math.floor(math.log10(abs(cell))))}f}"


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str | None = None

    @property
    def numeric(self) -> list[bool]:
        """Which columns are set flush right."""
        return [
            not any(isinstance(row[index], str) for row in self.rows)
            for index in range(len(self.columns))
        ]

    def markdown(self) -> str:
        rule = ["---:" if numeric else "---" for numeric in self.numeric]
        lines = [
            "| " + " | ".join(" ".join(show(cell).split()).replace("|", r"\|") for cell in row)
            for row in (self.columns, rule, *self.rows)
        ]
        grid = "\n".join(f"{line} |" for line in lines)
        return "\n\n".join(filter(None, (f"## {self.title}", grid, self.note)))

    def print(self, console: Console) -> None:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for column, numeric in zip(self.columns, self.numeric, strict=True):
            grid.add_column(column, justify="right" if numeric else "left", overflow="fold")
        for row in self.rows:
            grid.add_row(*map(show, row))
        console.print(self.title, style="bold")
        console.print(grid)
        if self.note:
            console.print(self.note, style="dim")


@dataclass(frozen=True)
class BarChart:
    """One horizontal bar for each series in each group."""

    title: str
    groups: list[str]
    series: dict[str, list[float]]
    axis_label: str
    log: bool = False

    def svg(self) -> str:
        thickness = 0.8 / max(1, len(self.series))
        height_in = 1.4 + len(self.groups) * (0.14 + 0.22 * len(self.series))
        with _axes(self.title, height_in) as axes:
            for index, (name, values) in enumerate(self.series.items()):
                places = [group - 0.4 + thickness * (index + 0.5) for group in range(len(values))]
                bars = axes.barh(places, values, thickness * 0.9, label=name)
                axes.bar_label(bars, [show(value) for value in values], padding=4, fontsize=9)
            axes.set_yticks(range(len(self.groups)), [textwrap.fill(g, 36) for g in self.groups])
            axes.tick_params(axis="y", length=0)
            axes.invert_yaxis()
            if self.log:
                self._use_log_scale(axes)
            axes.margins(x=0.1, y=0.02)
            axes.set_xlabel(self.axis_label)
            axes.grid(axis="x")
            return _finish(axes, list(self.series))

    def _use_log_scale(self, axes: Any) -> None:
        positive = [value for values in self.series.values() for value in values if value > 0]
        if positive:
            axes.set_xscale("log")
            # Start below the least value, or its bar would have no length.
            axes.set_xlim(10 ** math.floor(math.log10(min(positive) / 1.5)), max(positive) * 2)
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:,g}")
            axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    y_label: str
    series: dict[str, list[tuple[float, float]]]

    def svg(self) -> str:
        with _axes(self.title, height_in=3.9) as axes:
            for name, points in self.series.items():
                across, up = [x for x, _ in points], [y for _, y in points]
                axes.plot(across, up, label=name, marker="o" if len(points) < 30 else "", ms=4)
            axes.set(xlabel=self.x_label, ylabel=self.y_label)
            axes.set_ylim(bottom=min(0, axes.dataLim.ymin))
            axes.grid()
            return _finish(axes, list(self.series))


Part = Table | BarChart | LineChart | str


@dataclass(frozen=True)
class Report:
    """A string among the parts is a paragraph. Charts are drawn in HTML only."""

    title: str
    parts: Sequence[Part]

    def print(self) -> None:
        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = max(console.width, 140)
        console.print(self.title, style="bold underline")
        for part in self.parts:
            if isinstance(part, Table):
                console.line()
                part.print(console)
            elif isinstance(part, str):
                console.print(f"\n{part}")

    def markdown(self) -> str:
        kept = [part for part in self.parts if isinstance(part, Table | str)]
        blocks = [part if isinstance(part, str) else part.markdown() for part in kept]
        return "\n\n".join([f"# {self.title}", *blocks]) + "\n"

    def html(self) -> str:
        environment = need("jinja2").Environment(autoescape=True, trim_blocks=True)
        environment.filters |= {"show": show, "data_url": _data_url}
        source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
        return str(environment.from_string(source).render(report=self))


@contextmanager
def _axes(title: str, height_in: float) -> Iterator[Any]:
    with need("matplotlib").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the reader's fonts draw the text, not ours
        figure = need("matplotlib.figure").Figure((_WIDTH_IN, height_in), layout="constrained")
        figure.suptitle(title, x=0.01, ha="left", fontsize=12, fontweight="bold")
        axes = figure.subplots()
        axes.set_prop_cycle(color=_COLOURS)
        yield axes


def _finish(axes: Any, names: list[str]) -> str:
    if len(names) > 1:
        columns = max(1, 80 // (max(map(len, names)) + 6))
        axes.figure.legend(loc="outside lower center", ncols=columns)
    drawing = io.StringIO()
    axes.figure.savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    return drawing.getvalue()


def _data_url(svg: str) -> str:
    """As an image, a chart's ids and styles cannot clash with another's."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
