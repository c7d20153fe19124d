"""Writing a scorer as an MLflow model that loads without regtrack installed."""

import hashlib
import io
import json
import platform
import zipfile
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path

import mlflow
import numpy as np
import yaml
from mlflow.models import Model

from ...scoring.runtime.pyfunc import get_estimator_directory
from ...scoring.runtime.scorer import Scorer
from ...scoring.serialization import FORMAT_VERSIONS, Arrays, Json, encode, make_document
from ...version import __version__
from .flavors import save_estimator
from .signature import build_signature, write_input_example

_PACKAGE_DIRECTORY = Path(__file__).parents[2]


@cache
def _format_pinned_requirement(package: str) -> str:
    return f"{package}=={version(package)}"


@cache
def _build_scorer_archive() -> tuple[str, bytes]:
    """Return the package name and the content of an importable zip of the scoring code.

    The name contains a hash of the source. Python caches modules by name, so under a fixed name
    every model in a process would run the code of the first one loaded.
    """
    patterns = ("core_limit.py", "errors.py", "scoring/**/*.py")
    paths = [path for pattern in patterns for path in sorted(_PACKAGE_DIRECTORY.glob(pattern))]
    sources = {path.relative_to(_PACKAGE_DIRECTORY).as_posix(): path.read_bytes() for path in paths}
    sources["__init__.py"] = b""
    package_name = "regtrack_scorer_" + hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in sources.items():
            member = zipfile.ZipInfo(f"{package_name}/{name}")
            archive.writestr(member, source, zipfile.ZIP_DEFLATED)
    return package_name, buffer.getvalue()


def write_model(
    directory: Path,
    scorer: Scorer,
    encode_extra_fields: Callable[[Arrays], dict[str, Json]],
    synthetic_columns: Mapping[str, list[Json]],
) -> None:
    """Write `scorer` to `directory` as an MLflow model.

    Parameters
    ----------
    directory : Path
        The model directory. Its `data` subdirectory must not exist.
    scorer : Scorer
        What the saved model predicts with.
    encode_extra_fields : callable
        Returns the other fields of `model.json`, and may add to the arrays that it is passed.
    synthetic_columns : mapping of str to list
        The values for the input example.
    """
    data_directory = directory / "data"
    data_directory.mkdir(parents=True)
    arrays: Arrays = {}
    content = {"scorer": encode(scorer, arrays)} | encode_extra_fields(arrays)
    packages = ["mlflow", "numpy", "pandas", "scipy"]
    for component in scorer.components:
        packages += component.predictor.packages
    content["flavors"] = []
    for index, estimator in enumerate(scorer.estimators):
        estimator_directory = get_estimator_directory(data_directory, index)
        flavor, estimator_packages = save_estimator(estimator, estimator_directory)
        content["flavors"].append(flavor)
        packages += estimator_packages
    requirements = [_format_pinned_requirement(package) for package in dict.fromkeys(packages)]
    document = make_document("model", content)
    (data_directory / "model.json").write_text(json.dumps(document), encoding="utf-8")
    np.savez(data_directory / "arrays.npz", **arrays)  # type: ignore[arg-type]
    package_name, archive = _build_scorer_archive()
    (directory / "scorer.zip").write_bytes(archive)

    model = _build_model_metadata(scorer, package_name, uses_lightgbm="lightgbm" in packages)
    write_input_example(model, directory, synthetic_columns)
    model.save(directory / "MLmodel")
    _write_environment_files(directory, requirements)


def _build_model_metadata(scorer: Scorer, package_name: str, *, uses_lightgbm: bool) -> Model:
    """Return the content of the `MLmodel` file, whose loader is in the package `package_name`."""
    design = scorer.design
    required_names = set(design.inputs)
    input_types = {
        name: design.column_types[name] for name in scorer.table_columns if name in required_names
    }
    model = Model(signature=build_signature(scorer), metadata={"inputs": input_types})
    mlflow.pyfunc.add_to_model(
        model,
        loader_module=f"{package_name}.scoring.runtime.pyfunc",
        data="data",
        code="scorer.zip",
        conda_env="conda.yaml",
        python_env="python_env.yaml",
    )
    model.add_flavor(
        "regtrack", regtrack_version=__version__, format=FORMAT_VERSIONS["model"], data="data"
    )
    if uses_lightgbm:
        # MLflow's Dockerfile installs libgomp, which LightGBM links, only for this flavor's name.
        model.add_flavor("lightgbm", lgb_version=version("lightgbm"))
    return model


def _write_environment_files(directory: Path, requirements: list[str]) -> None:
    """Write `conda.yaml`, `python_env.yaml` and `requirements.txt`."""
    python_version = platform.python_version()
    environments = {
        "conda.yaml": {
            "name": "mlflow-env",
            "channels": ["conda-forge"],
            "dependencies": [f"python={python_version}", "pip", {"pip": requirements}],
        },
        "python_env.yaml": {
            "python": python_version,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
    }
    for file_name, environment in environments.items():
        (directory / file_name).write_text(yaml.safe_dump(environment), encoding="utf-8")
    (directory / "requirements.txt").write_text("\n".join(requirements) + "\n", encoding="utf-8")
