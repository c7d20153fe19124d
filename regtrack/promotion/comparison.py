"""A paired comparison of a champion's and a challenger's errors, with a confidence interval."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import stdtrit

from ..evaluation.error_sums import ErrorSums
from ..evaluation.metrics import RMSE, Metric

# The fewest rows on which two models are compared. A judgement.
MIN_ROWS = 5
# The fraction of rows that only the challenger may fail to score, and the number of such rows
# that is allowed however small the sample is. Both are judgements.
_MAX_UNSCORED_FRACTION = 0.05
_ALLOWED_UNSCORED_ROWS = 2
# Jackknife blocks for a user's metric function, which is called once per block. A judgement.
_MAX_JACKKNIFE_BLOCKS = 50


@dataclass(frozen=True)
class ModelComparison:
    """Two models' errors on the same rows, or the reason that they could not be compared.

    The field names are public: they are keys of `--json` and of the tag `regtrack.evidence`.

    Attributes
    ----------
    champion_version : str
        The champion's version number.
    rows : int
        The number of rows compared.
    rows_left_out : int
        The number of rows excluded from the comparison.
    champion_rmse, challenger_rmse : float or None
        Each model's RMSE, whatever `metric` is.
    obstacle : str
        Why the models could not be compared, or an empty string.
    caveats : list of str
        The limitations of the comparison.
    diff : float or None
        How much worse the challenger's `metric` is. A negative value favours the challenger.
    diff_low, diff_high : float or None
        The paired 95% confidence interval of `diff`.
    rows_unscored : int
        The number of compared rows that only the champion could score.
    metric : str
        The name of the metric that decides the comparison.
    champion_value, challenger_value : float or None
        Each model's value of `metric`.
    """

    champion_version: str
    rows: int = 0
    rows_left_out: int = 0
    champion_rmse: float | None = None
    challenger_rmse: float | None = None
    obstacle: str = ""
    caveats: list[str] = field(default_factory=list)
    diff: float | None = None
    diff_low: float | None = None
    diff_high: float | None = None
    rows_unscored: int = 0
    metric: str = RMSE.name
    champion_value: float | None = None
    challenger_value: float | None = None


@dataclass(frozen=True, kw_only=True)
class PairedPredictions:
    """Both models' predictions for the rows that neither was trained on."""

    actual: np.ndarray
    champion: np.ndarray
    challenger: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray  # rows with the same label may have correlated errors

    def take(self, rows: np.ndarray) -> PairedPredictions:
        """Return the rows that the mask or indices `rows` select."""
        return PairedPredictions(
            actual=self.actual[rows],
            champion=self.champion[rows],
            challenger=self.challenger[rows],
            weights=self.weights[rows],
            clusters=self.clusters[rows],
        )


def compare_predictions(
    champion_version: str,
    predictions: PairedPredictions,
    excluded_row_count: int,
    caveats: list[str],
    metric: Metric = RMSE,
    is_rejected: np.ndarray | None = None,
) -> ModelComparison:
    """Compare two models on the rows that the champion can score.

    Parameters
    ----------
    champion_version : str
        The champion's version number.
    predictions : PairedPredictions
        The responses and both models' predictions.
    excluded_row_count : int
        The number of rows that the caller has already excluded.
    caveats : list of str
        The caller's caveats, which come first in the result.
    metric : Metric
        The metric to compare.
    is_rejected : numpy.ndarray, optional
        A mask of the rows that the challenger, unlike the champion, scores only with
        `unseen="average"`.
    """
    is_usable = np.isfinite(predictions.actual) & (predictions.weights > 0)
    is_compared = is_usable & np.isfinite(predictions.champion)
    skipped_count = int((is_usable & ~is_compared & np.isfinite(predictions.challenger)).sum())
    if skipped_count:
        caveat = f"{skipped_count:,} rows that the champion cannot score were excluded."
        caveats = [*caveats, caveat]
    row_count = int(is_compared.sum())
    excluded_row_count += int((~is_compared).sum())
    comparison = ModelComparison(
        champion_version=champion_version,
        rows=row_count,
        rows_left_out=excluded_row_count,
        caveats=caveats,
        metric=metric.name,
    )
    if row_count < MIN_ROWS:
        reason = (
            f"only {row_count} rows are new to both models and can be scored by the champion "
            f"({excluded_row_count:,} were excluded), and at least {MIN_ROWS} are required. Pass "
            "new rows in the data argument"
        )
        return replace(comparison, obstacle=reason)

    predictions = predictions.take(is_compared)
    family = metric.family
    if family and (invalid_count := int((~family.is_valid_response(predictions.actual)).sum())):
        reason = f"{invalid_count:,} of the responses are outside the {family.name} family's range"
        return replace(comparison, obstacle=reason)

    is_missing = np.isnan(predictions.challenger)
    with np.errstate(over="ignore"):
        is_infinite = np.isinf(predictions.challenger**2)  # its squared error must be finite too
    is_unseen = ~is_missing & (False if is_rejected is None else is_rejected[is_compared])
    unscored_count = int((is_missing | is_infinite | is_unseen).sum())
    comparison = replace(comparison, rows_unscored=unscored_count)
    max_unscored_count = max(_MAX_UNSCORED_FRACTION * row_count, _ALLOWED_UNSCORED_ROWS)
    if is_infinite.any() or unscored_count > max_unscored_count:
        problem = "an infinite prediction" if is_infinite.any() else "no prediction"
        problem_count = is_infinite.sum() or unscored_count
        reason = (
            f"it returns {problem} for {problem_count:,} of the {row_count:,} rows that the "
            "champion scores"
        )
        if is_unseen.any():
            reason += f" ({is_unseen.sum():,} have unseen levels or combinations of levels)"
        return replace(comparison, obstacle=reason)

    if is_unseen.any():
        comparison = _add_caveat(
            comparison,
            f"When served, it would reject {is_unseen.sum():,} rows with unseen levels or "
            "combinations of levels. They were scored with unseen='average'.",
        )
    if is_missing.any():
        predictions = _impute_challenger_predictions(predictions, is_missing)
        comparison = _add_caveat(
            comparison,
            f"It returns no prediction for {is_missing.sum():,} rows. On those it is assigned the "
            "larger of the champion's error and the error of predicting the mean.",
        )
    return _add_error_estimates(comparison, predictions, metric)


