import pytest

from support import cases, picture, run_ok

pytestmark = [pytest.mark.slow, pytest.mark.executors("namespaces")]

GROUPED = [("a", "u", 1), ("b", "u", 3), ("a", "v", 2), ("b", "v", 4)]
WIDE = "df.pivot(index='k', columns='g', values='v')"


@pytest.fixture
def chart(shared):
    def draw(code):
        result = run_ok(shared, code)
        (image,) = result.images
        assert result.errors == ""
        return image.chart

    return draw


def test_a_line_has_its_labels_ticks_and_gaps(chart):
    line = chart(
        "plt.semilogy([1, np.nan, 100], label='up'); plt.axhline(5); plt.xticks([0, 2])\n"
        "plt.gca().set(title='Growth', xlabel='Time (s)')"
    )
    assert [(each.label, each.points) for each in line.series] == [("up", [(0, 1), (1, None), (2, 100)])]
    assert (line.x_axis.unit, line.x_axis.ticks, line.x_axis.tick_labels) == ("s", [0, 2], ["0", "2"])
    assert line.summary() == (
        'line chart "Growth"; x: Time (s); y: unlabelled (log scale)\n  up (3 points): 0: 1, 1: missing, 2: 100'
    )


@pytest.mark.parametrize(
    ("code", "scale", "first"),
    cases(
        dates=("plt.plot(df.d, df.v)", "datetime", ["2024-01-01", "2024-01-02"]),
        pandas_days=("df.plot(x='d', y='v')", "datetime", ["2024-01-01", "2024-01-02"]),
        pandas_months=(
            "pd.Series([1, 2], pd.period_range('2024-01', periods=2, freq='M')).plot()",
            "datetime",
            ["2024-01", "2024-02"],
        ),
        pandas_business_days=(
            "pd.Series(range(9), pd.bdate_range('2024-01-05', periods=9)).plot()",
            "datetime",
            ["2024-01-05", "2024-01-08"],
        ),
        categories=("plt.scatter(df.g, df.v)", "categorical", ["u", "v"]),
        pandas_text=("pd.Series(range(26), [chr(97 + n) for n in range(26)]).plot()", "categorical", ["a", "b"]),
    ),
)
def test_positions_are_dates_and_categories(chart, code, scale, first):
    found = chart(code)
    assert (found.x_axis.scale, found.series[0].x[:2]) == (scale, first)


@pytest.mark.parametrize(
    "code",
    cases(
        grouped=f"{WIDE}.plot.bar()",
        stacked_horizontal=f"{WIDE}.plot.barh(stacked=True)",
        seaborn="sns.barplot(pd.concat([df, df], ignore_index=True), x='k', y='v', hue='g')",
        plotly="px.bar(df, x='k', y='v', color='g', barmode='group')",
    ),
)
def test_bars(chart, code):
    found = chart(code)
    assert [(bar.label, bar.group, bar.value) for bar in found.bars] == GROUPED
    assert (found.type, found.series, found.horizontal) == ("bar", [], "barh" in code)


@pytest.mark.parametrize(
    "code", ["plt.hist(v, 3, rwidth=0.5)", "plt.hist(v, 3, histtype='step')", "sns.histplot(v, bins=3)"]
)
def test_histograms(chart, code):
    found = chart(f"v = [0, 0, 1, 3]; {code}")
    assert found.type == "histogram"
    assert [(bar.start, bar.end, bar.value) for bar in found.bars] == [(0, 1, 2), (1, 2, 1), (2, 3, 1)]


WEEKS = "pd.Series([1, 9, 3], pd.date_range('2024-01-07', periods=3, freq='W'))"
TOKYO = "df.assign(d=df.d.dt.tz_localize('Asia/Tokyo'))[:1]"


