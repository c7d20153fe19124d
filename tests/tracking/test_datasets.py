"""Runs log their training, test and monitoring data as MLflow datasets, without rows."""

import json
import shutil
from pathlib import Path

import mlflow
import pytest
from helpers import ROOT, make_house_data
from mlflow.types import Schema

import regtrack as rt
from regtrack.tracking.runs.writer import read_run_record

COLUMN_TYPES = {"area": "double", "garden": "boolean", "price": "double", "town": "string"}


def run_study(data, **settings):
    return rt.run(data, "price ~ area + town + garden", models=["ols"], cv=2, n_jobs=1, **settings)


def get_datasets(client, run_id):
    """Return the run's datasets by context."""
    inputs = client.get_run(run_id).inputs.dataset_inputs
    return {dataset_input.tags[0].value: dataset_input.dataset for dataset_input in inputs}


def get_column_types(dataset):
    schema = Schema.from_json(json.dumps(json.loads(dataset.schema)["mlflow_colspec"]))
    return {column.name: column.type.name for column in schema}


def test_files_are_logged_with_source_schema_and_digest(client):
    for seed, name in enumerate(["train.csv", "test.csv", "new.csv"]):
        make_house_data(60, seed).to_csv(name, index=False)
    run = run_study("train.csv", test="test.csv")
    health = rt.monitor(run.leaderboard["model_uri"]["ols"], "new.csv")
    datasets = get_datasets(client, run.run_id)
    assert get_datasets(client, run.leaderboard["run_id"]["ols"]) == datasets
    datasets |= get_datasets(client, health.run_id)
    expected_names = {"training": "train.csv", "testing": "test.csv", "monitoring": "new.csv"}
    assert {context: dataset.name for context, dataset in datasets.items()} == expected_names
    assert len({dataset.digest for dataset in datasets.values()}) == 3
    for dataset in datasets.values():
        assert Path(mlflow.data.get_source(dataset).load()) == Path(dataset.name).absolute()
        assert get_column_types(dataset).items() >= COLUMN_TYPES.items()
        assert not dataset.profile


def test_digests_depend_on_the_rows(client):
    runs = [run_study(make_house_data(), seed=seed) for seed in (0, 0, 1)]
    first, repeat, reseeded = (get_datasets(client, run.run_id) for run in runs)
    assert first == repeat
    assert first["training"] == reseeded["training"]
    assert first["testing"].digest != reseeded["testing"].digest
    assert first["training"].source_type == "code"

    batch = make_house_data(60, 1)
    edited_batch = batch.assign(area=batch["area"].mask(batch.index == 59, 99.0))
    model_uri = runs[0].leaderboard["model_uri"]["ols"]
    run_ids = [rt.monitor(model_uri, data).run_id for data in (batch, batch, edited_batch)]
    digests = [get_datasets(client, run_id)["monitoring"].digest for run_id in run_ids]
    assert digests[0] == digests[1] != digests[2]


def test_a_refit_has_only_a_training_dataset(client):
    version = run_study(make_house_data()).promote("m", refit=True).version
    assert list(get_datasets(client, client.get_model_version("m", version).run_id)) == ["training"]


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_a_study_saved_by_an_earlier_release_keeps_its_dataset(client, name):
    directory = shutil.copytree(ROOT / "tests/fixtures" / name, name)
    expected = json.loads(Path(directory, "entry.json").read_text())["entry"]["dataset"]
    dataset = get_datasets(client, rt.upload(directory))["training"]
    assert {"name": dataset.name, "digest": dataset.digest} == expected


def test_run_record_of_format_3_loads():
    record = read_run_record(ROOT / "tests/fixtures/entry3")
    assert [dataset.context for dataset in record.datasets] == ["training", "testing"]
    assert get_column_types(record.datasets[0].to_mlflow().dataset) == COLUMN_TYPES


def test_run_record_is_written_with_the_stored_keys():
    directory = ROOT / "tests/fixtures/entry3"
    expected = json.loads((directory / "entry.json").read_text())["entry"]
    assert json.dumps(read_run_record(directory).to_dict()) == json.dumps(expected)
