"""Patches the chart libraries, so that `charts/` hears whenever a chart is opened, shown or saved."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import re
import sys
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python import attribution, displays
from kernelexec_kernel.workers.python.charts import fonts, marks, photos, vector
from kernelexec_kernel.workers.python.charts.figures import IMAGE_TYPES, Figures
from kernelexec_kernel.workers.python.charts.pictures import PillowFiles, file_path
from kernelexec_kernel.workers.python.charts.rendering import is_watched, unwatched
from kernelexec_kernel.workers.python.charts.web import Bundle, WebCharts
from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.link import link

_BARE_PIXELS = ("raw", "rgba")
_LARGEST_SAVED_IMAGE = 4 * 2**20


_CONVERSION = re.compile(r"(vega|vegalite|svg)_to_\w+|javascript_bundle|get_(themes|local_tz)")


def install(shell: Any) -> None:
    figures, web = Figures(shell), WebCharts(shell)
    patching.after_import("matplotlib._pylab_helpers", partial(_adapt_registry, figures))
    patching.after_import("matplotlib.figure", partial(_adapt_figure, figures, shell))
    patching.after_import("matplotlib.pyplot", partial(_adapt_pyplot, figures))
    patching.after_import("matplotlib.backends.backend_agg", partial(_adapt_canvas, figures))
    patching.after_import("matplotlib.animation", partial(_adapt_animation, figures))
    patching.after_import("matplotlib.axes._axes", _mark_artists)
    patching.after_import("pandas.plotting._matplotlib.core", _mark_pandas_plots)
    patching.after_import("seaborn.distributions", _mark_seaborn_stacks)
    patching.after_import("seaborn.categorical", _mark_seaborn_violins)
    patching.after_import("matplotlib.font_manager", _add_fallback_fonts)
    patching.after_import("matplotlib.text", _provide_fonts)
    patching.after_import("matplotlib._text_helpers", _note_missing_glyphs)
    patching.after_import("PIL.Image", _adapt_pillow, _display_photos_upright)
    patching.after_import("PIL.ImageShow", _show_in_cell)
    patching.after_import("vl_convert", _convert_in_child)
    patching.after_import("altair", partial(_adapt_altair, web))
    patching.after_import("plotly.basedatatypes", partial(_adapt_plotly_figure, web))
    patching.after_import("plotly.io._renderers", partial(_adapt_plotly_show, web))
    patching.after_import("plotly.io._kaleido", partial(_adapt_plotly_export, web))
    patching.after_import("plotly.offline", _adapt_plotly_offline)
    logging.getLogger("matplotlib.font_manager").addFilter(lambda record: not str(record.msg).startswith("findfont"))
    logging.getLogger("matplotlib.mathtext").addFilter(_note_missing_symbol)
    displays.hooks.is_repeat, displays.hooks.on_clear = figures.is_repeat, figures.forget_published
    shell.events.register("post_execute", figures.finish_captured)
    shell.display_pub.publish = web.with_images(shell.display_pub.publish)
    shell.displayhook.write_format_data = web.with_images(shell.displayhook.write_format_data)


def _adapt_registry(figures: Figures, module: Any) -> None:
    original = module.Gcf.set_active

    def set_active(*args: Any, **options: Any) -> Any:
        figures.expect_work()
        return original(*args, **options)

    module.Gcf.set_active = staticmethod(set_active)


def _adapt_figure(figures: Figures, shell: Any, module: Any) -> None:
    original_draw = module.Figure.draw

    @functools.wraps(original_draw)
    def draw(figure: Any, *args: Any, **options: Any) -> Any:
        figures.before_draw(figure)
        return original_draw(figure, *args, **options)

    _watch_saves(figures, module.Figure, "savefig", "fname")
    module.Figure.draw = draw
    module.Figure.show = lambda figure, warn=True: figures.show(figure)
    shell.display_formatter.ipython_display_formatter.for_type(module.Figure, figures.show)


def _adapt_pyplot(figures: Figures, pyplot: Any) -> None:
    @functools.wraps(pyplot.show)
    def show(*_: Any, **__: Any) -> None:
        figures.show_open()

    original_switch = pyplot.switch_backend

    @functools.wraps(original_switch)
    def switch_backend(newbackend: Any) -> None:
        try:
            original_switch(newbackend)
        except ImportError:  # Code written for a desktop asks for a window, and wants only to see its chart.
            original_switch("agg")

    pyplot.show, pyplot.switch_backend = show, switch_backend


def _adapt_canvas(figures: Figures, module: Any) -> None:
    _watch_saves(figures, module.FigureCanvasBase, "print_figure", "filename")
    for kind in IMAGE_TYPES:
        _watch_saves(figures, module.FigureCanvasAgg, f"print_{kind}", "filename_or_obj", kind)


def _adapt_animation(figures: Figures, module: Any) -> None:
    original_save = module.Animation.save

    @functools.wraps(original_save)
    def save(animation: Any, filename: Any, *args: Any, **options: Any) -> None:
        # An animation is one chart, not one a frame.
        with unwatched():
            original_save(animation, filename, *args, **options)
        figures.after_animation(animation._fig, file_path(filename))

    module.Animation.save = save


def _watch_saves(figures: Figures, owner: type, method: str, parameter: str, only_kind: str | None = None) -> None:
    """Reports a method's saves to `figures`.

    `owner` is a figure or a canvas, and `parameter` is what its `method` calls the destination.
    """
    original = getattr(owner, method)

    @functools.wraps(original)
    def save(instance: Any, *args: Any, **options: Any) -> Any:
        if not (is_watched.get() and link.connected and attribution.in_running_cell()):
            return original(instance, *args, **options)
        figure, target = instance.figure, args[0] if args else options.get(parameter)
        changed, kind = figures.has_changed(figure), only_kind or _format(target, options)
        with unwatched():
            outcome = original(instance, *args, **options)
        if kind not in _BARE_PIXELS:
            path = _saved_path(target, kind)
            content = _read_saved(target, path) if kind in IMAGE_TYPES else None
            figures.after_save(figure, kind, path, content, changed=changed)
        return outcome

    setattr(owner, method, save)


def _format(target: Any, options: dict[str, Any]) -> str:
    suffix = os.path.splitext(os.fsdecode(target))[1][1:] if isinstance(target, (str, os.PathLike)) else ""
    return str(options.get("format") or suffix or sys.modules["matplotlib"].rcParams["savefig.format"]).lower()


def _saved_path(target: Any, kind: str) -> str | None:
    path = file_path(target)
    if not path:
        return None
    if hasattr(target, "flush"):
        target.flush()
    # Matplotlib adds the suffix to a name that has none.
    return next((each for each in (path, f"{path}.{kind}") if os.path.isfile(each)), None)


def _read_saved(target: Any, path: str | None) -> bytes | None:
    if path and os.path.getsize(path) <= _LARGEST_SAVED_IMAGE:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read()
    if isinstance(target, io.BytesIO) and target.tell() <= _LARGEST_SAVED_IMAGE:
        content = target.getvalue()
        # A buffer that was used before holds more than this picture.
        if content.count(b"\x89PNG\r\n") + content.count(b"\xff\xd8\xff") == 1 and target.tell() == len(content):
            return content
    return None


def _mark_artists(module: Any) -> None:
    patching.observe(module.Axes, "scatter", marks.note_scatter)
    patching.observe(module.Axes, "bar", marks.note_bars)
    patching.observe(module.Axes, "pie", marks.note_pie)
    patching.observe(module.Axes, "bxp", marks.note_boxes)
    patching.observe(module.Axes, "hist", marks.note_histogram)


def _mark_pandas_plots(module: Any) -> None:
    patching.observe(module.MPLPlot, "_append_legend_handles_labels", marks.note_column)
    patching.observe(module.ScatterPlot, "_make_plot", marks.note_columns)


def _mark_seaborn_stacks(module: Any) -> None:
    for method in ("plot_univariate_histogram", "plot_univariate_density"):
        patching.observe(module._DistributionPlotter, method, marks.note_distributions)


def _mark_seaborn_violins(module: Any) -> None:
    patching.observe(module._CategoricalPlotter, "plot_violins", marks.note_violins)


def _add_fallback_fonts(module: Any) -> None:
    original = module.FontManager._find_fonts_by_props

    @functools.wraps(original)
    def find_fonts(*args: Any, **options: Any) -> list[str]:
        return fonts.with_fallbacks(original(*args, **options))

    module.FontManager._find_fonts_by_props = find_fonts


def _provide_fonts(module: Any) -> None:
    patching.observe(module.Text, "_preprocess_math", fonts.provide_for_line)


def _note_missing_glyphs(module: Any) -> None:
    module.warn_on_missing_glyph = lambda codepoint, *_: fonts.note_missing(codepoint)


def _note_missing_symbol(record: logging.LogRecord) -> bool:
    is_about_glyph = "does not have a glyph" in str(record.msg)
    if is_about_glyph:
        fonts.note_missing(record.msg)
    return not is_about_glyph


def _adapt_pillow(module: Any) -> None:
    files = PillowFiles()
    patching.observe(module.Image, "save", files.note_saved)
    patching.observe(module.Image, "_repr_png_", files.note_displayed)


def _show_in_cell(module: Any) -> None:
    """Pillow would prefer any viewer that the machine has, such as `xdg-open`."""
    module.register(module.IPythonViewer, order=0)


def _display_photos_upright(module: Any) -> None:
    original = module.Image._repr_image

    @functools.wraps(original)
    def represent(image: Any, *args: Any, **options: Any) -> Any:
        return original(photos.upright(image), *args, **options)

    patching.observe(module.Image, "_new", photos.note_derived)
    patching.observe(module.Image, "transpose", photos.note_turned)
    patching.observe(module.Image, "transform", photos.note_derived)
    patching.observe(module.Image, "rotate", photos.note_rotated)
    module.Image._repr_image = represent


def _convert_in_child(module: Any) -> None:
    """Sends the cells' own calls to vl-convert, such as those of Altair's `save`, to a child process."""
    for name in filter(_CONVERSION.fullmatch, dir(module)):
        setattr(module, name, vector.stand_in(name))
    module.register_font_directory = lambda font_dir: vector.font_folders.append(os.path.abspath(font_dir))


def _adapt_altair(web: WebCharts, altair: Any) -> None:
    original_save, transformers = altair.TopLevelMixin.save, altair.data_transformers
    mime_type = f"application/vnd.vegalite.{altair.SCHEMA_VERSION.split('.')[0]}+json"

    def represent(chart: Any, *_: Any, **__: Any) -> Bundle:
        # The limit of 5,000 rows is there to keep notebook files small.
        with transformers.enable("default", max_rows=None):
            return {mime_type: chart.to_dict()}

    @functools.wraps(original_save)
    def save(chart: Any, fp: Any, *args: Any, **options: Any) -> None:
        original_save(chart, fp, *args, **options)
        if (file_path(fp) or "").lower().endswith(".png"):
            web.show_saved(represent(chart), fp)

    altair.TopLevelMixin._repr_mimebundle_, altair.TopLevelMixin.save = represent, save


def _adapt_plotly_figure(web: WebCharts, module: Any) -> None:
    module.BaseFigure._ipython_display_ = lambda figure: web.show_plotly(figure)


def _adapt_plotly_show(web: WebCharts, module: Any) -> None:
    module.show = web.show_plotly


def _adapt_plotly_export(web: WebCharts, module: Any) -> None:
    web.kaleido = module.to_image
    module.to_image, module.write_image = web.plotly_to_image, web.plotly_write_image


def _adapt_plotly_offline(module: Any) -> None:
    module.init_notebook_mode = lambda connected=False: None  # It would display megabytes of script.
