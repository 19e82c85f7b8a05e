import io

import PIL.Image
import pytest

from support import cases, printed, run_ok, told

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
        plotly_browser="px.line(df, x='d', y='v', color='g').show(renderer='browser')",
        plotly_saved="f = px.pie(df, names='k', values='v'); f.write_image('a.png'); f.write_html('a.html'); f",
        plotly_only_saved="px.bar(df, x='v', y='k').write_image('a.pdf')",
        plotly_offline="import plotly.offline as o; o.init_notebook_mode(); o.iplot([go.Bar(y=df.v)])",
    ),
)
def test_a_chart_is_one_image_and_no_text(shared, code):
    result = run_ok(shared, code)
    assert (len(result.images), result.output, result.errors) == (1, "", ""), result.notices
    picture = PIL.Image.open(io.BytesIO(result.images[0].to_bytes()))
    darkest, lightest = picture.convert("L").getextrema()
    assert darkest < 128 < lightest
    assert max(picture.size) <= 2001


@pytest.mark.parametrize(
    "code",
    cases(
        left_open="plt.plot([1, 2])",
        shown="plt.plot([1, 2]); plt.show()",
        returned="plt.plot([1, 2]); plt.gcf()",
        saved="plt.plot([1, 2]); plt.savefig('captured.png'); plt.close()",
        altair=f"{ALTAIR}.show()",
        plotly="px.bar(df, y='v')",
        plotly_saved="px.bar(df, y='v').write_image('captured.png')",
    ),
)
def test_capture_holds_a_chart_until_it_is_shown(shared, code):
    assert run_ok(shared, f"%%capture held\n{code}").images == []
    assert len(run_ok(shared, "held.show()").images) == 1


def test_capture_can_leave_displays_alone(shared):
    assert len(run_ok(shared, "%%capture --no-display\nplt.plot([1, 2]);").images) == 1


def test_data_at_a_url_is_not_fetched(shared):
    result = run_ok(shared, "alt.Chart('http://data.invalid/a.csv').mark_bar().encode(x='a:Q')")
    assert not result.images
    assert "not allowed" in told(result, "display")


def test_without_the_renderer_a_chart_is_summarised(fresh):
    result = run_ok(fresh, f"import sys; sys.modules['vl_convert'] = None; import altair as alt; {ALTAIR}")
    assert not result.images
    assert "bar (x: k, y: v)" in result.output
    assert "vl-convert-python" in told(result, "display")


def test_a_session_that_has_rendered_can_undo_and_render_again(fresh):
    run_ok(fresh, f"import altair as alt; c = {ALTAIR}; c.save('a.png'); n = 1")
    run_ok(fresh, "n = 2")
    fresh.undo()
    assert printed(fresh, "n") == "1"
    assert len(run_ok(fresh, "c.save('b.png')").images) == 1
