"""Adding a model and its family, a transform, a metric or an analysis changes only one file."""

import json
import shutil

import mlflow
import numpy as np
import pandas as pd
import statsmodels.api as sm
from helpers import ROOT, assert_allclose, start_python

METRIC = 'register(Metric("cubic", loss=lambda actual, predicted: np.abs(actual - predicted) ** 3))'
ANALYSIS = """
def compute_bias(evaluation):
    rows = evaluation.held_out
    return ModelReport(metrics={"cv_bias": (rows["predicted"] - rows["actual"]).mean()})

ANALYSES.append(compute_bias)
"""
STUDY = """
import json, regtrack as rt
claims = rt.read("claims.csv")
formula = "n ~ relu(age, power = 2) + offset(log(years))"
models = {"counts": "counts", "ols": rt.OLS("n ~ relu(age) + years")}
run = rt.run(claims[:500], formula, test=claims[500:], models=models, metric="cubic", cv=3)
run.promote("claims", "ols")
decision = run.promote("claims")
loaded = rt.load_model("models:/claims@champion")
assert loaded.ratios_.equals(run.models["counts"].ratios_)
run.save("saved")
try:
    rt.run(claims.assign(n=claims.n - 1), formula, models=["counts"], cv=0, n_jobs=1)
except rt.DataError as error:
    error_message = str(error)
print(json.dumps({
    "verdict": run.verdict, "decision": decision.message, "error_message": error_message,
    "row": run.leaderboard.select_dtypes("number").loc["counts"].to_dict(),
    "predicted": loaded.predict(claims).tolist(),
}))
"""


def test_a_study_fits_ranks_plots_saves_and_reloads_with_extensions(tmp_path, store):
    for directory in ("regtrack", "mlruns_template"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    shutil.copy(ROOT / "tests/toys/counts.py", "regtrack/models")
    shutil.copy(ROOT / "tests/toys/relu.py", "regtrack/scoring/formula/transforms")
    for name, addition in (("metrics", METRIC), ("analyses/pipeline", ANALYSIS)):
        with (tmp_path / f"regtrack/evaluation/{name}.py").open("a") as source:
            source.write(addition)
    rng = np.random.default_rng(0)
    claims = pd.DataFrame({"age": rng.uniform(0, 2, 700), "years": rng.uniform(0.1, 9, 700)})
    claims["n"] = rng.poisson(claims["years"] * np.exp(2 * (claims["age"] - 1).clip(0) ** 2))
    claims.to_csv("claims.csv", index=False)
    stdout, stderr = start_python(STUDY).communicate()
    assert stdout, stderr
    result = json.loads(stdout)

    x = sm.add_constant((claims["age"] - claims["age"][:500].mean()).clip(0) ** 2)
    glm = sm.GLM(claims["n"][:500], x[:500], sm.families.Poisson(), exposure=claims["years"][:500])
    expected = glm.fit().predict(x, exposure=claims["years"])
    assert_allclose(result["predicted"], expected)
    # Like a model server, this process has none of the extensions.
    assert_allclose(mlflow.pyfunc.load_model("saved/models/0001/model").predict(claims), expected)
    cubic = np.mean(np.abs(claims["n"] - expected)[500:] ** 3)
    assert_allclose(result["row"]["test_cubic"], cubic)
    assert f"CUBIC {cubic:.6g} against" in result["decision"]
    assert result["verdict"].startswith("counts is best, with a cross-validated CUBIC of")
    assert abs(result["row"]["cv_bias"]) < 0.1 < result["row"]["largest_ratio"]
    assert "outside the counts family's range" in result["error_message"]
    assert (tmp_path / "saved/models/0001/artifacts/plots/ratios.png").stat().st_size > 5000
    report = (tmp_path / "saved/artifacts/report.html").read_text()
    assert all(text in report for text in ("counts: ratios", "It is only a toy.", "cv_cubic"))
