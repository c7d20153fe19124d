"""Ridge regression, the lasso and the elastic net, with glmnet's objective."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.types import is_list_like

from ..._typing import Data, FamilyName, FoldSpec
from ...data.design.builder import check_design_size, fit_design
from ...data.table.rows import RowSelection
from ...errors import SettingError, check_choice, check_number
from ...formatting import format_significant
from ...plot_specs import LinePlot, Plot
from ...scoring.design import Design
from ...scoring.formula.terms import Formula
from ...scoring.runtime.scorer import Scorer, UnseenPolicy
from ...scoring.serialization import stored_field, stored_record
from ..base.capabilities import Capabilities
from ..base.estimator import Model
from ..base.fit_result import FitResult
from ..base.report import ModelReport
from ..base.summary_text import SummaryText, align_columns, format_number
from ..linear.coefficient_plot import build_coefficient_plots
from ..linear.scorer import INTERCEPT, build_linear_scorer
from .constraints import (
    CONSTRAINT_PARAMETERS,
    ColumnValues,
    build_constraints,
    check_constraint_params,
    find_constrained_variables,
    has_constraints,
)
from .paths import (
    PathSolver,
    PathSpec,
    RegularizationPath,
    SelectionRule,
    choose_solver,
    fit_path,
    needs_cross_validation,
)

_MAX_LAMBDA = 1e300  # near the float64 maximum, so that it rejects infinity


@stored_record("elastic_net", kw_only=True)
class ElasticNetFit(FitResult):
    """The fit result of an `ElasticNet`, a `Lasso` or a `Ridge`."""

    design: Design = stored_field("design")
    coefficients: pd.DataFrame = stored_field("coefficients")
    path: pd.DataFrame = stored_field("path")
    coefficient_path: pd.DataFrame = stored_field("coefficient_path")
    chosen_lambda: float = stored_field("lambda")
    lambda_min: float = stored_field("lambda_min")
    lambda_1se: float = stored_field("lambda_1se")


class ElasticNet(Model):
    """Least squares or a GLM with the elastic-net penalty, with lambda on glmnet's scale.

    Parameters
    ----------
    formula : str, optional
        As in `OLS`.
    l1_ratio : float, default 0.5
        glmnet's alpha: 0 is ridge regression, and 1 is the lasso.
    lambdas : float or array-like, optional
        The grid of penalties. A single value disables cross-validation. The default is glmnet's
        grid, extended while its last value has the minimum cross-validation error.
    cv : int, array-like or iterable of (train, test) pairs, default 10
        The number of folds, a fold label for each row, or scikit-learn's index pairs.
    rule : {"min", "1se"}, default "min"
        Select the lambda with the minimum cross-validation error, or the largest lambda within
        one standard error of that minimum.
    family : str, default "gaussian"
        As in `GLM`.
    link : str, optional
        As in `GLM`.
    power, theta : float, optional
        As in `GLM`.
    penalty_factor : array-like or mapping of str to float, optional
        The multiplier of each column's penalty: a dict by term or column, or one value per
        column. 0 leaves a column unpenalised, and infinity excludes it.
    lower_limits, upper_limits : float, array-like or mapping of str to float, optional
        Bounds on the coefficients, which must include zero: one value for all columns, or values
        in the forms that `penalty_factor` takes. Bounds and penalty factors rule out the fastest
        solvers, including the sparse solver for factors with many levels.
    random_state : int or None, default 0
        The seed of the fold assignment.
    impute : bool, default False
        As in `OLS`.
    unseen : str, default "error"
        As in `OLS`.

    Attributes
    ----------
    coefficients_ : pandas.DataFrame
        The estimates at the selected lambda, and the standard deviation of each column.
    lambda_ : float
        The selected lambda.
    lambda_min_, lambda_1se_ : float
        The lambdas that the rules "min" and "1se" select.
    path_ : pandas.DataFrame
        One row per lambda, with `cv_mse` or `cv_deviance`, `cv_se` and `nonzero`.
    coefficient_path_ : pandas.DataFrame
        The coefficients at each lambda.
    """

    short_name = "elasticnet"
    fit_type = ElasticNetFit
    # Defaults for models that were pickled before these parameters existed.
    penalty_factor: ColumnValues = None
    lower_limits: ColumnValues = None
    upper_limits: ColumnValues = None

    fit_: ElasticNetFit
    coefficients_: pd.DataFrame
    path_: pd.DataFrame
    coefficient_path_: pd.DataFrame
    lambda_min_: float
    lambda_1se_: float

    def __init__(
        self,
        formula: str | None = None,
        l1_ratio: float = 0.5,
        lambdas: ArrayLike | None = None,
        cv: FoldSpec = 10,
        rule: SelectionRule = "min",
        *,
        family: FamilyName = "gaussian",
        link: str | None = None,
        power: float | None = None,
        theta: float | None = None,
        penalty_factor: ColumnValues = None,
        lower_limits: ColumnValues = None,
        upper_limits: ColumnValues = None,
        random_state: int | None = 0,
        impute: bool = False,
        unseen: UnseenPolicy = "error",
    ) -> None:
        self.formula = formula
        self.l1_ratio = l1_ratio
        self.lambdas = lambdas
        self.cv = cv
        self.rule = rule
        self.family = family
        self.link = link
        self.power = power
        self.theta = theta
        self.penalty_factor = penalty_factor
        self.lower_limits = lower_limits
        self.upper_limits = upper_limits
        self.random_state = random_state
        self.impute = impute
        self.unseen = unseen

    def check_settings(self) -> None:
        """Raise `SettingError` if a parameter is invalid."""
        super().check_settings()
        check_number("l1_ratio", self.l1_ratio, 0, 1)
        check_constraint_params(self._constraint_params)
        check_choice("rule", self.rule, ("min", "1se"))
        if self.lambdas is not None:
            if not np.size(self.lambdas):
                raise SettingError(
                    "lambdas is empty. Pass at least one value, or None for the default grid."
                )
            for lam in np.ravel(self.lambdas).tolist():
                check_number("Each lambda", lam, 0, _MAX_LAMBDA)
        if not is_list_like(self.cv) and (self.lambdas is None or np.size(self.lambdas) > 1):
            check_number("cv", self.cv, 2, integer=True)

    @property
    def capabilities(self) -> Capabilities:
        """Only least squares runs out of core, and only an L1 penalty selects terms."""
        return Capabilities(
            supports_out_of_core=self.distribution.is_least_squares, selects_terms=self.l1_ratio > 0
        )

    def validate_design(self, design: Design, rows: RowSelection) -> None:
        """Raise `LimitError` if the design is too large for the solver that would fit it.

        Parameters
        ----------
        design : Design
            The fitted design.
        rows : RowSelection
            The training rows.
        """
        if self._choose_solver_type(design).requires_dense_design:
            check_design_size(design, rows)

    @property
    def lambda_(self) -> float:
        """The lambda that `rule` selected."""
        return self.fit_.chosen_lambda

    def _get_required_variables(self, formulas: list[Formula]) -> list[str]:
        return find_constrained_variables(self._constraint_params, formulas[0])

    @property
    def _constraint_params(self) -> dict[str, ColumnValues]:
        params = {}
        for name in CONSTRAINT_PARAMETERS:
            value = getattr(self, name)
            params[name] = value.to_dict() if isinstance(value, pd.Series) else value
        return params

    def _choose_solver_type(self, design: Design) -> type[PathSolver]:
        return choose_solver(design, self.distribution, has_constraints(self._constraint_params))

    def _build_solver(
        self, rows: RowSelection, design: Design, is_fold_fit: bool = False
    ) -> PathSolver:
        constraints = build_constraints(
            self._constraint_params, design, check_names=rows.is_full_fit
        )
        spec = PathSpec(
            rows=rows,
            design=design,
            family=self.distribution,
            l1_ratio=self.l1_ratio,
            constraints=constraints,
            is_fold_fit=is_fold_fit,
        )
        return self._choose_solver_type(design)(spec)

    def _fit_path(
        self, rows: RowSelection, formula: Formula, is_fold_fit: bool = False
    ) -> tuple[PathSolver, RegularizationPath]:
        lambdas = None
        if self.lambdas is not None:
            lambdas = np.unique(np.asarray(self.lambdas, float))[::-1]
        design = fit_design(rows, formula)
        if needs_cross_validation(lambdas):
            rows = rows.assign_folds(self.cv, self.random_state or 0)
        solver = self._build_solver(rows, design, is_fold_fit)
        return solver, fit_path(solver, lambdas)

    def _fit_scorer(self, rows: RowSelection, formulas: list[Formula]) -> Scorer:
        solver, path = self._fit_path(rows, formulas[0], is_fold_fit=True)
        coefficients = path.coefficients[path.select_index(self.rule)]
        return build_linear_scorer(solver.spec.design, coefficients, self.unseen)

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> ElasticNetFit:
        solver, path = self._fit_path(rows, formulas[0])
        design = solver.spec.design
        selected_index = path.select_index(self.rule)
        selected_lambda = float(path.lambdas[selected_index])
        coefficients = path.coefficients[selected_index]

        terms = pd.Index([INTERCEPT, *design.column_names], name="term")
        first_term = 0 if design.intercept else 1
        coefficient_table = pd.DataFrame(
            {"estimate": coefficients, "column_sd": solver.get_standard_deviations()}, terms
        )
        path_table = pd.DataFrame(
            {
                "lambda": path.lambdas,
                f"cv_{solver.loss_name}": path.cv_errors,
                "cv_se": path.cv_standard_errors,
                "nonzero": np.count_nonzero(path.coefficients[:, 1:], axis=1),
            }
        )
        coefficient_path = pd.DataFrame(
            path.coefficients[:, first_term:],
            pd.Index(path.lambdas, name="lambda"),
            terms[first_term:],
        )
        return ElasticNetFit(
            scorer=build_linear_scorer(design, coefficients, self.unseen),
            formula=str(formulas[0]),
            n_parameters=solver.compute_degrees_of_freedom(selected_lambda, coefficients),
            design=design,
            coefficients=coefficient_table[first_term:],
            path=path_table,
            coefficient_path=coefficient_path,
            chosen_lambda=selected_lambda,
            lambda_min=float(path.lambdas[path.select_index("min")]),
            lambda_1se=float(path.lambdas[path.select_index("1se")]),
        )

    def coefficients_at(self, lam: float, data: Data | None = None) -> pd.Series:
        """Compute the exact coefficients at any lambda, without interpolation.

        Parameters
        ----------
        lam : float
            The penalty.
        data : DataFrame or path, optional
            The training data. A saved model requires it if `lam` is not in `path_`.

        Returns
        -------
        pandas.Series
            The estimates, by term.
        """
        check_number("lambda", lam, 0, _MAX_LAMBDA)
        path = self.coefficient_path_
        if lam in path.index:
            return path.loc[lam].rename("estimate")
        design = self.fit_.design
        lambdas = np.append(path.index[path.index > lam], lam)
        solver = self._build_solver(self.get_training_rows(data), design)
        coefficients = solver.solve_path(lambdas)[-1]
        first_term = 0 if design.intercept else 1
        return pd.Series(coefficients[first_term:], path.columns, name="estimate")

    def get_resolved_params(self) -> dict[str, object]:
        """Return the parameters that a study logs.

        Returns
        -------
        dict
            The parameters, with `l1_ratio` and the selected lambda.
        """
        return {**super().get_resolved_params(), "l1_ratio": self.l1_ratio, "lambda": self.lambda_}

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Build the metrics, tables and plots that a study logs for this model.

        The number of non-zero coefficients, the tables, and plots of the coefficients, their
        path and the cross-validation curve.
        """
        coefficient_plots = build_coefficient_plots(self.scorer_, self.coefficients_, rows)
        return ModelReport(
            metrics={"n_coefficients": int((self.coefficients_["estimate"] != 0).sum())},
            tables=self.tables(),
            long_tables=("coefficient_path",),
            plots=coefficient_plots | self._build_path_plots(),
            notes=tuple(self._build_grid_notes()),
        )

    def _build_path_plots(self) -> dict[str, Plot]:
        if len(self.path_) < 2:
            return {}
        is_plotted = (self.path_["lambda"] > 0).to_numpy()  # the axis is logarithmic
        path = self.path_[is_plotted]
        log_lambdas = np.log10(path["lambda"])
        reference_line = np.log10(self.lambda_) if self.lambda_ else None
        lambda_text = format_significant(self.lambda_, 4)
        x_label = f"log10(lambda); the dashed line is the chosen {lambda_text}"
        deviations = self.coefficients_["column_sd"].to_numpy()
        standardized_path = (self.coefficient_path_ * deviations).loc[is_plotted, deviations > 0]
        return {
            "coefficient_path": LinePlot(
                "coefficient path",
                axis_labels=(x_label, "Standardised coefficient"),
                lines=standardized_path.set_axis(log_lambdas),
                reference_line=reference_line,
            ),
            "cv_curve": LinePlot(
                "cross-validation error, ± one standard error",
                axis_labels=(
                    x_label,
                    "Mean squared error" if "cv_mse" in path else "Mean deviance",
                ),
                lines=path.iloc[:, [1]].set_axis(log_lambdas),
                half_width=path["cv_se"].to_numpy(),
                reference_line=reference_line,
            ),
        }

    def _build_grid_notes(self) -> list[str]:
        """Return a note if the selected lambda is an endpoint of a user-supplied grid."""
        grid = self.path_["lambda"]
        is_user_grid = self.lambdas is not None and len(grid) > 1
        if not (is_user_grid and self.lambda_ > 0):
            return []
        if self.lambda_ == grid.iloc[0]:
            endpoint = "largest"
            direction = "more"
        elif self.lambda_ == grid.iloc[-1]:
            endpoint = "smallest"
            direction = "less"
        else:
            return []
        return [
            f"The chosen lambda, {format_significant(self.lambda_, 4)}, is at the end of the grid "
            f"(the {endpoint}), so {direction} shrinkage may do better. "
            "Pass a wider grid as lambdas."
        ]

    def summary(self) -> SummaryText:
        """Summarise the fit.

        Returns
        -------
        SummaryText
            The lambda and the cross-validation error of each rule, and the non-zero coefficients.
        """
        path = self.path_.set_index("lambda")
        loss_heading = "CV MSE" if "cv_mse" in path else "CV deviance"
        rule_table = [["", "Lambda", loss_heading, "SE", "Nonzero"]]
        for rule, lam in (("min", self.lambda_min_), ("1se", self.lambda_1se_)):
            rule_table.append([rule, format_number(lam), *map(format_number, path.loc[lam])])
        estimates = self.coefficients_["estimate"]
        nonzero_rows = [
            [term, format_number(estimate, 5)] for term, estimate in estimates.items() if estimate
        ]
        return SummaryText.from_lines(
            f"{type(self).__name__} (alpha = {self.l1_ratio:g}): {self.formula_}",
            None if self.distribution.is_least_squares else self.distribution.description,
            "\n" + align_columns(rule_table) if len(path) > 1 else None,
            f"\nCoefficients at lambda = {format_number(self.lambda_)} "
            f"({(estimates == 0).sum()} at zero are not shown):",
            align_columns([["", "Estimate"], *nonzero_rows]),
            *(f"\n{note}" for note in self._build_grid_notes()),
        )


