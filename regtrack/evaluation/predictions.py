"""One pass over a study's rows that measures a model's training, fold and test errors."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from ..data.table.hashing import compute_digest
from ..data.table.rows import MAX_COLLECTED_ROWS, RowSelection
from ..data.table.table import TEST, Block
from ..errors import DataError
from ..models.base.estimator import Model
from ..models.base.report import MAX_LISTED_ROWS, ModelReport
from ..scoring.columns.arrays import NUMBER
from ..scoring.runtime.scorer import Scorer
from .cross_validation import OUT_OF_BAG, CrossValidatedFit
from .error_sums import ErrorSums
from .inference import FoldLosses
from .metrics import RMSE, Metric
from .results import FoldPredictor, ModelResult, Study

# Its multiples modulo 1 are a low-discrepancy sequence, so they sample periodic rows evenly.
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
# Blocks are this many times the default length, because each fold in a block is predicted
# separately. A judgement that trades memory for per-call overhead.
_BLOCK_LENGTH_FACTOR = 4
_RETAINED_COLUMNS = ["position", "row", "actual", "predicted", "weight", "sampled"]


@dataclass(frozen=True, kw_only=True)
class ModelEvaluation:
    """A model's errors and held-out predictions in a study: the input of every analysis."""

    study: Study
    fit: CrossValidatedFit
    baseline: ModelResult | None  # None for the baseline itself
    train_errors: ErrorSums
    test_errors: ErrorSums | None
    fold_errors: dict[int, ErrorSums]  # by held-out split id
    held_out: pd.DataFrame  # see `ModelResult.held_out`
    test_predictions: pd.DataFrame  # for the test rows, with the columns of `held_out`
    fold_predictors: Mapping[int, FoldPredictor]

    @property
    def model(self) -> Model:
        """The model that was fitted on the training rows."""
        return self.fit.model

    @cached_property
    def model_report(self) -> ModelReport:
        """The metrics, tables, plots and checks that the model itself reports."""
        return self.model.build_report(self.fit.rows)

    @cached_property
    def fold_losses(self) -> FoldLosses | None:
        """The fold losses under the study's metric, or None without cross-validation."""
        return compute_fold_losses(self, self.study.metric) if self.fold_errors else None

    @cached_property
    def cv_errors(self) -> ErrorSums | None:
        """The errors pooled over all folds, or None without cross-validation."""
        return ErrorSums.from_blocks(list(self.fold_errors.values())) if self.fold_errors else None


def compute_fold_losses(evaluation: ModelEvaluation, metric: Metric) -> FoldLosses:
    """Return the mean loss under `metric` in each fold of `evaluation`."""
    study = evaluation.study
    fold_errors = evaluation.fold_errors
    if metric.function:
        held_out = evaluation.held_out
        fold_indices = np.unique(study.table.split_ids[held_out.index], return_inverse=True)[1]
        row_weights = held_out["weight"].to_numpy() if study.table.weights_column else None
        block_losses, block_weights = metric.compute_block_losses(
            held_out["actual"].to_numpy(),
            held_out["predicted"].to_numpy(),
            row_weights,
            fold_indices,
        )
        losses = block_losses.tolist()
        weights = block_weights.tolist()
    else:
        losses = [errors.compute_mean_loss(metric) for errors in fold_errors.values()]
        weights = [float(errors.weight_sum) for errors in fold_errors.values()]
    size_ratios = [
        validation_rows.row_count / training_rows.row_count
        for training_rows, validation_rows in study.train.split_folds()
    ]
    training_split_ids = study.table.split_ids[study.train.positions]
    return FoldLosses(
        loss=losses,
        weight=weights,
        overlap=float(np.mean(size_ratios)),
        digest=compute_digest(training_split_ids, np.array(list(fold_errors))),
        metric=metric,
    )


@dataclass(frozen=True, kw_only=True)
class _SplitErrors:
    """A model's errors on the rows of one split in one block."""

    split_id: int
    full_fit_errors: ErrorSums
    fold_errors: ErrorSums | None  # of the fold model that held this split out
    retained_rows: np.ndarray | None  # held-out predictions, with `_RETAINED_COLUMNS`


type _BlockResult = list[_SplitErrors] | Exception


