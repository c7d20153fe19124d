"""Analysis of variance and of deviance: between nested models, or by term.

A model with `se` or `cluster` gets Wald tests of the same hypotheses, on its robust covariance.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Literal, cast

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from ..._typing import Data
from ...data.design.blocks import encode_rows
from ...data.design.builder import build_model_matrix, compute_gram_factor
from ...data.io.training_schema import WEIGHTS_COLUMN
from ...data.table.rows import RowSelection
from ...data.table.table import Block
from ...errors import RegtrackWarning, SettingError, format_names
from ...scoring.design import CodedTerm
from ...scoring.formula.parser import deparse
from ...solvers.families import GAUSSIAN
from ...solvers.glm.newton import compute_covariance_factor, fit_glm, fit_null_model
from ...solvers.linear.gram_factor import GramFactor, compute_r_factor
from ...solvers.linear.least_squares import solve_least_squares
from ...solvers.linear.wald import CoefficientEstimates
from ..base.estimator import Model
from .anova_table import (
    WaldTest,
    build_anova_table,
    build_model_table,
    build_test_columns,
    get_residual_deviance,
)
from .classical import ClassicalModel
from .coefficients import CoefficientFit
from .diagnostics import get_coefficient_fit
from .glm_result import GLMFit
from .robust_covariance import compute_robust_factor
from .scorer import INTERCEPT

_ANOVA_TYPES = {1: 1, "I": 1, 2: 2, "II": 2}
# Consecutive terms share a submodel, and each holds a square matrix. The limit is a judgement.
_MAX_CACHED_SUBMODELS = 8


@dataclass(frozen=True, kw_only=True)
class _Submodel:
    """A fit on a subset of a model's terms. Its arrays cover the intercept and all the columns."""

    is_estimable: np.ndarray
    deviance: float
    beta: np.ndarray
    inverse_factor: np.ndarray  # W, with W W' the inverse of the weighted X'X


def anova(
    *models: Model, type: Literal[1, 2, "I", "II"] | None = None, data: Data | None = None
) -> pd.DataFrame:
    """Test nested models against each other, or test the terms of one model.

    The tests are F tests, or chi-square tests if the family fixes the dispersion. With `se` or
    `cluster` they are Wald tests, as `lmtest::waldtest` and `car::Anova` give with that covariance.

    Parameters
    ----------
    *models : OLS, GLM or Stepwise
        Fitted nested models, which are compared from the smallest to the largest. A single model
        is tested against the null model.
    type : {1, 2, "I", "II"}, optional
        Test each term of a single model. Type 1 adds each term to those before it, as R's `anova`.
        Type 2 adds it to all the terms that do not contain it, as `car::Anova`.
    data : DataFrame, optional
        The training frame. Only a saved or pickled model needs it.

    Returns
    -------
    DataFrame
        A row for each model or term, with `df`, `sum_sq` or `deviance`, `statistic` and `p_value`.
        Wald tests add `df_denominator`, the denominator degrees of freedom of F.
    """
    if not models:
        raise SettingError("anova() needs at least one fitted model.")
    models_by_rank = sorted(
        cast("Sequence[ClassicalModel]", models),
        key=lambda model: get_coefficient_fit(model, "anova()").rank,
    )
    if type is None:
        table = _compare_models(models_by_rank, data)
    elif type not in tuple(_ANOVA_TYPES):
        raise SettingError(f"anova() supports type=1 and type=2; got type={type!r}.")
    elif len(models) > 1:
        raise SettingError(
            f"anova(type={type!r}) tests the terms of one model; got {len(models)} models. "
            "Omit type to compare them."
        )
    else:
        table = _test_terms(
            models_by_rank[0], models_by_rank[0].get_training_rows(data), _ANOVA_TYPES[type]
        )
    if "df_denominator" in table:
        untested = table.index[table["df_denominator"].notna() & table["statistic"].isna()]
        if len(untested):
            warnings.warn(
                f"There is no Wald test for {format_names(untested)}: the robust covariance of the "
                "tested coefficients is singular. That happens when they outnumber the clusters "
                "minus one, or include an effect for each cluster.",
                RegtrackWarning,
                stacklevel=2,
            )
    return table