def _add_caveat(comparison: ModelComparison, caveat: str) -> ModelComparison:
    return replace(comparison, caveats=[*comparison.caveats, caveat])


def _impute_challenger_predictions(
    predictions: PairedPredictions, is_missing: np.ndarray
) -> PairedPredictions:
    """Replace missing predictions with the worse of the champion's prediction and the mean."""
    actual = predictions.actual
    mean = np.average(actual, weights=predictions.weights)
    is_mean_worse = np.abs(actual - mean) > np.abs(actual - predictions.champion)
    imputed = np.where(is_mean_worse, mean, predictions.champion)
    return replace(predictions, challenger=np.where(is_missing, imputed, predictions.challenger))


def _add_error_estimates(
    comparison: ModelComparison, predictions: PairedPredictions, metric: Metric
) -> ModelComparison:
    """Add both models' errors, their difference and its cluster-robust t interval."""
    actual = predictions.actual
    weights = predictions.weights
    blocks = np.unique(predictions.clusters, return_inverse=True)[1]
    if metric.function:
        blocks = blocks % _MAX_JACKKNIFE_BLOCKS
    champion_losses, weight_sums = metric.compute_block_losses(
        actual, predictions.champion, weights, blocks
    )
    challenger_losses, _ = metric.compute_block_losses(
        actual, predictions.challenger, weights, blocks
    )
    block_fractions = weight_sums / weight_sums.sum()
    champion_mean = float(block_fractions @ champion_losses)
    challenger_mean = float(block_fractions @ challenger_losses)
    champion_error = metric.compute_error(champion_mean)
    challenger_error = metric.compute_error(challenger_mean)
    comparison = replace(
        comparison,
        champion_rmse=ErrorSums.from_predictions(actual, predictions.champion, weights).rmse,
        challenger_rmse=ErrorSums.from_predictions(actual, predictions.challenger, weights).rmse,
        champion_value=metric.to_reported_value(champion_error),
        challenger_value=metric.to_reported_value(challenger_error),
        diff=challenger_error - champion_error,
    )
    if len(block_fractions) < 2:
        return _add_caveat(
            comparison,
            "All rows have the same group or time, so the difference has no confidence interval.",
        )

    if min(champion_mean, challenger_mean) < 0 or metric.higher_is_better:
        # A ratio of scores has no meaning, so the interval is for the difference.
        deviations = challenger_losses - champion_losses - challenger_mean + champion_mean
        half_width = _compute_half_width(block_fractions * deviations)
        lower_loss = challenger_mean - half_width
        upper_loss = challenger_mean + half_width
    else:
        # The delta method on the log ratio, so that neither bound implies a negative error.
        relative_challenger_losses = challenger_losses / (challenger_mean or 1)
        relative_champion_losses = champion_losses / (champion_mean or 1)
        deviations = relative_challenger_losses - relative_champion_losses
        factor = np.exp(_compute_half_width(block_fractions * deviations))
        lower_loss = challenger_mean / factor
        upper_loss = challenger_mean * factor
    return replace(
        comparison,
        diff_low=metric.compute_error(lower_loss) - champion_error,
        diff_high=metric.compute_error(upper_loss) - champion_error,
    )


def _compute_half_width(influences: np.ndarray) -> float:
    """Return the half-width of a 95% t interval, from each block's influence on the estimate."""
    block_count = len(influences)
    standard_error = (block_count * np.var(influences, ddof=1)) ** 0.5
    return float(stdtrit(block_count - 1, 0.975) * standard_error)
