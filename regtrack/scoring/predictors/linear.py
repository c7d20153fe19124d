"""Predictions and intervals from a linear model's coefficients."""

from collections.abc import Iterator
from typing import override

import numpy as np

from ...errors import SettingError
from ..design import Design, Interval, VariableValues
from ..serialization import stored_field, stored_record
from .base import Predictor
from .conformal import NO_PREDICTION_INTERVALS_MESSAGE

# The elements in a block of the model matrix: 8 MB, near the size of a processor's cache.
_BLOCK_ELEMENTS = 2**20
# The fewest rows in a block, which bounds the per-block overhead. A judgement.
_MIN_BLOCK_ROWS = 256


@stored_record("linear")
class Linear(Predictor):
    """A linear predictor. The intercept is first, and an absent or aliased coefficient is 0."""

    coefficients: np.ndarray = stored_field("coefficients")

    @override
    def predict(self, design: Design, values: VariableValues) -> np.ndarray:
        return np.concatenate(list(iter_block_products(design, values, self.coefficients)))


@stored_record("linear_intervals")
class LinearIntervals:
    """Wald intervals from the t distribution, or from the normal if `df` is infinite.

    Attributes
    ----------
    covariance_factor : numpy.ndarray
        A matrix S such that S S' is the coefficients' covariance.
    sigma : float or None
        The residual standard deviation, or None if the family is not Gaussian.
    df : float
        The degrees of freedom of the coefficients' covariance.
    noise_df : float or None
        The degrees of freedom of `sigma`, if clustering makes `df` smaller.
    by_level : dict of str to numpy.ndarray
        For each random intercept, the variance that each level adds, then that of an unseen level.
    """

    covariance_factor: np.ndarray = stored_field("covariance_root")
    sigma: float | None = stored_field("sigma")
    df: float = stored_field("df")
    noise_df: float | None = stored_field("noise_df", default=None)
    by_level: dict[str, np.ndarray] = stored_field("by_level", default_factory=dict)

    def compute_bounds(
        self,
        design: Design,
        values: VariableValues,
        predictions: np.ndarray,
        interval: Interval,
        level: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's lower and upper bounds, on the link scale."""
        from scipy.special import stdtrit

        if interval == "prediction" and self.sigma is None:
            raise SettingError(NO_PREDICTION_INTERVALS_MESSAGE)
        blocks = iter_block_products(design, values, self.covariance_factor)
        variance = np.concatenate([np.einsum("ij,ij->i", block, block) for block in blocks])
        for label, level_variances in self.by_level.items():
            variance += level_variances[values.by_label[label]]
        df: float | np.ndarray = self.df
        if interval == "prediction":
            noise_variance = (self.sigma or 0.0) ** 2
            if self.noise_df and noise_variance:
                # The Welch-Satterthwaite approximation for a sum of two variances.
                denominator = variance**2 / self.df + noise_variance**2 / self.noise_df
                df = (variance + noise_variance) ** 2 / denominator
            variance += noise_variance
        half_width = stdtrit(df, (1 + level) / 2) * np.sqrt(variance)
        return predictions - half_width, predictions + half_width


def iter_block_products(
    design: Design, values: VariableValues, coefficients: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield `[1 X] @ coefficients` for successive blocks of rows.

    A high-cardinality factor's coefficients are looked up by code, without indicator columns.
    """
    partition = design.partition
    lookup_tables = {}
    for (label, drops_base), column_range in partition.factor_ranges.items():
        first_code = int(drops_base)
        level_effects = coefficients[column_range.start + 1 : column_range.stop + 1]
        fractions = np.array(design.variables[label].level_fractions[first_code:])
        average_effect = fractions @ level_effects
        base_effect = np.zeros_like(level_effects[:first_code])
        lookup_tables[label] = np.concatenate([base_effect, level_effects, [average_effect]])
    if partition.factor_ranges:
        dense_coefficients = coefficients[partition.dense_indices]
    else:
        dense_coefficients = coefficients[1:]
    dense_design = partition.dense_design
    for block in _split_rows(values, dense_design.column_count + np.size(coefficients[0])):
        product = dense_design.build_matrix(block) @ dense_coefficients + coefficients[0]
        for label, lookup_table in lookup_tables.items():
            product += lookup_table[block.by_label[label]]
        yield product


def iter_matrix_blocks(design: Design, values: VariableValues) -> Iterator[np.ndarray]:
    """Return an iterator over the model matrix, in blocks of rows."""
    return map(design.build_matrix, _split_rows(values, design.column_count))


def _split_rows(values: VariableValues, column_count: int) -> Iterator[VariableValues]:
    """Split `values` into blocks whose model matrices have about `_BLOCK_ELEMENTS` elements."""
    row_count = len(values.offset)
    block_rows = max(_MIN_BLOCK_ROWS, _BLOCK_ELEMENTS // (column_count + 1))
    if row_count <= block_rows:
        yield values
        return
    for start in range(0, row_count, block_rows):
        yield values.take(slice(start, start + block_rows))