@pytest.mark.parametrize(
    ("code", "contents"),
    cases(
        weeks_on_a_twin=(f"s = {WEEKS}; s.plot().twinx().plot(s.index[:1], [7])", "(1 points): 2024-01-07: 7"),
        zone=(f"{TOKYO}.plot.scatter('d', 'v')", "2024-01-01T00:00:00+09:00: 1"),
        touching_days=("plt.bar(df.d, df.v, width=1)", "bars: 2024-01-01: 1,"),
        durations=("pd.Series([1, 2], pd.to_timedelta([1, 2], 'h')).plot()", "0 days 01:00:00: 1"),
        changed_later=("df.v.plot.area().lines[0].set_ydata([5, 6, 7, 8])", "0: 5, 1: 6"),
        missing_bar=("pd.Series([1, None, 3], [5, 6, 7]).plot.bar().set_xticks([0])", "5: 1, 6: missing, 7: 3"),
        masked=("plt.plot([1, 2], np.ma.array([1, 2], mask=[0, 1]))", "1: 1, 2: missing"),
        edges=("plt.bar([1, 3], [5, 12345.67], align='edge')", "1: 5, 3: 12345.67"),
        one_label=("plt.bar([0.1, 0.2], [1, 2], 0.05); plt.xticks([0.1], ['low'])", "low: 1, 0.2: 2"),
        rounded_ticks=(
            "plt.plot([1500]); plt.yticks([1500]); plt.gca().yaxis.set_major_formatter(lambda *_: '2k')",
            "0: 1500",
        ),
        jitter=("sns.stripplot(df, x='k', y='v')", "a: 1, a: 2"),
        two_bins=("sns.histplot(df, x='v', bins=2)", "1 to 2.5: 2, 2.5 to 4: 2"),
        same_colour=("plt.plot([1], 'r', label='a'); plt.plot([2], 'r'); plt.legend()", "line (1 points): 0: 2"),
        plotly_years=("px.bar(df.assign(y=2020)[:2], x='y', y='v', color='g', barmode='group')", "v: 2020: 2"),
    ),
)
def test_values_are_those_that_were_given(chart, code, contents):
    assert contents in chart(code).summary()


@pytest.mark.parametrize(
    "code",
    cases(
        large_integers="plt.plot([2**53 + 1]); plt.scatter([1], [2**53 + 1]); plt.bar([1], [2**53 + 1])",
        text_lengths="plt.bar(['a', 'b'], ['10', '20'])",
        duration_lengths="(df.d - df.d[0]).plot.bar()",
        timeline="plt.barh(df.k, df.v, left=df.d)",
        binned_text="plt.hist(df.k)",
        stacked_densities="sns.kdeplot(df, x='v', hue='g', multiple='stack', fill=False)",
        shared_bins="sns.histplot(df, x='v', hue='g', multiple='dodge')",
        violins="sns.violinplot(df, x='k', y='v')",
    ),
)
def test_what_cannot_be_told_is_left_out(chart, code):
    found = chart(code)
    assert (found.series, found.bars, found.truncated) == ([], [], True)


def test_a_line_that_pandas_has_moved_is_left_out(chart):
    found = chart(
        "pd.Series([7, 8, 9], pd.date_range('2023-11-30', periods=3, freq='ME')).plot(); df.set_index('d').v.plot()"
    )
    assert ([each.y for each in found.series], found.truncated) == ([[1, 2, 3, 4]], True)


def test_what_is_placed_on_the_page_is_not_data(chart):
    found = chart(
        "a = plt.gca(); a.stem([1], [8])\n"
        "for draw in a.plot, a.scatter, a.bar: draw([0.5], [0.5], transform=a.transAxes)"
    )
    assert ([each.points for each in found.series], found.bars) == ([[(1, 8)]], [])


def test_a_saved_figure_of_subplots(chart):
    pie, box, dots, other = chart(
        "f, (a, b, c, d) = plt.subplots(4); a.pie([1, 3], labels=['p', 'q'])\n"
        "pd.DataFrame({'n': [1, 2, 3, 4, 99]}).plot.box(ax=b); sns.scatterplot(df, x='v', y='v', hue='g', ax=c)\n"
        "f.colorbar(d.imshow([[1]])); f.savefig('a.png'); plt.close()"
    ).subplots
    assert [(each.label, each.value, each.angle) for each in pie.slices] == [("p", 1, 90), ("q", 3, 270)]
    assert [(each.label, each.min, each.median, each.max, each.outliers) for each in box.boxes] == [
        ("n", 1, 3, 4, [99])
    ]
    assert [(each.label, each.y) for each in dots.series] == [("u", [1, 3]), ("v", [2, 4])]
    assert other.type == "unknown"


def test_thinning_keeps_the_extremes(chart):
    found = chart("y = np.zeros(100_001); y[[777, 55_555]] = 9, -9; y[2000:4000] = np.nan; plt.plot(y)")
    (series,) = found.series
    assert (series.length, found.truncated, None in series.y) == (100_001, True, True)
    assert len(series.x) <= 500
    assert {(0, 0), (777, 9), (55_555, -9), (100_000, 0)} <= set(series.points)
    assert "lowest -9 at 55555, highest 9 at 777" in found.summary()


def test_a_figure_is_bounded(chart):
    found = chart("plt.plot(np.sin(np.arange(60_000)).reshape(-1, 60))")
    assert len(found.series) == 50
    assert sum(len(series.x) for series in found.series) <= 5000
    assert len(found.summary()) == 2000


@pytest.mark.parametrize("extras", [3, {"chart": {"type": "line", "series": [{}]}, "notices": 3}])
def test_invalid_chart_data_is_dropped(chart, extras):
    assert chart(f"display({{'image/png': {picture()!r}}}, raw=True, metadata={{'kernelexec': {extras}}})") is None