def _compare_models(models: Sequence[ClassicalModel], data: Data | None) -> pd.DataFrame:
    """Test each model against the one before it. A Wald test uses the larger one's covariance."""
    fits = [model.fit_ for model in models]
    if len(fits) == 1:
        return build_anova_table(fits[0])
    get_rows = cache(partial(models[-1].get_training_rows, data))
    wald_tests = []
    for small, large in itertools.pairwise(fits):
        _check_comparable(small, large)
        basis, origin = _embed_model(small, large, get_rows)
        if (estimates := large.get_robust_estimates()) is not None:
            chi_square = estimates.compute_wald(basis, origin)
            wald_tests.append(WaldTest(chi_square=chi_square, df_denominator=estimates.df))
    _check_same_covariance(models)
    return build_model_table(fits, wald_tests or None)


def _test_terms(model: ClassicalModel, rows: RowSelection, anova_type: int) -> pd.DataFrame:
    """Return the type 1 or type 2 test of each term of `model`."""
    fit = model.fit_
    terms = fit.design.terms
    fit_submodel = _make_submodel_fitter(fit, rows)
    estimates = fit.get_robust_estimates()
    changes = []
    wald_tests = []
    for index, term in enumerate(terms):
        base_terms = terms[:index]
        if anova_type == 2:
            base_terms = tuple(
                other for other in terms if not dict(term).keys() <= dict(other).keys()
            )
        small = fit_submodel(frozenset(base_terms))
        large = fit_submodel(frozenset([*base_terms, term]))
        df = large.is_estimable.sum() - small.is_estimable.sum()
        changes.append((df, small.deviance - large.deviance))
        if estimates is None:
            continue
        if anova_type == 1:
            wald_tests.append(_test_added_columns(model, rows, small, large))
        else:
            # The joint statistic of the term and the terms that contain it, minus the latter's.
            joint = estimates.compute_wald(_build_column_basis(fit, small.is_estimable))
            containing = estimates.compute_wald(_build_column_basis(fit, large.is_estimable))
            wald_tests.append(WaldTest(chi_square=joint - containing, df_denominator=estimates.df))
    labels = pd.Index(fit.design.term_labels, name="term")
    table = pd.DataFrame(changes, labels, ["df", "reduction"], dtype=float)
    tests = None if estimates is None else wald_tests
    table = pd.DataFrame(build_test_columns(fit, table["df"], table["reduction"], tests))
    table.loc["Residuals", table.columns[:2]] = fit.df_residual, get_residual_deviance(fit)
    return table.astype({"df": int})


def _test_added_columns(
    model: ClassicalModel, rows: RowSelection, small: _Submodel, large: _Submodel
) -> WaldTest:
    """Test the columns that `large` adds to `small`, on `large`'s robust covariance."""
    fit = model.fit_
    family = fit.distribution if isinstance(fit, GLMFit) else GAUSSIAN
    is_estimable = large.is_estimable
    rank = int(is_estimable.sum())
    factor, cluster_df = compute_robust_factor(
        rows,
        fit.design,
        family,
        large.beta,
        large.inverse_factor,
        se=model.se,
        cluster=model.cluster,
    )
    assert factor is not None
    residual_df = np.inf if family.has_fixed_dispersion else rows.row_count - rank
    estimates = CoefficientEstimates(
        large.beta[is_estimable],
        factor[is_estimable],
        fit.get_dispersion() ** 0.5 * large.inverse_factor[is_estimable],
        cluster_df or residual_df,
    )
    basis = np.eye(rank)[:, small.is_estimable[is_estimable]]
    return WaldTest(chi_square=estimates.compute_wald(basis), df_denominator=estimates.df)


