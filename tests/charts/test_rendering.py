"""A figure's picture is what Matplotlib's own tight box gives, but bounded."""

import io

import PIL.Image
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from kernelexec_kernel.libraries.matplotlib.rendering import render
from support import cases, printed


def small_figure(change):
    figure = FigureCanvasAgg(Figure(figsize=(2, 1.5))).figure
    figure.subplots().plot([1, 2], label="line")
    change(figure, figure.axes[0])
    return figure


@pytest.mark.parametrize(
    "change",
    cases(
        legend_outside=lambda figure, axes: (figure.tight_layout(), axes.legend(bbox_to_anchor=(2, 1))),
        layout_engine=lambda figure, axes: figure.set_layout_engine("constrained"),
        three_dimensions=lambda figure, axes: figure.add_subplot(122, projection="3d"),
    ),
)
def test_the_picture_is_that_of_a_tight_box(change):
    figure, expected = small_figure(change), io.BytesIO()
    small_figure(change).canvas.print_figure(expected, format="png", bbox_inches="tight")
    engine = figure.get_layout_engine()
    assert render(figure)[0]["image/png"] == expected.getvalue()
    assert figure.get_layout_engine() is engine


def test_text_far_outside_the_axes_is_cut_off_with_a_notice():
    data, metadata = render(small_figure(lambda figure, axes: axes.text(50, 2, "stray")))
    assert PIL.Image.open(io.BytesIO(data["image/png"])).width < 500
    assert "far outside" in metadata["kernelexec"]["notices"][0]


def test_a_cell_without_a_chart_leaves_nothing_to_finish(session):
    pending = "from kernelexec_kernel.workers.python import charts; len(charts.steps)"
    assert printed(session, pending) == "0"
    assert printed(session, f"import matplotlib.pyplot as plt; plt.figure(); {pending}") == "1"
    assert printed(session, pending) == "0"