class _FixedRatioElasticNet(ElasticNet):
    """An elastic net whose `l1_ratio` is a class attribute.

    scikit-learn reads the parameters from the constructor, so this one omits `l1_ratio`.
    """

    def __init__(
        self,
        formula: str | None = None,
        lambdas: ArrayLike | None = None,
        cv: FoldSpec = 10,
        rule: SelectionRule = "min",
        *,
        family: FamilyName = "gaussian",
        link: str | None = None,
        power: float | None = None,
        theta: float | None = None,
        penalty_factor: ColumnValues = None,
        lower_limits: ColumnValues = None,
        upper_limits: ColumnValues = None,
        random_state: int | None = 0,
        impute: bool = False,
        unseen: UnseenPolicy = "error",
    ) -> None:
        self.formula = formula
        self.lambdas = lambdas
        self.cv = cv
        self.rule = rule
        self.family = family
        self.link = link
        self.power = power
        self.theta = theta
        self.penalty_factor = penalty_factor
        self.lower_limits = lower_limits
        self.upper_limits = upper_limits
        self.random_state = random_state
        self.impute = impute
        self.unseen = unseen


class Ridge(_FixedRatioElasticNet):
    """Ridge regression: `ElasticNet` with `l1_ratio=0`.

    Parameters
    ----------
    formula, lambdas, cv, rule, family, link, power, theta
        As in `ElasticNet`.
    penalty_factor, lower_limits, upper_limits, random_state, impute, unseen
        As in `ElasticNet`.

    Attributes
    ----------
    coefficients_, lambda_, lambda_min_, lambda_1se_, path_, coefficient_path_
        As in `ElasticNet`.
    """

    short_name = "ridge"
    l1_ratio = 0.0


class Lasso(_FixedRatioElasticNet):
    """The lasso: `ElasticNet` with `l1_ratio=1`.

    Parameters
    ----------
    formula, lambdas, cv, rule, family, link, power, theta
        As in `ElasticNet`.
    penalty_factor, lower_limits, upper_limits, random_state, impute, unseen
        As in `ElasticNet`.

    Attributes
    ----------
    coefficients_, lambda_, lambda_min_, lambda_1se_, path_, coefficient_path_
        As in `ElasticNet`.
    """

    short_name = "lasso"
    l1_ratio = 1.0
