"""What a user's editor sees of the public names."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

import regtrack as rt

PROGRAM = """\
import regtrack as rt
run = rt.run("a.csv", "y", models={"m": rt.Lasso(rule="1se"), "t": "tree"}, metric="mae")
reveal_type(run.promote("m", margin=0.1).version)
reveal_type(rt.Stepwise("y ~ .").fit({"y": [1.0]}).r2_)
rt.run("a.csv", "y", metric="mea")
rt.run("a.csv", "y", test_sise=0.1)
rt.Stepwise(direction="up")
run.promote("m", margn=0.1)
rt.Forrest
"""


def test_mypy_infers_the_types_and_reports_invalid_calls():
    pytest.importorskip("mypy")
    Path("user.py").write_text(PROGRAM)
    options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    command = [sys.executable, "-m", "mypy", *options, "user.py"]
    env = os.environ | {"MYPYPATH": str(ROOT)}
    stdout = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    assert re.findall(r'Revealed type is "(?:builtins.)?(.*)"', stdout) == ["str | None", "float"]
    assert set(re.findall(r"user.py:(\d+): error", stdout)) == set(map(str, range(5, 10)))


@pytest.mark.parametrize("name", rt.__all__)
def test_a_public_docstring_documents_all_parameters(name):
    public_object = getattr(rt, name)
    assert public_object.__doc__
    if name == "Run" or (inspect.isclass(public_object) and issubclass(public_object, Exception)):
        return  # users do not make these
    docstring = (
        rt.ElasticNet.__doc__
        if "`ElasticNet` with" in public_object.__doc__
        else public_object.__doc__
    )
    parameters = inspect.signature(public_object).parameters.keys() - {
        "unknown_options",
    }
    assert {
        parameter for parameter in parameters if not re.search(rf"\b{parameter}\b", docstring)
    } == set()
