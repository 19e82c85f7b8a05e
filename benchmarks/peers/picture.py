"""The docs' chart: a panel of bars for each headline measure, above what each engine did after each fault."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from benchmarks import sessions
from benchmarks.peers.faults import FAULTS, Observation, Observations
from benchmarks.report import Figures, rounded

PANELS = {
    sessions.FIRST_RESULT: ("New session to first result", "ms"),
    sessions.FIRST_CHART: ("New session to first pandas chart", "ms"),
    sessions.MEMORY: ("Private memory per session, after a chart", "MB"),
    sessions.COUNTING: ("One small call, back to back", "ms"),
}
LABELS = {"stock": "stock Jupyter", "default": "kernelexec"}
OURS = "default"
INK, FAINT, ACCENT, GREY = "#1f2937", "#5b6472", "#2563eb", "#c3cad5"
KEPT, LOST, STUCK = ("#dff3e6", "#14633a"), ("#fdf0d2", "#855207"), ("#fbe3e1", "#a1271f")
LEFT, RIGHT = 0.03, 0.97


def draw(columns: Mapping[str, Figures], observations: Observations, setting: str) -> Figure:
    figure = Figure(figsize=(10, 8.2), dpi=160, facecolor="white")
    figure.text(LEFT, 0.952, "kernelexec beside other Jupyter executors", size=17, weight="bold", color=INK)
    subtitle = "Every engine is warm. Only kernelexec runs in a sandbox and takes snapshots. Shorter bars are better."
    figure.text(LEFT, 0.92, subtitle, size=10.5, color=FAINT)
    for index, (measure, (title, unit)) in enumerate(PANELS.items()):
        left, bottom = LEFT + 0.49 * (index % 2), 0.69 - 0.215 * (index // 2)
        figure.text(left, bottom + 0.16, title, size=11.5, weight="bold", color=INK)
        values = {name: figures[measure] for name, figures in columns.items()}
        _bars(figure.add_axes((left + 0.115, bottom, 0.335, 0.148)), values, unit)
    figure.text(
        LEFT, 0.415, "When a cell goes wrong: what comes back, and what is left", size=11.5, weight="bold", color=INK
    )
    _grid(figure.add_axes((LEFT + 0.115, 0.06, RIGHT - LEFT - 0.115, 0.34)), observations)
    figure.text(LEFT, 0.022, f"One run of python -m benchmarks peers. {setting}", size=8.5, color=FAINT)
    return figure


def _bars(axes: Axes, values: Mapping[str, float], unit: str) -> None:
    axes.barh(range(len(values)), list(values.values()), 0.68, color=[ACCENT if n == OURS else GREY for n in values])
    axes.set(xlim=(0, 1.34 * max(values.values())), ylim=(len(values) - 0.5, -0.5))
    axes.set_axis_off()
    for row, (name, value) in enumerate(values.items()):
        _label(axes, name, row, LABELS.get(name, name), value=None)
        _label(axes, name, row, f"{rounded(value)} {unit}", value)


def _label(axes: Axes, engine: str, row: int, text: str, value: float | None) -> None:
    """At the end of a bar, or without a value, in the margin."""
    axes.annotate(
        text,
        (value or 0, row),
        xytext=(-7 if value is None else 5, 0),
        textcoords="offset points",
        ha="right" if value is None else "left",
        va="center",
        size=10,
        color=ACCENT if engine == OURS else INK,
        weight="bold" if engine == OURS else "normal",
    )


def _grid(axes: Axes, observations: Observations) -> None:
    engines = list(next(iter(observations.values())))
    axes.set(xlim=(0, len(observations)), ylim=(len(engines) - 0.5, -1.3))
    axes.set_axis_off()
    for row, engine in enumerate(engines):
        _label(axes, engine, row, LABELS.get(engine, engine), value=None)
    for column, (fault, seen) in enumerate(observations.items()):
        middle = column + 0.49
        axes.text(middle, -0.95, fault, ha="center", size=10, color=INK)
        axes.text(middle, -0.64, f"{FAULTS[fault].timeout} s timeout", ha="center", size=8, color=FAINT)
        for row, each in enumerate(seen.values()):
            verdict, (fill, ink) = _verdict(each)
            axes.add_patch(Rectangle((column, row - 0.46), 0.98, 0.92, color=fill, linewidth=0))
            axes.text(middle, row + 0.27, verdict, ha="center", size=9.5, weight="bold", color=ink)
            axes.text(middle, row - 0.07, f"{each.seconds:.1f} s, {each.returned}", ha="center", size=8.5, color=ink)


def _verdict(seen: Observation) -> tuple[str, tuple[str, str]]:
    if seen.next_cell_failure:
        return "next cell fails", STUCK
    return ("goes on, state kept", KEPT) if seen.variables_kept else ("goes on, state lost", LOST)
