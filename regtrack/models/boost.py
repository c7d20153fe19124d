"""Self-tuning gradient-boosted trees, built on LightGBM."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from .._typing import FamilyName
from ..data.table.rows import RowSelection
from ..errors import SettingError, check_number, suggest_name
from ..parallel import Executor
from ..plot_specs import LinePlot, build_importance_plots
from ..scoring.design import Design
from ..scoring.formula.parser import get_column_names, quote
from ..scoring.formula.terms import Formula, LevelGrouping
from ..scoring.predictors.base_learners import AdditiveLearner
from ..scoring.predictors.boosted import BoostedTrees, serialize_booster
from ..scoring.runtime.scorer import Scorer, UnseenPolicy
from ..scoring.serialization import stored_field, stored_record
from ..solvers.ensemble.additive import Split
from ..solvers.ensemble.boosting import EVALUATION_INTERVAL, BoostingTuner, TunedEnsemble
from ..solvers.families import Family
from ..solvers.glm.blocks import Response
from ..solvers.glm.working_response import BoostingTarget
from .base.capabilities import Capabilities
from .base.estimator import Model
from .base.fit_result import FitResult
from .base.report import ModelReport
from .base.summary_text import SummaryText, align_columns, format_number
from .tree_features import TreeFeatures

# The number of folds into which tuning divides the training rows (the conventional choice).
_INNER_FOLD_COUNT = 5
# About this many validation rows suffice for tuning, so a larger table uses fewer of the inner
# folds (a judgement).
_TARGET_VALIDATION_ROWS = 1200
_MAX_SEED = 2**31 - 1  # LightGBM's seeds are 32-bit signed integers


@stored_record("boost", kw_only=True)
class BoostFit(FitResult):
    """The fit result of a `Boost`."""

    n_rounds: int = stored_field("n_rounds")
    n_nodes: int = stored_field("n_nodes")
    tuning: pd.DataFrame = stored_field("tuning")
    learning_curve: pd.DataFrame = stored_field("learning_curve")
    importances: pd.DataFrame = stored_field("importances")


class Boost(Model):
    """Gradient-boosted trees that select the number of rounds and blend several configurations.

    Tuning uses inner splits of the training rows, which respect a study's `group` and `time`.

    Parameters
    ----------
    formula : str, optional
        As in `OLS`.
    family : str, default "gaussian"
        As in `GLM`. A non-Gaussian family uses the log link, or the logit for "binomial".
    power, theta : float, optional
        As in `GLM`.
    monotone : mapping of str to int, optional
        Monotonicity constraints on numeric variables, by name: 1 if predictions must be
        non-decreasing in the variable, or -1 if they must be non-increasing.
    random_state : int or None, default 0
        The seed of the inner splits and of the boosters.
    n_jobs : int, optional
        The number of cores to use. Results do not depend on it.
    impute : bool, default True
        As in `OLS`, except that rows with missing values are retained by default.
    unseen : str, default "error"
        As in `OLS`.

    Attributes
    ----------
    n_rounds_ : int
        The total number of trees in the retained configurations.
    importances_ : pandas.DataFrame
        The decrease in the deviance that is due to each variable.
    tuning_ : pandas.DataFrame
        The number of rounds, held-out RMSE (or deviance) and weight of each configuration.
    learning_curve_ : pandas.DataFrame
        The held-out error of each configuration, by round.
    """

    short_name = "boost"
    fit_type = BoostFit

    fit_: BoostFit
    n_rounds_: int
    importances_: pd.DataFrame
    tuning_: pd.DataFrame
    learning_curve_: pd.DataFrame

    def __init__(
        self,
        formula: str | None = None,
        family: FamilyName = "gaussian",
        *,
        power: float | None = None,
        theta: float | None = None,
        monotone: Mapping[str, int] | None = None,
        random_state: int | None = 0,
        n_jobs: int | None = None,
        impute: bool = True,
        unseen: UnseenPolicy = "error",
    ) -> None:
        self.formula = formula
        self.family = family
        self.power = power
        self.theta = theta
        self.monotone = monotone
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.impute = impute
        self.unseen = unseen

    @property
    def capabilities(self) -> Capabilities:
        """Trees route missing values, and split on sets of levels."""
        level_grouping = LevelGrouping(max_levels=10_000, min_frequency=2)
        return Capabilities(is_tree_based=True, level_grouping=level_grouping)

    def check_settings(self) -> None:
        """Raise `SettingError` if a parameter is invalid."""
        super().check_settings()
        check_number("random_state", self.random_state or 0, 0, _MAX_SEED, integer=True)
        if not isinstance(self.monotone, Mapping | None):
            raise SettingError(
                f"monotone must be a dict, such as {{'area': 1, 'age': -1}}; got {self.monotone!r}."
            )
        for name, direction in (self.monotone or {}).items():
            if direction not in (1, -1, 0):
                raise SettingError(f"monotone[{name!r}] must be 1, -1 or 0; got {direction!r}.")

    @property
    def distribution(self) -> Family:
        """The family, with a link that maps any sum of trees to a valid mean."""
        return super().distribution.with_safe_link()

    def validate_design(self, design: Design, rows: RowSelection) -> None:
        """Raise `SettingError` if `monotone` cannot be enforced, before a study creates any run.

        Parameters
        ----------
        design : Design
            The fitted design.
        rows : RowSelection
            The training rows. Unused.
        """
        self._resolve_monotone_constraints(design)

    def _get_required_variables(self, formulas: list[Formula]) -> list[str]:
        return [label for name in self.monotone or () for label in (name, quote(str(name)))]

    def _resolve_monotone_constraints(self, design: Design) -> dict[str, int]:
        """Validate `monotone` against `design`, and return its directions by variable label."""
        variables = design.variables
        directions = {}
        for name, direction in (self.monotone or {}).items():
            label = name if name in variables else quote(str(name))
            if label not in variables:
                raise SettingError(
                    f"monotone names {name!r}, which is not a variable of the model. "
                    + suggest_name(name, variables)
                )
            if variables[label].levels is not None or len(variables[label].column_suffixes) > 1:
                raise SettingError(
                    f"monotone names {name!r}, which is not a single numeric column."
                )
            directions[label] = int(direction)
        _check_constrained_columns_not_shared(design, directions)
        return directions

    def _tune_ensemble(
        self, rows: RowSelection, formula: Formula
    ) -> tuple[TreeFeatures, TunedEnsemble | None]:
        """Return the features and the tuned ensemble, which is None if there are no variables."""
        features = TreeFeatures.from_rows(rows, formula, "Boost", duplicate_missing=False)
        directions = self._resolve_monotone_constraints(features.design)
        if not features.column_labels:
            return features, None
        column_directions = [directions.get(label, 0) for label in features.column_labels]
        x = np.ascontiguousarray(features.x)
        seed = self.random_state or 0
        with Executor.from_n_jobs(self.n_jobs).activate():
            target = self._build_target(features)
            tuner = BoostingTuner(x, target, features.level_counts, column_directions, seed)
            return features, tuner.tune(_make_inner_splits(rows, seed))

    def _build_target(self, features: TreeFeatures) -> BoostingTarget:
        response = Response(features.response, features.weights_or_ones, features.offset)
        return BoostingTarget(response, self.distribution)

    def _build_scorer(self, features: TreeFeatures, ensemble: TunedEnsemble | None) -> Scorer:
        if ensemble:
            return Scorer(features.design, ensemble.predictor, self.unseen)
        constant = self._build_target(features).estimate_constant()
        predictor = BoostedTrees((AdditiveLearner.from_curves(constant, {}),), (1.0,))
        return Scorer(features.design, predictor, self.unseen)

    def _fit_scorer(self, rows: RowSelection, formulas: list[Formula]) -> Scorer:
        return self._build_scorer(*self._tune_ensemble(rows, formulas[0]))

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> BoostFit:
        features, ensemble = self._tune_ensemble(rows, formulas[0])
        scorer = self._build_scorer(features, ensemble)
        predictor = scorer.predictor
        assert isinstance(predictor, BoostedTrees)
        boosters = predictor.trained_boosters
        serialized_predictor = replace(
            predictor, model_texts=tuple(map(serialize_booster, boosters)), trained_boosters=()
        )
        split_count = sum(int(booster.feature_importance().sum()) for booster in boosters)
        base_parameter_count = sum(learner.parameter_count for learner in predictor.base_learners)
        tuning_table, learning_curve = self._build_tuning_tables(ensemble)
        column_gains = ensemble.compute_gains() if ensemble else np.zeros(0)
        return BoostFit(
            scorer=replace(scorer, predictor=serialized_predictor),
            formula=str(formulas[0]),
            n_parameters=float(len(features.design.variables)),
            n_rounds=sum(booster.num_trees() for booster in boosters),
            n_nodes=2 * split_count + base_parameter_count,
            tuning=tuning_table,
            learning_curve=learning_curve,
            importances=features.build_importance_table(column_gains),
        )

    def _build_tuning_tables(
        self, ensemble: TunedEnsemble | None
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the tables `tuning_` and `learning_curve_`."""
        results = ensemble.trials if ensemble else []
        exponent = 0.5 if self.family == "gaussian" else 1  # the Gaussian loss is shown as RMSE
        min_losses = [result.curve.min() ** exponent for result in results]
        tuning_table = pd.DataFrame(
            {
                "rounds": [result.round_count for result in results],
                f"held_out_{self._loss_name.lower()}": min_losses,
                "weight": ensemble.weights if ensemble else [],
            },
            pd.Index([result.config.name for result in results], name="setting"),
        )
        curve_by_config = {
            result.config.name: pd.Series(result.curve**exponent)
            for result in results
            if result.round_count
        }
        curves = pd.DataFrame(curve_by_config, dtype=float)
        rounds = pd.Index(curves.index * EVALUATION_INTERVAL, name="round")
        return tuning_table, curves.set_axis(rounds)

    @property
    def _loss_name(self) -> str:
        return "RMSE" if self.family == "gaussian" else "Deviance"

    @property
    def complexity(self) -> float:
        """The number of nodes plus the number of variables."""
        # Even with a single round, the model is no simpler than a linear model of its variables.
        return self.fit_.n_nodes + self.fit_.n_parameters

    def get_resolved_params(self) -> dict[str, object]:
        """Return the parameters that a study logs.

        Returns
        -------
        dict
            The parameters, and `n_rounds_` under "rounds".
        """
        return {**super().get_resolved_params(), "rounds": self.n_rounds_}

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Build the metrics, tables and plots that a study logs for this model.

        Parameters
        ----------
        rows : RowSelection or None
            The training rows. Unused.

        Returns
        -------
        ModelReport
            The number of rounds, the tables, and plots of the importances and learning curves.
        """
        report = ModelReport(
            metrics={"n_rounds": self.n_rounds_},
            tables=self.tables(),
            long_tables=("learning_curve",),
            plots=build_importance_plots(self.importances_),
        )
        if self.tuning_.empty:
            return report
        curves = self.learning_curve_
        axis_labels = (
            "Tuning round (at a higher learning rate than the final fit)",
            f"{self._loss_name} on inner validation rows",
        )
        plot = LinePlot("learning curve of each configuration", axis_labels, curves)
        max_weight_config = self.tuning_["weight"][curves.columns].idxmax()
        return report + ModelReport(
            series={"learning_curve": curves[max_weight_config].dropna().tolist()},
            strides={"learning_curve": EVALUATION_INTERVAL},
            plots={"learning_curve": plot},
        )

    def summary(self) -> SummaryText:
        """Summarise the fit.

        Returns
        -------
        SummaryText
            The tuning results of each configuration, and the variable importances.
        """
        tuning_header = ["Setting", "Rounds", f"Held-out {self._loss_name}", "Weight"]
        tuning_rows = [
            [name, *map(format_number, values)] for name, *values in self.tuning_.itertuples()
        ]
        importance_header = [
            "",
            "Cut in RSS" if self.family == "gaussian" else "Cut in deviance",
        ]
        importance_rows = [
            [label, format_number(importance)]
            for label, importance in self.importances_["importance"].items()
        ]
        return SummaryText.from_lines(
            f"Boosted trees: {self.formula_}",
            "\n" + align_columns([tuning_header, *tuning_rows]),
            "\n" + align_columns([importance_header, *importance_rows]),
        )


def _check_constrained_columns_not_shared(design: Design, directions: dict[str, int]) -> None:
    """Raise `SettingError` if an unconstrained variable reads the column of a constrained one."""
    for label, direction in directions.items():
        if not direction:
            continue
        constrained_columns = set(get_column_names(design.variables[label].expr))
        for other_label, variable in design.variables.items():
            is_missing_indicator = variable.expr.value == "is.na"
            if other_label in directions or is_missing_indicator:
                continue
            if constrained_columns & set(get_column_names(variable.expr)):
                raise SettingError(
                    f"monotone cannot be enforced for {label}, because the unconstrained variable "
                    f"{other_label} depends on the same column."
                )


def _make_inner_splits(rows: RowSelection, seed: int) -> list[Split]:
    """Return training and validation masks of the last folds, which by `time` are the latest."""
    folded_rows = rows.assign_folds(_INNER_FOLD_COUNT, seed)
    split_ids = folded_rows.table.split_ids[folded_rows.positions]
    folds = folded_rows.split_folds()
    used_fold_count = max(round(_TARGET_VALIDATION_ROWS * len(folds) / rows.row_count), 1)
    return [
        (train.contains(split_ids), validation.contains(split_ids))
        for train, validation in folds[-used_fold_count:]
    ]
