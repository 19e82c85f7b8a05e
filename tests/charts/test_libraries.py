import io

import PIL.Image
import pytest

from support import cases, printed, run_ok

pytestmark = pytest.mark.slow

ALTAIR = "alt.Chart(df, title='Sales').mark_bar().encode(x='k', y='v')"


def svg(attributes="", size='width="90" height="40"'):
    return f"""SVG('<svg {size}><text x="5" y="30" {attributes}>hello</text></svg>')"""


@pytest.mark.parametrize(
    "code",
    cases(
        seaborn="sns.relplot(df, x='v', y='v', col='g');",
        altair=ALTAIR,
        altair_saved_and_shown=f"c = {ALTAIR}; c.save('a.png'); c.show()",
        altair_many_rows="alt.Chart(pd.DataFrame({'v': range(6000)})).mark_bar().encode(y='mean(v)')",
        svg=svg(),
        svg_missing_font=svg('font-family="Absent"'),
        svg_missing_font_in_style=svg('style="font-family:Absent"'),
        svg_huge=svg(size='width="9000" height="4000" viewBox="0 0 90 40"'),
        svg_of_a_saved_figure="plt.plot([1, 2]); plt.savefig('a.svg'); SVG('a.svg')",
        plotly_value="px.scatter(df, x='v', y='v', color='v', size='v', facet_col='g')",
        plotly_browser="px.area(df, x='d', y='v', color='g').show(renderer='browser')",
        plotly_saved="f = px.pie(df, names='k', values='v'); f.write_image('a.png'); f.write_html('a.html'); f",
        plotly_only_saved="px.box(df, x='v', y='k').write_image('a.pdf')",
        plotly_heatmap="px.imshow([[1, 2], [3, 4]], text_auto=True)",
        plotly_offline="import plotly.offline as o; o.init_notebook_mode(); o.iplot([go.Histogram(x=df.k)])",
    ),
)
def test_a_chart_is_one_image_and_no_text(shared, code):
    result = run_ok(shared, code)
    assert (len(result.images), result.output, result.errors) == (1, "", ""), result.notices
    picture = PIL.Image.open(io.BytesIO(result.images[0].to_bytes()))
    darkest, lightest = picture.convert("L").getextrema()
    assert darkest < 128 < lightest
    assert max(picture.size) <= 2001


def test_plotly_is_redrawn_with_its_data_and_says_so(shared):
    result = run_ok(shared, "px.line(df, x='d', y='v', color='g', title='<b>$1 to $2</b>')")
    chart = result.images[0].chart
    assert (chart.title, chart.series[1].label) == ("$1 to $2", "v")
    assert chart.series[1].points == [("2024-01-02", 2), ("2024-01-04", 4)]
    assert "redrawn" in result.notices[0]


@pytest.mark.parametrize(
    ("plain", "change"),
    cases(
        line=("px.line(df, x='d', y='v')", "add_hline(y=2)"),
        band=("px.line(df, x='d', y='v')", "add_vrect(x0='2024-01-02', x1='2024-01-03', fillcolor='red')"),
        note=("px.bar(df, x='k', y='v')", "add_annotation(x='a', y=2, text='here')"),
        fill=("px.line(df, x='d', y='v', color='g')", "update_traces(fill='tonexty')"),
        steps=("px.line(df, y='v')", "update_traces(line_shape='hv')"),
        labels=("px.scatter(df, y='v')", "update_traces(mode='markers+text', text=df.k)"),
        errors=("px.bar(df, y='v')", "update_traces(error_y={'array': df.v})"),
        colours=("px.scatter(df, y='v')", "update_traces(marker_color=['red', 'blue'] * 2)"),
        violin=("px.violin(df, x='k', y='v')", "update_traces(marker_color='red')"),
    ),
)
def test_what_is_added_to_a_plotly_figure_is_drawn(shared, plain, change):
    before, after = run_ok(shared, f"f = {plain}; f.show(); f.{change}").images
    assert before.data != after.data
    assert len(before.chart.series) == len(after.chart.series)


def test_plotly_bars_keep_their_order_and_their_base(shared):
    ordered, timeline = run_ok(
        shared,
        "px.bar(df, x='k', y='v').update_xaxes(categoryorder='total descending').show()\n"
        "px.timeline(df.assign(end=df.d + pd.Timedelta(days=2)), x_start='d', x_end='end', y='k')",
    ).images
    assert ordered.chart.x_axis.tick_labels == ["b", "a"]
    assert (timeline.chart.x_axis.ticks[0], timeline.chart.bars[0].value) == ("2024-01-01", 2)


def test_a_trace_that_cannot_be_redrawn_is_summarised(shared):
    result = run_ok(shared, "px.sunburst(df, path=['k'], values='v')")
    assert not result.images
    assert "labels: a, b; values: 3, 7" in result.output
    assert "pip install kaleido" in result.notices[0]


def test_data_at_a_url_is_not_fetched(shared):
    result = run_ok(shared, "alt.Chart('http://data.invalid/a.csv').mark_bar().encode(x='a:Q')")
    assert not result.images
    assert "not allowed" in result.notices[0]


def test_without_the_renderer_a_chart_is_summarised(fresh):
    result = run_ok(fresh, f"import sys; sys.modules['vl_convert'] = None; import altair as alt; {ALTAIR}")
    assert not result.images
    assert "bar (x: k, y: v)" in result.output
    assert "pip install vl-convert-python" in result.notices[0]


def test_a_session_that_has_rendered_can_undo_and_render_again(fresh):
    run_ok(fresh, f"import altair as alt; c = {ALTAIR}; c.save('a.png'); n = 1")
    run_ok(fresh, "n = 2")
    fresh.undo()
    assert printed(fresh, "n") == "1"
    assert len(run_ok(fresh, "c.save('b.png')").images) == 1
