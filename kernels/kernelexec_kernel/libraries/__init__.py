"""All that the Python worker knows about third-party libraries: a module for each, which ends with its `LIBRARY`.

`workers/python/library.py` describes that. The modules are loaded before any cell, so they import a library only inside
a function, or in a submodule that is itself imported late. Saved sessions name some of their functions, so one that is
moved or renamed needs a line in `saving/moved.py`.
"""

# Writers are closed in this order, so a library comes before those that it writes through.
NAMES = (
    "numpy", "pandas", "polars", "pyarrow", "duckdb", "torch", "statsmodels", "sympy", "matplotlib", "seaborn",
    "plotly", "altair", "vl_convert", "pillow", "lxml", "reportlab", "tqdm", "joblib", "sklearn", "others",
)  # fmt: skip
