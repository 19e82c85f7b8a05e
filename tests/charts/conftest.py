import uuid

import pytest

from support import run_ok

PRELUDE = """
import matplotlib.pyplot as plt, numpy as np, pandas as pd
df = pd.DataFrame({"k": list("aabb"), "g": list("uvuv"), "v": [1, 2, 3, 4.0]})
df["d"] = pd.date_range("2024-01-01", periods=4)
"""


@pytest.fixture(scope="session")
def executor(analysis_executor):
    return analysis_executor


@pytest.fixture
def fresh(session):
    run_ok(session, PRELUDE)
    return session


@pytest.fixture(scope="module")
def shared(executor):
    """Importing the chart libraries takes seconds."""
    with executor.session(uuid.uuid4().hex) as session:
        run_ok(session, PRELUDE + "import altair as alt, plotly.express as px, seaborn as sns")
        run_ok(session, "import plotly.graph_objects as go; from IPython.display import SVG")
        yield session
