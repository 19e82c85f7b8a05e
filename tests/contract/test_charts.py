import io

import PIL.Image
import pytest

from support import cases, run_ok

PRELUDE = """
import io, matplotlib, matplotlib.pyplot as plt, pandas as pd, PIL.Image
from IPython.display import Image, clear_output
from matplotlib.animation import FuncAnimation
def draw(top=2):
    figure = plt.figure(figsize=(2, 1.5)); plt.plot([1, top]); return figure
"""

pytestmark = pytest.mark.whole_on("namespaces")  # The worker does the drawing.


@pytest.fixture
def charts(session):
    run_ok(session, PRELUDE)
    return lambda code: run_ok(session, code).images


@pytest.mark.parametrize(
    "code",
    cases(
        left_open="draw();",
        returned="draw()",
        shown_twice="f = draw(); f.show(); plt.show(); f",
        displayed="display(draw())",
        pandas="pd.Series([1, 2]).plot.bar()",
        agg="matplotlib.use('Agg'); draw(); plt.show()",
        without_pyplot="f = matplotlib.figure.Figure(); f.subplots().plot([1]); f.savefig('a.png')",
        saved_and_closed="draw(); plt.savefig('a.png'); plt.close()",
        saved_and_shown="draw(); plt.savefig('a.png', dpi=50, bbox_inches='tight'); plt.show()",
        saved_then_blank="draw(); plt.show(); plt.savefig('a.png')",
        saved_and_cleared="draw(); plt.savefig('a.png'); plt.clf()",
        many_formats="draw()\nfor kind in 'png', 'jpg', 'svg', 'pdf': plt.savefig(f'a.{kind}')",
        only_pdf="draw().savefig('a.pdf'); plt.close()",
        in_memory="draw().savefig(io.BytesIO()); plt.close()",
        touched_up="draw().savefig('a.png'); plt.title('Late'); plt.tight_layout(); plt.show()",
        touched_up_and_saved="draw().savefig('a.png'); plt.title('Late'); plt.savefig('a.png')",
        saved_and_moved="draw().savefig('a.png'); import os; os.rename('a.png', 'b.png')",
        buffer_to_file="b = io.BytesIO(); draw().savefig(b); open('a.png', 'wb').write(b.getvalue())",
        canvas="draw().canvas.print_figure('a.png')",
        canvas_png="draw().canvas.print_png('a.png')",
        via_ipython="draw().savefig('a.png'); Image('a.png')",
        via_ipython_after_show="draw().savefig('a.png'); plt.show(); Image('a.png')",
        via_pil="draw().savefig('a.png'); plt.close(); PIL.Image.open('a.png')",
        via_pil_show="draw().savefig('a.jpg'); PIL.Image.open('a.jpg').show()",
        via_pil_buffer="b = io.BytesIO(); draw().savefig(b); display(PIL.Image.open(b))",
        pil_saved_and_shown="p = PIL.Image.new('RGB', (9, 9)); p.putpixel((1, 1), 255); p.save('a.jpg'); p",
        animated="for n in range(3): draw(n).savefig('a.png'); plt.close(); clear_output(); display(Image('a.png'))",
        desktop="matplotlib.use('TkAgg'); draw(); plt.show()",
        gif="FuncAnimation(draw(), plt.title, 3).save('a.gif', writer='pillow')",
        html_animation="FuncAnimation(draw(), plt.title, 3).to_jshtml();",
        imsave="plt.imsave('a.png', [[0, 1], [1, 0]])",
    ),
)
def test_one_chart_is_one_image(charts, code):
    (image,) = charts(code)
    decoded = PIL.Image.open(io.BytesIO(image.to_bytes()))
    assert (decoded.size, decoded.get_format_mimetype()) == ((image.width, image.height), image.mime_type)
    assert len(decoded.getcolors(10**6)) > 1
    assert charts("pass") == []


@pytest.mark.parametrize(
    "code",
    cases(
        left_open="for n in range(3): draw(n)",
        shown="for n in range(3): draw(n); plt.show()",
        one_file="for n in range(3): draw(n).savefig('a.png'); plt.close()",
        one_figure="for n in range(3): plt.plot([1, n]); plt.savefig(f'{n}.png'); plt.clf()",
        one_axes="ax = draw().gca()\nfor n in range(3): ax.clear(); ax.plot([1, n]); plt.savefig(f'{n}.png')",
        new_data="(l,) = draw().gca().lines\nfor n in range(3): l.set_ydata([1, n]); plt.savefig(f'{n}.png')",
        shown_later="for n in range(3): draw(n).savefig(f'{n}.png')\nfor n in range(3): display(Image(f'{n}.png'))",
    ),
)
def test_three_charts_are_three_images(charts, code):
    images = charts(code)
    assert len(images) == len({image.data for image in images}) == 3


def test_a_blank_figure_is_no_image(charts):
    assert charts("plt.figure(); plt.show()") == []


def test_a_later_cell_can_show_a_chart_again(charts):
    charts("f = draw(); f.savefig('a.png')")
    assert [len(charts(code)) for code in ("f", "Image('a.png')", "PIL.Image.open('a.png')")] == [1, 1, 1]


def test_a_failed_cell_returns_its_chart(session):
    result = session.run(PRELUDE + "draw(); 1 / 0")
    assert (result.error.name, len(result.images)) == ("ZeroDivisionError", 1)


def test_a_chart_that_cannot_be_drawn_fails_only_its_cell_and_costs_no_other(session):
    result = session.run(PRELUDE + "draw(); plt.title('$x^^$'); draw();")
    assert (result.error.name, len(result.images)) == ("ValueError", 1)
    run_ok(session, "pass")