def _make_block_evaluator(
    fit: CrossValidatedFit, study: Study, prediction_cache: np.ndarray | None
) -> Callable[[Block], list[_SplitErrors]]:
    """Return a function that measures the errors of `fit` on a block.

    The function is sent to cluster workers, so its closure holds neither the study nor the
    estimator. It writes out-of-fold predictions into `prediction_cache`, by row position.
    """
    scorer = fit.model.scorer_
    fold_predictors = _get_fold_predictors(fit)
    response = study.response
    test_fraction = MAX_COLLECTED_ROWS / (study.test.row_count or 1)
    if study.metric.function:
        # A user-defined function is called later, in this process, on all rows.
        train_fraction = 1.0
        metric = RMSE
    else:
        train_fraction = MAX_COLLECTED_ROWS / study.train.row_count
        metric = study.metric
    sum_errors = partial(
        ErrorSums.from_predictions, center=study.response_center, metric=metric, family=study.family
    )

    def evaluate_block(block: Block) -> list[_SplitErrors]:
        block_predictions, is_unseen = _predict_rows(scorer, block)
        results = []
        for split_id, row_slice in block.iter_splits():
            split = block.take(row_slice)
            actual = split.columns.get(response, NUMBER)
            predicted = block_predictions[row_slice]
            unseen_count = int(is_unseen[row_slice].sum())
            full_fit_errors = sum_errors(
                actual, predicted, split.weights, unseen_row_count=unseen_count
            )
            fold_errors = None
            retained_rows = None
            if split_id == TEST:
                retained_rows = _select_retained_rows(split, actual, predicted, test_fraction)
            if split_id in fold_predictors:
                predicted, unseen_count = fold_predictors[split_id](split)
                fold_errors = sum_errors(
                    actual, predicted, split.weights, unseen_row_count=unseen_count
                )
                if prediction_cache is not None:
                    prediction_cache[split.positions] = predicted
                retained_rows = _select_retained_rows(split, actual, predicted, train_fraction)
            results.append(
                _SplitErrors(
                    split_id=split_id,
                    full_fit_errors=full_fit_errors,
                    fold_errors=fold_errors,
                    retained_rows=retained_rows,
                )
            )
        return results

    return evaluate_block


def _evaluate_blocks(
    fits: Sequence[CrossValidatedFit], study: Study, prediction_cache: np.ndarray | None = None
) -> list[list[_BlockResult]]:
    """Return the results by model and then by block. One model's exception does not stop others."""
    evaluators = [_make_block_evaluator(fit, study, prediction_cache) for fit in fits]

    def evaluate_all_models(block: Block) -> list[_BlockResult]:
        block = block._replace(columns=block.columns.materialize())
        results: list[_BlockResult] = []
        for evaluate_block in evaluators:
            try:
                results.append(evaluate_block(block))
            except Exception as error:
                results.append(error)
        return results

    designs = [
        scorer.design for fit in fits for scorer in (fit.model.scorer_, *fit.fold_scorers.values())
    ]
    table = study.table
    # A blend's fold predictors use its members' designs, and so may read any column.
    if not any(fit.fold_predictors for fit in fits):
        input_names = (name for design in designs for name in design.inputs)
        table = table.select_columns({study.response, *input_names})
    column_count = max(len(design.variables) for design in designs) // _BLOCK_LENGTH_FACTOR
    results_by_block = table.map(evaluate_all_models, (*study.train.split_ids, TEST), column_count)
    return [list(model_results) for model_results in zip(*results_by_block, strict=True)]


def measure_in_one_pass(
    fits: Iterator[tuple[str, CrossValidatedFit | Exception]], study: Study
) -> Iterator[tuple[str, CrossValidatedFit | Exception]]:
    """Yield `fits`, with `block_errors` computed in one shared pass if the data is on a cluster.

    Reading the rows dominates the cost there. For in-memory data, `fits` are yielded unchanged.
    """
    if study.table.source.is_in_memory:
        yield from fits
        return
    fit_by_name = dict(fits)
    successful_fits = {
        name: fit for name, fit in fit_by_name.items() if isinstance(fit, CrossValidatedFit)
    }
    if successful_fits:
        results = _evaluate_blocks(list(successful_fits.values()), study)
        for (name, fit), block_errors in zip(successful_fits.items(), results, strict=True):
            fit_by_name[name] = replace(fit, block_errors=block_errors)
    yield from fit_by_name.items()


def measure_errors(
    fit: CrossValidatedFit, study: Study, baseline: ModelResult | None
) -> ModelEvaluation:
    """Measure the training, cross-validation and test errors of `fit`."""
    # For in-memory data, cached out-of-fold predictions take less memory than the fold models.
    prediction_cache = None
    if study.table.source.is_in_memory:
        prediction_cache = np.full(study.table.source.row_count, np.nan)
    fold_predictors = _get_fold_predictors(fit)

    full_fit_sums: dict[int, list[ErrorSums]] = defaultdict(list)
    fold_sums: dict[int, list[ErrorSums]] = defaultdict(list)
    fold_rows: list[np.ndarray] = []
    test_rows: list[np.ndarray] = []
    for block_result in fit.block_errors or _evaluate_blocks([fit], study, prediction_cache)[0]:
        if isinstance(block_result, Exception):
            raise block_result
        for split in block_result:
            full_fit_sums[split.split_id].append(split.full_fit_errors)
            if split.fold_errors is not None:
                fold_sums[split.split_id].append(split.fold_errors)
            if split.retained_rows is not None:
                destination = test_rows if split.split_id == TEST else fold_rows
                destination.append(split.retained_rows)

    full_fit_errors = _sum_by_split(full_fit_sums)
    fold_errors = _sum_by_split(fold_sums)
    test_errors = full_fit_errors.pop(TEST, None)
    if prediction_cache is not None:
        fold_predictors = {
            split_id: partial(_get_cached_predictions, prediction_cache, errors)
            for split_id, errors in fold_errors.items()
        }
    return ModelEvaluation(
        study=study,
        fit=fit,
        baseline=baseline,
        train_errors=ErrorSums.from_blocks(list(full_fit_errors.values())),
        test_errors=test_errors,
        fold_errors=fold_errors,
        held_out=_build_prediction_frame(fold_rows),
        test_predictions=_build_prediction_frame(test_rows),
        fold_predictors=fold_predictors,
    )