def _make_submodel_fitter(
    fit: CoefficientFit, rows: RowSelection
) -> Callable[[frozenset[CodedTerm]], _Submodel]:
    """Return a function that fits the submodel with a subset of `fit`'s terms."""
    design = fit.design
    coefficient_count = design.column_count + 1
    if isinstance(fit, GLMFit):
        encoded = encode_rows(design, rows)
        null_model = fit_null_model(encoded.blocks, fit.distribution, design.intercept)

        def fit_by_likelihood(terms: frozenset[CodedTerm]) -> _Submodel:
            mask = fit.get_column_mask(terms)
            if not mask.any():  # a zero linear predictor is invalid under some links
                return _Submodel(
                    is_estimable=mask,
                    deviance=fit.null_deviance,
                    beta=np.zeros(coefficient_count),
                    inverse_factor=np.zeros((coefficient_count, 0)),
                )
            solution = fit_glm(encoded.blocks, fit.distribution, null_model, mask)
            centered_factor = compute_covariance_factor(encoded.blocks, solution)
            return _Submodel(
                is_estimable=solution.is_estimable,
                deviance=solution.deviance,
                beta=encoded.uncenter(solution.beta),
                inverse_factor=encoded.uncenter(centered_factor),
            )

        return lru_cache(_MAX_CACHED_SUBMODELS)(fit_by_likelihood)
    r_factor = compute_gram_factor(design, rows).build_uncentered_factor()

    def fit_by_least_squares(terms: frozenset[CodedTerm]) -> _Submodel:
        mask = fit.get_column_mask(terms)
        solution = solve_least_squares(r_factor[:, np.append(mask, True)])
        estimable_columns = np.flatnonzero(mask)[solution.estimable_columns]
        is_estimable = np.isin(np.arange(coefficient_count), estimable_columns)
        beta = np.zeros(coefficient_count)
        beta[is_estimable] = solution.coefficients
        inverse_factor = np.zeros((coefficient_count, estimable_columns.size))
        inverse_factor[is_estimable] = solution.covariance_factor
        return _Submodel(
            is_estimable=is_estimable,
            deviance=solution.rss,
            beta=beta,
            inverse_factor=inverse_factor,
        )

    return lru_cache(_MAX_CACHED_SUBMODELS)(fit_by_least_squares)


def _build_column_basis(fit: CoefficientFit, mask: np.ndarray) -> np.ndarray:
    """Return the columns of `fit` that `mask` selects, as combinations of its estimable ones."""
    names = np.array([INTERCEPT, *fit.design.column_names])
    is_estimable = fit.get_estimable_mask()
    basis = np.eye(len(names))[is_estimable]
    for index in np.flatnonzero(mask & ~is_estimable):
        weights = fit.aliases[names[index]]
        basis[:, index] = [weights.get(name, 0.0) for name in names[is_estimable]]
    return basis[:, mask]


def _embed_model(
    small: CoefficientFit, large: CoefficientFit, get_rows: Callable[[], RowSelection]
) -> tuple[np.ndarray, np.ndarray | float]:
    """Return a basis and an origin of `small` among `large`'s estimable coefficients.

    Raises SettingError if the models are not nested.
    """
    small_design = small.design
    large_design = large.design
    is_nested_by_name = (
        small_design.offsets == large_design.offsets
        and small_design.intercept <= large_design.intercept
        and set(small_design.column_names) <= set(large_design.column_names)
    )
    if not is_nested_by_name:  # as for x and poly(x, 2)
        return _embed_model_numerically(small, large, get_rows())
    scale = (get_residual_deviance(small) / small.n_rows) ** 0.5
    if not np.isclose(small.response_mean, large.response_mean, rtol=1e-9, atol=1e-12 * scale):
        raise SettingError(
            "anova() needs models that were fitted on the same rows with the same weights; "
            f"the means of {deparse(small_design.response)} are {small.response_mean:.10g} and "
            f"{large.response_mean:.10g}."
        )
    small_names = np.array([INTERCEPT, *small_design.column_names])[small.get_estimable_mask()]
    is_in_small = np.isin([INTERCEPT, *large_design.column_names], small_names)
    return _build_column_basis(large, is_in_small), 0.0


