"""An opt-in evaluator that adds regtrack's metrics and plots to `mlflow.models.evaluate`.

MLflow imports this module for every evaluation, so the slow imports are lazy.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric
from mlflow.models.evaluation import EvaluationResult, ModelEvaluator
from mlflow.models.evaluation.artifacts import ImageEvaluationArtifact
lazy import numpy as np

lazy from ...errors import DataError
lazy from ...evaluation.error_sums import ErrorSums
lazy from ...plot_specs import build_prediction_plots, build_residual_plot
lazy from ...report.plots import worker
lazy from ...solvers.families import GAUSSIAN


class Evaluator(ModelEvaluator):
    """The evaluator that `evaluator_config={"regtrack": {"enabled": True}}` enables."""

    @classmethod
    def can_evaluate(cls, *, model_type: Any, evaluator_config: Any, **_: Any) -> bool:
        """Return whether the model is a regressor and this evaluator is enabled."""
        return model_type == "regressor" and bool((evaluator_config or {}).get("enabled"))

    def evaluate(self, *, dataset: Any, run_id: str, model: Any = None, **_: Any) -> Any:
        """Log the test metrics and diagnostic plots for `dataset` to the run `run_id`."""
        outputs = (
            dataset.predictions_data if model is None else model.predict(dataset.features_data)
        )
        actual = np.asarray(dataset.labels_data, dtype=float).ravel()
        predicted = np.asarray(outputs, dtype=float).ravel()
        if actual.shape != predicted.shape or not np.isfinite(actual + predicted).all():
            raise DataError("Every row needs one finite target and one finite prediction.")
        metrics = ErrorSums.from_predictions(actual, predicted).to_test_metrics()
        response = dataset.targets_name or "target"
        row_count = len(actual)
        plots = build_prediction_plots(actual, predicted, response, row_count, "evaluation")
        residuals = GAUSSIAN.compute_residuals(actual, predicted)
        plots["residuals"] = build_residual_plot(residuals, response, row_count, "evaluation")

        client = MlflowClient()
        timestamp = int(time.time() * 1000)
        client.log_batch(
            run_id, [Metric(key, value, timestamp, 0) for key, value in metrics.items()]
        )
        artifact_uri = client.get_run(run_id).info.artifact_uri
        artifacts = {}
        with tempfile.TemporaryDirectory() as directory:
            for name, png in worker.draw_plots(1, "model", plots).items():
                Path(directory, f"{name}.png").write_bytes(png)
                artifacts[name] = ImageEvaluationArtifact(f"{artifact_uri}/plots/{name}.png")
            client.log_artifacts(run_id, directory, "plots")
        return EvaluationResult(metrics, artifacts, run_id)