def _sum_by_split(block_sums: Mapping[int, list[ErrorSums]]) -> dict[int, ErrorSums]:
    return {
        split_id: ErrorSums.from_blocks(block_sums[split_id]) for split_id in sorted(block_sums)
    }


def _build_prediction_frame(retained_rows: list[np.ndarray]) -> pd.DataFrame:
    """Concatenate the blocks' retained rows into a frame that is indexed and sorted by position."""
    rows = np.concatenate([np.empty((0, len(_RETAINED_COLUMNS))), *retained_rows])
    sorted_rows = rows[np.argsort(rows[:, 0])]
    columns = dict(zip(_RETAINED_COLUMNS, sorted_rows.T, strict=True))
    index = pd.Index(columns.pop("position").astype(int), name="position")
    columns["row"] = columns["row"].astype(int)
    columns["sampled"] = columns["sampled"].astype(bool)
    return pd.DataFrame(columns, index)


def _get_cached_predictions(
    prediction_cache: np.ndarray, fold_errors: ErrorSums, block: Block
) -> tuple[np.ndarray, int]:
    """Return the predictions for `block`, and its prorated count of rows with unseen levels."""
    unseen_count = fold_errors.unseen_row_count * len(block.positions) / fold_errors.row_count
    return prediction_cache[block.positions], round(unseen_count)


def _get_fold_predictors(fit: CrossValidatedFit) -> Mapping[int, FoldPredictor]:
    if fit.fold_predictors:
        return fit.fold_predictors
    if fit.method != OUT_OF_BAG:
        return {
            split_id: partial(predict_block, scorer)
            for split_id, scorer in fit.fold_scorers.items()
        }
    scorer = fit.model.scorer_
    training_positions = fit.rows.positions
    out_of_bag_predictions: np.ndarray = vars(fit.model.fit_)["out_of_bag"]

    def predict_out_of_bag(block: Block) -> tuple[np.ndarray, int]:
        offset = scorer.design.evaluate(block.columns, "average").offset
        indices = training_positions.searchsorted(block.positions)
        return scorer.to_response_scale(out_of_bag_predictions[indices] + offset), 0

    return dict.fromkeys(fit.rows.split_ids, predict_out_of_bag)


def _select_retained_rows(
    block: Block, actual: np.ndarray, predicted: np.ndarray, fraction: float
) -> np.ndarray:
    """Return a `fraction` of the rows, the same for every model, plus the largest residuals."""
    weights = block.weights_or_ones
    is_sampled = block.positions * _INVERSE_GOLDEN_RATIO % 1 < fraction
    is_retained = is_sampled.copy()
    if not is_retained.all():
        magnitudes = np.sqrt(weights) * np.abs(actual - predicted)
        order = np.argpartition(-magnitudes, min(MAX_LISTED_ROWS, len(magnitudes) - 1))
        is_retained[order[:MAX_LISTED_ROWS]] = True
    row_labels = block.columns.index.to_numpy()
    columns = (block.positions, row_labels, actual, predicted, weights, is_sampled)
    return np.column_stack([column[is_retained] for column in columns])


def predict_block(scorer: Scorer, block: Block) -> tuple[np.ndarray, int]:
    """Return predictions on the response scale, and the number of rows with an unseen level."""
    predicted, is_unseen = _predict_rows(scorer, block)
    return predicted, int(is_unseen.sum())


def _predict_rows(scorer: Scorer, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return predictions and a mask of rows with an unseen level. Raise if any is not finite."""
    values = scorer.design.evaluate(block.columns, "average")
    with np.errstate(over="ignore"):
        predicted = scorer.to_response_scale(scorer.predict_link(values))
    non_finite_indices = np.flatnonzero(~np.isfinite(predicted))
    if non_finite_indices.size:
        index = non_finite_indices[0]
        raise DataError(
            f"The prediction for row {block.columns.index[index]} is {predicted[index]}."
        )
    return predicted, values.is_unseen


def collect_predictions(
    scorer: Scorer, rows: RowSelection, response: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the actual and the predicted values of `response` for `rows`."""

    def stack_values(block: Block) -> np.ndarray:
        actual = block.columns.get(response, NUMBER)
        predicted, _ = predict_block(scorer, block)
        return np.column_stack([actual, predicted])

    actual, predicted = rows.collect(stack_values, len(scorer.design.variables)).T
    return actual, predicted