def _embed_model_numerically(
    small: CoefficientFit, large: CoefficientFit, rows: RowSelection
) -> tuple[np.ndarray, np.ndarray]:
    """Return `_embed_model`'s result by regressing `small`'s columns on `large`'s over `rows`."""
    small_design = small.design
    large_design = large.design

    def compute_block_factor(block: Block) -> GramFactor:
        large_matrix = build_model_matrix(large_design, block.columns)
        small_matrix = build_model_matrix(small_design, block.columns)
        # The difference of the offsets must be in the larger model's column space too.
        small_matrix[:, -1] -= large_matrix[:, -1]
        intercept = np.full((len(large_matrix), 1), float(small_design.intercept))
        joint_matrix = np.hstack([large_matrix[:, :-1], intercept, small_matrix])
        return GramFactor.from_matrix(joint_matrix, block.weights)

    column_count = small_design.column_count + large_design.column_count
    joint = GramFactor.merge(rows.map(compute_block_factor, column_count)).build_uncentered_factor()
    # Only the rank is needed, so any column can be the response.
    first_column = int(not large_design.intercept)
    with_response = np.column_stack([joint[:, first_column:], joint[:, 0]])
    if solve_least_squares(with_response).estimable_columns.size > large.rank:
        raise SettingError(f"'{small.formula}' is not nested in '{large.formula}' on these rows.")
    deviance = _make_submodel_fitter(small, rows)(frozenset(small_design.terms)).deviance
    if not np.isclose(deviance, get_residual_deviance(small), rtol=1e-6):
        raise SettingError(
            "anova() needs models that were fitted on the same rows with the same weights; "
            f"'{small.formula}' was not fitted on those of '{large.formula}'."
        )
    small_start = large_design.column_count + 1
    large_columns = joint[:, :small_start][:, large.get_estimable_mask()]
    small_columns = joint[:, small_start:][:, np.append(small.get_estimable_mask(), True)]
    r_factor = compute_r_factor(np.hstack([large_columns, small_columns]))[: large.rank]
    combinations = solve_triangular(r_factor[:, : large.rank], r_factor[:, large.rank :])
    return combinations[:, :-1], -combinations[:, -1]


def _check_comparable(small: CoefficientFit, large: CoefficientFit) -> None:
    """Raise SettingError, naming the difference, unless the fits describe the same response."""
    fits = (small, large)
    if small.design.response != large.design.response:
        responses = [deparse(fit.design.response) for fit in fits]
        if responses[0] != responses[1]:
            raise SettingError(
                f"anova() needs models with the same response; got {' and '.join(responses)}."
            )
        raise SettingError(
            f"anova() needs models that were fitted on the same rows; the transform in "
            f"{responses[0]} was fitted on different values."
        )
    if small.weights != large.weights:
        weights = [
            "an array" if fit.weights == WEIGHTS_COLUMN else repr(fit.weights) for fit in fits
        ]
        raise SettingError(
            f"anova() needs models with the same sample_weight; got {' and '.join(weights)}."
        )
    if small.n_rows != large.n_rows:
        is_due_to_dropping = small.n_rows + small.n_dropped == large.n_rows + large.n_dropped
        hint = "Drop incomplete rows before fitting." if is_due_to_dropping else "Use one table."
        raise SettingError(
            f"anova() needs models that were fitted on the same rows; these have {small.n_rows:,} "
            f"and {large.n_rows:,} rows. {hint}"
        )
    families = [_describe_family(fit) for fit in fits]
    if families[0] != families[1]:
        raise SettingError(
            "anova() needs models of one type, with the same family and link; "
            f"got {' and '.join(families)}."
        )


def _describe_family(fit: CoefficientFit) -> str:
    """Describe the family and link, which nested models must share. Theta may differ."""
    if not isinstance(fit, GLMFit):
        return "OLS"
    power = "" if fit.theta or fit.shape is None else f", power={fit.shape}"
    return f"GLM(family={fit.family!r}, link={fit.link!r}{power})"


def _check_same_covariance(models: Sequence[ClassicalModel]) -> None:
    """Raise SettingError if the tests would ignore a model's `se` or `cluster`.

    No test uses the smallest model's covariance, so that one may be classical.
    """
    settings = [
        f"se={model.se!r}" if model.cluster is None else f"cluster={model.cluster!r}"
        for model in models
    ]
    for index, setting in enumerate(settings):
        is_exempt = index == 0 and setting == "se='classical'"
        if setting != settings[-1] and not is_exempt:
            raise SettingError(
                f"anova() needs models with the same se and cluster; '{models[index].formula_}' "
                f"has {setting}, and '{models[-1].formula_}' has {settings[-1]}."
            )
