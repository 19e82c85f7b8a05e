"""pandas."""

from __future__ import annotations

import io
from functools import partial
from typing import Any

from kernelexec_kernel import values
from kernelexec_kernel.libraries.pandas import content, errors, limits, lineage, printing, saving
from kernelexec_kernel.workers.python import short_forms
from kernelexec_kernel.workers.python.library import Calls, Library
from kernelexec_kernel.workers.python.saving import rebuild, standard_settings


def _watch_plots(module: Any) -> None:
    from kernelexec_kernel.libraries.pandas import plots  # The guest has no charts.

    plots.watch(module)


def _check_calls(pandas: Any) -> None:
    from kernelexec_kernel.libraries.pandas.checks import rows, values  # They import pandas.

    values.install()
    rows.install()


def _rehearse(pandas: Any) -> None:
    from IPython.core.formatters import format_display_data

    frame = pandas.read_csv(io.StringIO("name,value\na,1\nb,2.5\n"))
    format_display_data(frame.groupby("name").sum().describe())
    short_forms.take()
    frame.pivot_table("value", "name", "name").to_dict()
    buffer = io.BytesIO()
    values.dump(frame, buffer)
    buffer.seek(0)
    values.load(buffer)


def _to_arrow(frame: Any) -> Any:
    from kernelexec_kernel.libraries.pandas import sql

    return sql.to_table(frame)


def _read_page(*arguments: Any) -> dict[str, list[Any]]:
    from kernelexec_kernel.libraries.pandas import pages

    return pages.read(*arguments)


def _options(pandas: Any) -> Calls:
    config = pandas._config.config
    options = {key: each for key, each in config._registered_options.items() if key not in config._deprecated_options}
    return [
        partial(pandas.set_option, key, value)
        for key, option in options.items()
        if (value := pandas.get_option(key)) != option.defval
    ]


def _accessors(pandas: Any) -> Calls:
    return [
        partial(register_accessor, kind.__name__.lower(), name, getattr(kind, name))
        for kind in (pandas.DataFrame, pandas.Series, pandas.Index)
        for name in sorted(kind._accessors)
        if standard_settings.is_from_a_cell(getattr(kind, name, None))
    ]


def register_accessor(kind: str, name: str, accessor: Any) -> None:
    rebuild.call("pandas.api.extensions", f"register_{kind}_accessor", name)(accessor)


LIBRARY = Library(
    patches={"pandas": [*printing.PATCHES, _check_calls], "pandas.plotting._matplotlib.core": [_watch_plots]},
    rehearsals={"pandas": _rehearse},
    scalars={"pandas": ("Timestamp", "Timedelta", "Period")},
    outlines={
        "pandas.DataFrame": content.outline_frame,
        "pandas.Series": content.outline_series,
        "pandas.Index": content.outline_items,
        "pandas.Categorical": content.outline_items,
    },
    fingerprints={"pandas.DataFrame": content.digest, "pandas.Series": content.digest},
    mutators={"pandas.DataFrame": content.is_mutator, "pandas.Series": content.is_mutator},
    frames={"pandas.DataFrame": _to_arrow},
    pages=dict.fromkeys(("pandas.DataFrame", "pandas.Series"), _read_page),
    contents=lineage.CONTENTS,
    comparers={"pandas.NDFrame": lineage.compare_tables, "pandas.Index": lineage.compare_indexes},
    needs={"pandas": lineage.NEEDS},
    near_matches={"pandas": errors.near_match, "openpyxl": errors.near_match},
    ways_around={"pandas": errors.way_around},
    weights={"pandas.DataFrame": limits.weigh, "pandas.Series": limits.weigh},
    remedies=limits.REMEDIES,
    inherited_reducers={
        "pandas.NDFrame": saving.reduce_frame,
        "pandas.ArrowExtensionArray": saving.reduce_arrow_column,
        "pandas.ExcelWriter": saving.reduce_excel_writer,
    },
    settings={"<pandas accessors>": ("pandas", _accessors), "<pandas options>": ("pandas", _options)},
    saved_setters={r"pandas\.(?:(?:re)?set_option|.*register_\w+_accessor)"},
    writers={
        "pandas.ExcelWriter": lambda writer: saving.is_unwritten(writer) and writer.sheets,
        "pandas.HDFStore": lambda store: store.is_open,
    },
)
