"""After a wake a value is what it was, or a notice names it."""

import pytest

from kernelexec import BuiltInCodeExecutor
from support import printed, run_ok

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    with BuiltInCodeExecutor(state_dir=tmp_path_factory.mktemp("state"), timeout=120) as opened:
        yield opened


def assert_same_after_waking(session, probe, **options):
    before = printed(session, probe, **options)
    for _ in range(2):
        assert session.hibernate() == []
        result = run_ok(session, probe, **options)
        assert (result.output.strip(), result.notices) == (before, [])


@pytest.mark.parametrize("engine", ["patsy", "formulaic"])
def test_a_formula_keeps_what_it_learnt_from_data_that_has_changed(session, engine):
    run_ok(
        session,
        f"""
import numpy as np, pandas as pd, patsy, statsmodels.formula, statsmodels.formula.api as smf
statsmodels.formula.options.formula_engine = {engine!r}
df = pd.DataFrame({{'x': np.arange(12.) ** 1.5, 'g': list('abc') * 4, 'y': np.arange(12.) ** 2 % 17}})
new = df[3:6].copy()
def half(x): return x / 2
models = [smf.ols(f'y ~ {{terms}}', df).fit() for terms in ('center(x) + C(g)', 'bs(x, df=4)', 'scale(x):g')]
if {engine == "patsy"}: models.append(smf.ols('y ~ half(x)', df).fit())
models.append(smf.poisson('y ~ center(x) + C(g, Sum)', df).fit(disp=False))
design = patsy.dmatrix('standardize(x) + g', df)
df['x'] *= 100; del df['g']
""",
    )
    probe = "print([each.predict(new).tolist() for each in models], patsy.dmatrix(design.design_info, new).tolist())"
    assert_same_after_waking(session, probe)
