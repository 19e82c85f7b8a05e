"""The allow-list for redrawing a Plotly figure: attributes that are honoured, and those that are only styling."""

from __future__ import annotations

import re
from typing import Any

DASHES = {
    "solid": "-", "dot": ":", "dash": "--", "dashdot": "-.", "longdash": (0, (9, 3)), "longdashdot": (0, (9, 2, 1, 2)),
}  # fmt: skip
STEPS = {"linear": "default", "hv": "steps-post", "vh": "steps-pre", "hvh": "steps-mid"}
SYMBOLS = {"circle": "o", "diamond": "D", "square": "s", "x": "X", "cross": "P"}
PLACEHOLDER = re.compile(r"%\{(x|y|text)(?::(,?\.\d+[f%]))?\}")
"""These formats mean the same to Python as to Plotly."""

Rules = dict[str, Any]
"""A rule is None for any value, a tuple of the values allowed, a test, or the rules for a value's own attributes."""


class UnfaithfulError(Exception):
    """A redrawn figure might mislead. The message is a clause that says why."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnfaithfulError(otherwise)


def _any(names: str) -> Rules:
    return dict.fromkeys(names.split())


def _is_single(value: Any) -> bool:
    return not isinstance(value, (list, dict))


def _is_template(value: Any) -> bool:
    return isinstance(value, str) and "%{" not in PLACEHOLDER.sub("", value)


# What `_any` lists under these names is styling, or matters only to a pointer.
_TITLE_STYLE = _any("font x y xanchor yanchor xref yref pad standoff side automargin")
_TICK_STYLE = _any("ticks tickangle tickcolor tickfont ticklen tickwidth nticks dtick tick0")
_AXIS_STYLE = {
    **_TICK_STYLE,
    **_any("automargin color showgrid gridcolor gridwidth griddash showline linecolor linewidth mirror fixedrange"),
    **_any("zeroline zerolinecolor zerolinewidth hoverformat showspikes constrain scaleanchor scaleratio visible"),
    "tickmode": ("auto", "linear"),
    "title": _TITLE_STYLE,
}
_COLOUR_BAR_STYLE = {**_TICK_STYLE, **_any("outlinewidth outlinecolor thickness len x y xanchor yanchor orientation")}
_OUTLINE = {"color": _is_single, "width": _is_single}
_PATTERN = {"shape": ("",), **_any("fillmode size solidity")}
_ERROR_STYLE = _any("color thickness width")
_ARROW_STYLE = _any("arrowcolor arrowhead arrowsize arrowwidth")
_LAYOUT_STYLE = _any("autosize margin hovermode hoverlabel dragmode clickmode modebar uniformtext font")

_TITLE = {"text": None, **_TITLE_STYLE}
_COLOURS = {
    **_any("showscale colorscale"),
    "autocolorscale": (False,),
    "colorbar": {"title": _TITLE, **_COLOUR_BAR_STYLE},
}
_MARKER = {**_COLOURS, **_any("color coloraxis cmin cmax"), "opacity": _is_single, "line": _OUTLINE}
_TRACE = {
    **_any("type name visible showlegend legendgroup uid ids meta customdata textfont"),
    **_any("hoverinfo hoverlabel hovertemplate hovertext"),
}
_POINTS = {**_TRACE, **_any("x y xaxis yaxis text opacity textposition cliponaxis"), "texttemplate": _is_template}
_SCATTER = {
    **_POINTS,
    **_any("mode orientation"),
    "connectgaps": (False,),
    "fill": ("none",),
    "fillpattern": _PATTERN,
    "line": {**_OUTLINE, "dash": tuple(DASHES), "shape": tuple(STEPS)},
    "marker": {**_MARKER, **_any("size sizemode sizeref"), "symbol": tuple(SYMBOLS)},
}
_TRACES = {
    "scatter": _SCATTER,
    "scattergl": _SCATTER,
    "bar": {
        **_POINTS,
        **_any("orientation offsetgroup textangle insidetextanchor"),
        "alignmentgroup": ("True",),
        "marker": {**_MARKER, "pattern": _PATTERN, "cornerradius": None},
    },
    "pie": {
        **_TRACE,
        **_any("labels values hole textposition insidetextorientation automargin sort direction rotation pull"),
        "domain": _any("x y"),
        "marker": {"colors": None, "line": _OUTLINE},
        "textinfo": ("percent", "label", "label+percent", "percent+label"),
    },
}
_AXIS = {
    **_AXIS_STYLE,
    **_any("domain matches overlaying side range showticklabels categoryarray"),
    "anchor": lambda value: value != "free",
    "autorange": (True, "reversed"),
    "categoryorder": (
        "trace",
        "array",
        *(f"{by} {way}scending" for by in ("category", "total") for way in ("a", "de")),
    ),
    "title": _TITLE,
    "type": ("-", "linear", "log", "date", "category"),
}
_SHAPE_STYLE = {**_any("fillcolor opacity"), "line": {**_OUTLINE, "dash": tuple(DASHES)}}
_LAYOUT = {
    **_LAYOUT_STYLE,
    **_any("width height showlegend colorway piecolorway paper_bgcolor plot_bgcolor bargap bargroupgap template"),
    "annotations": {
        **_any("text x y xref yref xanchor yanchor textangle showarrow ax ay font bgcolor"),
        **_any("align bordercolor borderpad borderwidth xshift yshift name"),
        **_ARROW_STYLE,
    },
    "barmode": ("group", "stack", "relative", "overlay"),
    "coloraxis": {**_COLOURS, **_any("cmin cmax")},
    "legend": {
        **_any(
            "x y xanchor yanchor orientation font bgcolor bordercolor borderwidth itemsizing tracegroupgap traceorder"
        ),
        "title": _TITLE,
    },
    "shapes": {**_SHAPE_STYLE, **_any("x0 x1 y0 y1 xref yref layer name"), "type": ("line", "rect")},
    "title": _TITLE,
    "xaxis": _AXIS,
    "yaxis": _AXIS,
}

# A template can set whatever a figure can, and may set only its look.
_THEME = {
    **_LAYOUT_STYLE,
    **_any("colorway colorscale paper_bgcolor plot_bgcolor showlegend autotypenumbers"),
    **_any("polar ternary scene geo map mapbox sliderdefaults updatemenudefaults"),
    "annotationdefaults": _ARROW_STYLE,
    "coloraxis": {"colorbar": _COLOUR_BAR_STYLE},
    "legend": {**_LAYOUT["legend"], "title": _TITLE_STYLE},
    "shapedefaults": _SHAPE_STYLE,
    "title": _TITLE_STYLE,
    "xaxis": _AXIS_STYLE,
    "yaxis": _AXIS_STYLE,
}
_TRACE_THEME = {
    **_any("type automargin"),
    "error_x": _ERROR_STYLE,
    "error_y": _ERROR_STYLE,
    "fillpattern": _PATTERN,
    "line": _any("width"),
    "marker": {"size": _is_single, "line": _OUTLINE, "pattern": _PATTERN, "colorbar": _COLOUR_BAR_STYLE},
}


def type_of(trace: dict[str, Any]) -> str:
    return str(trace.get("type", "scatter"))


def check(spec: dict[str, Any]) -> None:
    """Raises `UnfaithfulError` for the first attribute that is not listed."""
    template = spec.get("layout", {}).get("template", {})
    for trace in spec["data"]:
        kind = type_of(trace)
        require(kind in _TRACES, f"it has a {kind:.40} trace")
        _check(trace, _TRACES[kind], kind)
        _check(template.get("data", {}).get(kind), _TRACE_THEME, f"template.data.{kind}")
    _check(spec, {**_any("data config"), "layout": _LAYOUT}, "")
    _check(template.get("layout"), _THEME, "template.layout")


def _check(value: Any, rule: Any, path: str) -> None:
    if rule is None or value in (None, {}, []):
        return
    if isinstance(rule, dict) and isinstance(value, list):
        for each in value:
            _check(each, rule, path)
    elif isinstance(rule, dict) and isinstance(value, dict):
        for name, each in value.items():
            _check(each, rule.get(re.sub(r"(?<=axis)\d+$", "", name), ()), f"{path}.{name}".lstrip("."))
    else:
        require(rule(value) if callable(rule) else isinstance(rule, tuple) and value in rule, f"it sets {path:.80}")
