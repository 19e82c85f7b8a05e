"""A Plotly figure is redrawn as it is, or not at all."""

import json

import pytest

from support import cases, run_ok, told

pytestmark = [pytest.mark.slow, pytest.mark.executors("namespaces")]

BAR = "px.bar(df, x='k', y='v', color='g')"
LINE = "px.line(df, x='d', y='v')"


def redrawn(shared, code, facts):
    """Returns the value of `facts`, in which `ax` is the first axes of the redrawn figure."""
    run_ok(
        shared,
        "import json; from kernelexec_kernel.libraries.plotly import redrawing\n"
        f"with redrawing.redrawn(json.loads(({code}).to_json())) as figure:\n"
        f"    figure.draw_without_rendering(); ax = figure.axes[0]; found = json.dumps({facts}, default=float)",
    )
    return json.loads(shared.get_variable("found"))


def test_it_is_redrawn_with_its_data_and_says_so(shared):
    result = run_ok(shared, "px.line(df, x='d', y='v', color='g', title='<b>$1 to $2</b> &amp; m<sup>2</sup>')")
    chart = result.images[0].chart
    assert (chart.title, chart.series[1].label) == ("$1 to $2 & m^2", "v")
    assert chart.series[1].points == [("2024-01-02", 2), ("2024-01-04", 4)]
    assert "redrawn" in told(result, "display")


def test_each_of_plotlys_templates_is_only_styling(shared):
    code = f"import plotly.io; f = {BAR}.add_scatter(x=['a'], y=[1])\n"
    code += "for name in plotly.io.templates: f.layout.template = name; f.show()"
    assert len(run_ok(shared, code, timeout=90).images) >= 10


@pytest.mark.parametrize(
    ("code", "reason"),
    cases(
        kind=("px.histogram(df, x='v')", "histogram trace"),
        one_of_two=(f"{LINE}.add_box(y=[1, 2])", "box trace"),
        layout=(f"{BAR}.update_layout(barnorm='percent')", "layout.barnorm"),
        trace=("go.Figure(go.Scatter(y=[1, 2], x0=5, dx=10))", "scatter.dx"),
        value=(f"{LINE}.update_traces(line_shape='spline')", "scatter.line.shape"),
        later_axis=("px.bar(df, y='v', facet_col='g').update_layout(xaxis2_ticksuffix='%')", "xaxis2.ticksuffix"),
        midpoint=("px.bar(df, y='v', color='v', color_continuous_midpoint=0)", "coloraxis.cmid"),
        template=(f"{BAR}.update_layout(template={{'layout': {{'yaxis': {{'type': 'log'}}}}}})", "template.layout"),
        template_trace=(f"{BAR}.update_layout(template={{'data': {{'bar': [{{'base': 5}}]}}}})", "template.data"),
        frames=(f"{LINE}.update(frames=[{{'data': [{{'y': [9]}}]}}])", "frames"),
        label_format=("px.bar(df, y='v', text_auto='.2s')", "texttemplate"),
        shape_label=(f"{LINE}.add_hline(y=2, label={{'text': 'goal'}})", "shapes.label"),
        colour=(f"{LINE}.update_traces(line_color='hsl(0, 50%, 50%)')", "colour"),
        two_levels=("go.Figure(go.Bar(x=[list('aabb'), list('uvuv')], y=df.v))", "nested"),
        mixed_axis=(f"{LINE}.add_scatter(x=['a'], y=[1])", "mixes"),
        text_lengths=("go.Figure(go.Bar(x=['a'], y=['10']))", "not numbers"),
        note_on_log=("px.line(df, y='v', log_y=True).add_annotation(x=1, y=2, text='a')", "log axis"),
    ),
)
def test_anything_else_is_refused_in_one_line(shared, code, reason):
    result = run_ok(shared, code)
    (notice,) = result.notices
    assert not result.images
    assert reason in notice and "Matplotlib" in notice and "\n" not in notice


def test_a_refused_figure_is_summarised(shared):
    assert "labels: a, b; values: 3, 7" in run_ok(shared, "px.sunburst(df, path=['k'], values='v')").output


def test_a_refused_figure_is_not_written(shared):
    result = shared.run(f"{BAR}.update_layout(barnorm='percent').write_image('report.png')")
    assert all(word in result.error.value for word in ("barnorm", "Matplotlib", "CHANGELOG.md"))
    assert (result.files, result.images) == ([], [])


SIGNED = "px.bar(x=['a', 'a'], y=[3, -2], barmode={!r})"
BASES = "[bar.get_y() for bar in ax.patches]"
X_LABELS = "[each.get_text() for each in ax.get_xticklabels()]"


@pytest.mark.parametrize(
    ("code", "facts", "expected"),
    cases(
        stack=(SIGNED.format("stack"), BASES, [0, 3]),
        relative=(SIGNED.format("relative"), BASES, [0, 0]),
        overlay=("px.bar(x=['a', 'a'], y=[3, 2], barmode='overlay')", BASES, [0, 0]),
        order=(f"{BAR}.update_xaxes(categoryorder='total descending')", X_LABELS, ["b", "a"]),
        missing_category=("px.bar(x=['a', None], y=[1, 2])", X_LABELS, ["a"]),
        log=("px.line(x=[1, 100], y=[1, 2], log_x=True, range_x=[1, 100])", f"{X_LABELS}[1:4]", ["1", "10", "100"]),
        months=("px.line(x=['2024-01', '2024-03'], y=[1, 2])", "np.ptp(ax.lines[0].get_xdata())", 60),
        date_range=(f"{LINE}.update_xaxes(range=['2024-01-02', '2024-01-03'])", "np.ptp(ax.get_xlim())", 1),
        colour_range=("px.scatter(df, y='v', color='v', range_color=[0, 9])", "figure.axes[1].get_ylim()", [0, 9]),
        shared_colours=("px.scatter(df, y='v', color='v', facet_col='k')", "figure.axes[2].get_ylim()", [1, 4]),
        colour_map=(
            "px.pie(df, names='k', values='v', color='k', color_discrete_map={'a': 'red', 'b': 'blue'})",
            "{each.get_label(): each.get_facecolor() for each in ax.patches}",
            {"a": [1, 0, 0, 1], "b": [0, 0, 1, 1]},
        ),
        labels=("px.bar(y=[0, 0.256], text_auto='.1%')", "[each.get_text() for each in ax.texts]", ["0.0%", "25.6%"]),
    ),
)
def test_what_is_allowed_is_honoured(shared, code, facts, expected):
    assert redrawn(shared, code, facts) == expected


@pytest.mark.parametrize(
    ("plain", "change"),
    cases(
        line=(LINE, "add_hline(y=2)"),
        band=(LINE, "add_vrect(x0='2024-01-02', x1='2024-01-03', fillcolor='red')"),
        note=(BAR, "add_annotation(x='a', y=2, text='here')"),
        steps=(LINE, "update_traces(line_shape='hv')"),
        labels=("px.scatter(df, y='v')", "update_traces(mode='markers+text', text=df.k)"),
        symbols=("px.scatter(df, y='v')", "update_traces(marker_symbol='x')"),
        colours=("px.scatter(df, y='v')", "update_traces(marker_color=['red', 'blue'] * 2)"),
    ),
)
def test_what_is_added_to_a_figure_is_drawn(shared, plain, change):
    before, after = run_ok(shared, f"f = {plain}; f.show(); f.{change}").images
    assert before.data != after.data
    assert before.chart.series == after.chart.series
