"""The manual's examples run, its links resolve, and its API reference is current."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import EXAMPLES, ROOT
from pytest import approx

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
# What each page's opening example says of its own result.
EXPECTATIONS = {
    "checks": "'leak' in [check.code for check in run.checks]",
    "data": "sales['revenue'].iloc[0] == 1234.5 and sales['revenue'].isna().iloc[1]",
    "explanations": "explanation.importance.loc['Mileage', 'low'] > 0",
    "families": "run.best in ('glm', 'gam') and not run.failed",
    "from-r": "len(fit.coefficients_) == 6",
    "mlflow": "len(rt.compare(experiment='boston')) == 2",
    "models": "model.r2_ > 0.5",
    "monitoring": "health.status == 'ok'",
    "other-libraries": "{'huber', 'mine'} <= run.models.keys() and not run.failed",
    "preparation": "'Mileage' in model.preparation_.to_string()",
    "privacy": "len(mlflow.pyfunc.load_model(run.leaderboard.model_uri.ols).input_example) == 3",
    "promotion": "(decision.outcome, decision.version) == ('promoted', '2')",
    "serving": "len(served.predict(new_rows)) == len(new_rows)",
    "studies": "'gbm' in run.models and not run.failed",
}


def find_examples(page_name):
    return re.findall(r"(?s)```python\n(.*?)```", (DOCS / f"{page_name}.md").read_text())


def run_example(code, store):
    Path("examples").symlink_to(EXAMPLES)
    namespace = {}
    # MLflow caches a store by its URI, so a relative one would name an earlier test's store.
    exec(code.replace("sqlite:///mlflow.db", store), namespace)
    return namespace


def find_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page_name", EXPECTATIONS)
def test_the_opening_example_runs(store, set_tracking_uri, page_name):
    namespace = run_example(find_examples(page_name)[0], store)
    assert eval(EXPECTATIONS[page_name], namespace)


def test_every_user_page_has_a_tested_example():
    untested = {page.stem for page in DOCS.glob("*.md")} - EXPECTATIONS.keys()
    assert untested == {"tutorial", "api", "development", "performance"}


@pytest.mark.filterwarnings("error:.*cannot determine")
def test_the_tutorial_runs_as_it_is_written(store, set_tracking_uri):
    namespace = run_example("\n".join(find_examples("tutorial")), store)
    assert not namespace["run"].failed
    assert len(namespace["run"].leaderboard.drop("baseline")) == 9
    assert [health.status for health in namespace["results"]] == ["ok", "drifted", "degraded"]
    served_error = (namespace["prices"] - namespace["new_cars"]["Price"]).abs().mean()
    assert served_error == approx(namespace["results"][0].metrics["mae"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"


def test_the_api_reference_is_current():
    render_page = runpy.run_path(str(DOCS / "generate_api.py"))["render_page"]
    assert (DOCS / "api.md").read_text() == render_page(), "run python docs/generate_api.py"
