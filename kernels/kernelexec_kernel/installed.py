"""The libraries and programs that models expect of a code tool, and which of them this interpreter has."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import shutil

# By the names that code imports, most used first.
_NOTABLE = """
    pandas numpy matplotlib seaborn plotly altair scipy sklearn statsmodels sympy networkx xgboost lightgbm torch
    tensorflow numba polars duckdb pyarrow geopandas openpyxl xlsxwriter xlrd docx pptx pypdf pdfplumber fitz
    pypdfium2 reportlab PIL cv2 bs4 nltk spacy wordcloud
"""
PRELOADED = {"numpy", "pandas", "pyarrow", "matplotlib", "cloudpickle"}
"""A template imports these before any cell."""

PROGRAMS = ("soffice", "pandoc", "pdflatex", "pdftoppm", "tesseract", "ffmpeg", "dot")

PACKAGE_NAMES = {
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "docx": "python-docx",
    "fitz": "pymupdf",
    "fpdf": "fpdf2",
    "imblearn": "imbalanced-learn",
    "odf": "odfpy",
    "pptx": "python-pptx",
    "pytables": "tables",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "umap": "umap-learn",
    "yaml": "pyyaml",
}
"""These are the names to install, where they differ from those that code imports."""

_SUBSTITUTES = {
    "PyPDF2 fitz pymupdf pdfminer": ("pypdf", "pdfplumber"),
    "camelot tabula pdf2image": ("pdfplumber",),
    "fpdf weasyprint pdfkit": ("reportlab",),
    "xgboost lightgbm catboost": ("sklearn.ensemble.HistGradientBoostingClassifier or ...Regressor",),
    "torch tensorflow keras": ("sklearn.neural_network",),
    "prophet fbprophet pmdarima": ("statsmodels.tsa",),
    "umap": ("sklearn.manifold",),
    "cv2 skimage imageio": ("PIL", "scipy.ndimage"),
    "polars dask pyspark": ("pandas", "duckdb"),
    "plotly bokeh altair plotnine missingno seaborn": ("seaborn", "matplotlib"),
    "xlsxwriter xlwt": ("openpyxl",),
    "docx2txt": ("docx",),
    "chardet": ("charset_normalizer",),
    "fuzzywuzzy rapidfuzz thefuzz": ("difflib",),
    "pytz": ("zoneinfo",),
}


def is_installed(module: str) -> bool:
    """Tells whether the top-level package of `module` can be imported, without importing it."""
    try:
        return importlib.util.find_spec(module.partition(".")[0]) is not None
    except (ImportError, ValueError):
        return False


def substitutes_for(module: str) -> list[str]:
    """Returns what is installed here that does the same job as a missing module."""
    groups = (others for missing, others in _SUBSTITUTES.items() if module in missing.split())
    return [other for others in groups for other in others if other != module and is_installed(other)]


def survey() -> dict[str, list[str]]:
    """Lists the notable libraries and programs. pandas has its version, since code for one often fails on the next."""
    from importlib import metadata  # Slow to import.

    found = {name: name for name in _NOTABLE.split() if is_installed(name)}
    if "pandas" in found:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found["pandas"] += " " + ".".join(metadata.version("pandas").split(".")[:2])
    return {"libraries": list(found.values()), "programs": [name for name in PROGRAMS if shutil.which(name)]}


def main() -> None:
    print(json.dumps(survey()))
