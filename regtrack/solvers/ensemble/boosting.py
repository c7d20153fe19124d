"""Self-tuning gradient boosting: a blend of a few LightGBM configurations, with early stopping.

Each configuration is first trained on inner splits of the rows, with an increased learning rate
for speed. The validation rows determine its number of rounds and its weight in the blend. The
configurations with a nonzero weight are then trained on all rows, with a lower learning rate.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ...parallel import Executor
from ...scoring.predictors.base_learners import AdditiveLearner, BaseLearner
from ...scoring.predictors.boosted import BoostedTrees
from ...scoring.predictors.lightgbm_runtime import load_lightgbm
from ..glm.theta import estimate_theta
from ..glm.working_response import BoostingTarget
from .additive import AdditiveBasis, Split
from .blend_weights import fit_blend_weights
from .booster_trainer import BoosterTrainer
from .random_features import fit_random_feature_learners

# The constants and the LightGBM parameters in this module are empirical choices.
# The learning rate during tuning, relative to that of the final fit.
_TUNING_RATE_FACTOR = 2.5
# The rounds between evaluations of the validation deviance during tuning.
EVALUATION_INTERVAL = 4
# The factor on the rounds of the final fit, which has more rows and so overfits later.
_FINAL_ROUNDS_FACTOR = 1.25
# The relative decrease in validation deviance that counts as an improvement in early stopping.
_MIN_RELATIVE_GAIN = 1e-3
# The ridge penalty on the blend weights, in validation rows. It shrinks them towards equality.
_BLEND_PENALTY = 10
# A final fit with fewer rounds has its learning rate reduced, by at most this factor, and its
# rounds increased to match, so that the randomness of the trees averages out.
_MIN_FINAL_ROUNDS = 200
_MAX_RATE_REDUCTION = 4
# Upper bound on the levels of a factor in the trees, since every node sorts them. The base learner
# has all levels.
_MAX_LEVELS = 250
# Upper bound on a leaf value on the link scale, before the learning rate is applied.
_MAX_DELTA_STEP = 2.0
# Upper bound on the blend weight of the random-feature learner. Trees extrapolate more safely.
_MAX_RANDOM_FEATURE_WEIGHT = 0.8
# Rows x columns, up to which LightGBM trains in one thread.
_MIN_THREADED_ELEMENTS = 10**6
# The budget of rows x columns x rounds, which limits the rounds on a large table.
_MAX_WORK = 6e8


@dataclass(frozen=True, kw_only=True)
class BoostingConfig:
    """One member of the blend."""

    name: str
    rate_factor: float  # multiplies the learning rate that is derived from the table's size
    max_leaves: int
    params: Mapping[str, Any]  # for LightGBM
    base_learner: Literal["constant", "additive", "random_features"] = "constant"


# These allow a leaf, or a level, with very few rows.
_SMALL_LEAF_PARAMS = {
    "min_data_in_leaf": 2,
    "lambda_l2": 4,
    "cat_smooth": 2,
    "cat_l2": 1,
    "min_data_per_group": 3,
    "max_cat_threshold": 128,
}
_SUBSAMPLING_PARAMS = {"feature_fraction": 0.6, "bagging_fraction": 0.8, "bagging_freq": 1}
BOOSTING_CONFIGS = [
    # For data with sharp interactions and little noise.
    BoostingConfig(
        name="deep",
        rate_factor=1.3,
        max_leaves=48,
        params=_SMALL_LEAF_PARAMS | {"feature_fraction_bynode": 0.6},
    ),
    # For data that is mostly additive.
    BoostingConfig(
        name="smooth",
        rate_factor=1.0,
        max_leaves=16,
        params=_SUBSAMPLING_PARAMS,
        base_learner="additive",
    ),
    # For noisy data: random thresholds average to a smooth function.
    BoostingConfig(
        name="random",
        rate_factor=1.5,
        max_leaves=32,
        params=_SMALL_LEAF_PARAMS | {"extra_trees": True},
    ),
    # For small data with interactions. It has no trees, and must be last.
    BoostingConfig(
        name="network", rate_factor=0, max_leaves=0, params={}, base_learner="random_features"
    ),
]


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    """The validation of one configuration, and the resulting parameters of its final fit."""

    config: BoostingConfig
    base_learner: BaseLearner  # fitted on all rows
    curve: np.ndarray  # the mean validation deviance every `EVALUATION_INTERVAL` rounds, from 0
    round_count: int  # of the final fit
    rate_scale: float  # multiplies the configuration's learning rate in the final fit
    validation_predictions: np.ndarray  # at the best round


@dataclass(frozen=True, kw_only=True)
class TunedEnsemble:
    """The result of `BoostingTuner.tune`."""

    predictor: BoostedTrees
    trials: list[TuningResult]
    weights: np.ndarray  # of the trials
    compute_gains: Callable[[], np.ndarray]  # returns the decrease in deviance due to each column


@dataclass
class BoostingTuner:
    """Tunes and trains the blend on one data set.

    Parameters
    ----------
    x
        The predictors, with a factor as level codes, and NaN for a missing numeric value.
    target
        The response. Except for least squares, trees are fitted to the deviance's derivatives.
    level_counts
        The number of levels of each column, or 0 for a numeric column.
    monotone
        For each column, 1 for an increasing constraint, -1 for a decreasing one, or 0 for none.
    seed
        The seed for sampling rows, columns and thresholds.
    """

    x: np.ndarray
    target: BoostingTarget
    level_counts: list[int]
    monotone: list[int]
    seed: int

    def __post_init__(self) -> None:
        row_count = len(self.x)
        is_threaded = self.x.size > _MIN_THREADED_ELEMENTS
        self.thread_count = max(Executor.get_current().core_count // 3, 1) if is_threaded else 1
        self.lightgbm = load_lightgbm(self.thread_count)
        self.is_least_squares = self.target.family.is_least_squares
        # LightGBM uses single precision, and its penalties are in the units of the weights.
        self.response_scale = 1.0
        if self.is_least_squares:
            response = self.target.response
            self.response_scale = float((response.y - response.offset).std()) or 1.0
        self.target = self.target.normalize_weights()
        self.max_rounds = float(np.clip(_MAX_WORK / self.x.size, 300, 1000))
        preferred_rate = np.clip(0.065 * (row_count / 3000) ** 0.25, 0.05, 0.11)
        self.learning_rate = max(preferred_rate, 40 / self.max_rounds)
        self.params = self._build_common_params()
        self.binned_dataset = self.lightgbm.Dataset(
            self._mask_rare_levels(),
            np.zeros(row_count),
            categorical_feature=[j for j, count in enumerate(self.level_counts) if count],
            params=self.params,
        ).construct()

    def _build_common_params(self) -> dict[str, Any]:
        """Return the LightGBM parameters that all configurations start from."""
        row_count = len(self.x)
        params: dict[str, Any] = {
            "objective": "l2",
            "boost_from_average": False,
            "lambda_l2": 1,
            "min_data_in_leaf": int(np.clip(row_count**0.5 / 5, 3, 20)),
            "min_data_per_group": int(np.clip(row_count / 50, 5, 100)),
            "max_bin": int(np.clip(min(row_count / 6, 6000 / len(self.level_counts)), 63, 511)),
            "min_data_in_bin": 1,
            "feature_pre_filter": False,
            "seed": self.seed,
            "deterministic": True,
            "force_col_wise": True,
            "verbosity": -1,
            "num_threads": self.thread_count,
        }
        if not self.is_least_squares:
            # Without the bound, a leaf with large responses and small means would overshoot.
            params |= {"objective": "none", "metric": "None", "max_delta_step": _MAX_DELTA_STEP}
        if any(self.monotone):
            params["monotone_constraints"] = self.monotone
        return params

    def _mask_rare_levels(self) -> np.ndarray:
        """Return `x` with rare levels as NaN, which LightGBM routes like unseen level codes."""
        columns = [j for j, count in enumerate(self.level_counts) if count > _MAX_LEVELS]
        x = self.x.copy() if columns else self.x
        for column in columns:
            counts = np.bincount(x[:, column].astype(int))
            frequent_levels = np.argsort(-counts, kind="stable")[:_MAX_LEVELS]
            x[~np.isin(x[:, column], frequent_levels), column] = np.nan
        return x

    def tune(self, splits: Sequence[Split]) -> TunedEnsemble:
        """Validate every configuration on `splits`, and train the blend on all rows."""
        executor = Executor.get_current()
        # A constrained column is left to the trees, which can enforce its monotonicity.
        free_columns = [j for j, direction in enumerate(self.monotone) if not direction]
        additive_basis = AdditiveBasis(self.x, self.level_counts, free_columns)
        additive_learners = additive_basis.fit(self.target, splits)
        del additive_basis  # free its matrix before the trees are trained
        constant_learners = AdditiveBasis(self.x, self.level_counts, []).fit(self.target, splits)
        if self.target.family.needs_shape:
            self._estimate_theta(additive_learners[-1])

        def validate_config(config: BoostingConfig) -> TuningResult:
            if config.base_learner == "random_features":
                return self._validate_random_features(config, additive_learners, splits)
            if config.base_learner == "additive":
                return self._validate_trees(config, additive_learners, splits)
            return self._validate_trees(config, constant_learners, splits)

        trials = executor.map(validate_config, BOOSTING_CONFIGS)
        weights = self._fit_trial_weights(trials, splits)
        members = [
            (trial, float(weight)) for trial, weight in zip(trials, weights, strict=True) if weight
        ]
        tree_members = [(trial, weight) for trial, weight in members if trial.round_count]
        boosters = executor.map(self._train_final_booster, [trial for trial, _ in tree_members])
        predictor = BoostedTrees(
            tuple(trial.base_learner for trial, _ in members),
            tuple(weight for _, weight in members),
            tuple(self.response_scale * weight for _, weight in tree_members),
            trained_boosters=tuple(boosters),
        )
        return TunedEnsemble(
            predictor=predictor,
            trials=trials,
            weights=weights,
            compute_gains=lambda: self._compute_gains(members, boosters, additive_learners[-1]),
        )

    def _fit_trial_weights(self, trials: list[TuningResult], splits: Sequence[Split]) -> np.ndarray:
        """Return the blend weights of `trials`, from their validation errors."""
        predictions = np.array([trial.validation_predictions for trial in trials])
        error_gram = self._get_validation_target(splits).compute_error_products(predictions)
        penalty = _BLEND_PENALTY / predictions.shape[1] * error_gram.diagonal().min()
        error_gram += penalty * np.eye(len(trials))
        weights = fit_blend_weights(error_gram)
        if weights[-1] > _MAX_RANDOM_FEATURE_WEIGHT:
            tree_weights = fit_blend_weights(error_gram[:-1, :-1])
            tree_fraction = 1 - _MAX_RANDOM_FEATURE_WEIGHT
            weights = np.append(tree_fraction * tree_weights, _MAX_RANDOM_FEATURE_WEIGHT)
        return weights

    def _estimate_theta(self, learner: BaseLearner) -> None:
        """Set the negative binomial theta of `target`, from the predictions of `learner`."""
        response = self.target.response
        family = self.target.family
        mean = family.link.mean(learner.predict(self.x) + response.offset)
        family = replace(family, shape=estimate_theta(response.y, response.weights, mean))
        self.target = replace(self.target, family=family).normalize_weights()

    def _get_validation_target(self, splits: Sequence[Split]) -> BoostingTarget:
        """Return the target of the validation rows, concatenated in the order of `splits`."""
        rows = np.concatenate([np.flatnonzero(validation) for _, validation in splits])
        return self.target.take(rows)

    def _validate_random_features(
        self,
        config: BoostingConfig,
        additive_learners: list[AdditiveLearner],
        splits: Sequence[Split],
    ) -> TuningResult:
        """Fit and validate the configuration that has no trees."""
        *split_learners, full_learner = fit_random_feature_learners(
            self.x, self.target, self.level_counts, additive_learners, splits, self.seed
        )
        predictions = np.concatenate(
            [
                learner.predict(self.x[validation])
                for learner, (_, validation) in zip(split_learners, splits, strict=True)
            ]
        )
        target = self._get_validation_target(splits)
        return TuningResult(
            config=config,
            base_learner=full_learner,
            curve=np.array([target.compute_deviance(predictions) / target.weights.sum()]),
            round_count=0,
            rate_scale=1.0,
            validation_predictions=predictions,
        )

    def _validate_trees(
        self, config: BoostingConfig, base_learners: list[AdditiveLearner], splits: Sequence[Split]
    ) -> TuningResult:
        """Train `config` on all `splits` in lockstep, with early stopping on their total deviance.

        `base_learners` has one learner per split, and then one for all rows.
        """
        *split_learners, full_learner = base_learners
        trainers = []
        predictions = []
        for (train, validation), learner in zip(splits, split_learners, strict=True):
            base_prediction = learner.predict(self.x)
            trainer = self._create_trainer(config, _TUNING_RATE_FACTOR, base_prediction, train)
            dataset, target = self._select_rows(base_prediction, validation)
            trainer.set_validation_data(dataset, target, base_prediction[validation])
            trainers.append(trainer)
            predictions.append(base_prediction[validation])
        weight_sum = self._get_validation_target(splits).weights.sum()

        def compute_mean_deviance() -> float:
            return sum(trainer.compute_validation_deviance() for trainer in trainers) / weight_sum

        curve = [compute_mean_deviance()]
        best_index = 0
        max_evaluations = self.max_rounds / EVALUATION_INTERVAL / _TUNING_RATE_FACTOR
        # Continue for 20% plus 5 evaluations past the best one.
        while len(curve) <= min(1.2 * best_index + 5, max_evaluations):
            for trainer in trainers:
                trainer.train_rounds(EVALUATION_INTERVAL)
            curve.append(compute_mean_deviance())
            if curve[-1] < (1 - _MIN_RELATIVE_GAIN) * curve[best_index]:
                best_index = len(curve) - 1

        best_round = best_index * EVALUATION_INTERVAL
        if best_round:
            for index, (_, validation) in enumerate(splits):
                raw_score = trainers[index].booster.predict(
                    self.x[validation], num_iteration=best_round, num_threads=self.thread_count
                )
                predictions[index] += self.response_scale * raw_score
        round_count = max(best_round * _TUNING_RATE_FACTOR * _FINAL_ROUNDS_FACTOR, 1)
        rate_reduction = float(np.clip(_MIN_FINAL_ROUNDS / round_count, 1, _MAX_RATE_REDUCTION))
        return TuningResult(
            config=config,
            base_learner=full_learner,
            curve=np.array(curve),
            round_count=round(round_count * rate_reduction),
            rate_scale=1 / rate_reduction,
            validation_predictions=np.concatenate(predictions),
        )

    def _train_final_booster(self, trial: TuningResult) -> Any:
        """Return the LightGBM booster of `trial`, trained on all rows."""
        all_rows = np.ones(len(self.x), dtype=bool)
        base_prediction = trial.base_learner.predict(self.x)
        trainer = self._create_trainer(trial.config, trial.rate_scale, base_prediction, all_rows)
        trainer.train_rounds(trial.round_count)
        if self.thread_count > 1:  # prediction passes num_threads=1, so it needs that instance
            return load_lightgbm().Booster(model_str=trainer.booster.model_to_string())
        return trainer.booster.free_dataset()

    def _create_trainer(
        self,
        config: BoostingConfig,
        rate_scale: float,
        base_prediction: np.ndarray,
        row_mask: np.ndarray,
    ) -> BoosterTrainer:
        """Return an untrained booster for `config` on the rows in `row_mask`."""
        params = {**self.params, **config.params}
        params["learning_rate"] = self.learning_rate * config.rate_factor * rate_scale
        # The cost of a tree is proportional to leaves x columns, even with few rows.
        row_count, column_count = self.x.shape
        params["num_leaves"] = int(np.clip(0.6 * row_count**0.5, 8, config.max_leaves))
        params["feature_fraction"] = min(params.get("feature_fraction", 1), 4 / column_count**0.5)
        if "bagging_fraction" in params and row_mask.sum() < 5:  # a subsample could be empty
            params["bagging_freq"] = 0
        dataset, target = self._select_rows(base_prediction, row_mask)
        booster = self.lightgbm.Booster(params, dataset)
        return BoosterTrainer(booster, target, base_prediction[row_mask], self.response_scale)

    def _select_rows(
        self, base_prediction: np.ndarray, row_mask: np.ndarray
    ) -> tuple[Any, BoostingTarget]:
        """Return the LightGBM dataset and the target of the rows in `row_mask`."""
        dataset = self.binned_dataset.subset(np.flatnonzero(row_mask)).construct()
        target = self.target.take(row_mask)
        if self.is_least_squares:
            residuals, weights = target.compute_working_response(base_prediction[row_mask])
            dataset.set_label(residuals / self.response_scale).set_weight(weights)
        return dataset, target

    def _compute_gains(
        self,
        members: list[tuple[TuningResult, float]],
        boosters: list[Any],
        additive: AdditiveLearner,
    ) -> np.ndarray:
        """Return the decrease in deviance due to each column.

        A base learner's gain is divided in proportion to the variances of the `additive` effects.
        """
        fractions = np.zeros(len(self.level_counts))
        fractions[additive.columns] = additive.compute_effects(self.x).var(axis=1)
        fractions /= fractions.sum() or 1.0
        gains = np.zeros(len(fractions))
        sample = self.x[:: 1 + len(self.x) // 10_000]
        remaining_boosters = iter(boosters)
        for trial, weight in members:
            gains += weight * fractions * trial.base_learner.predict(sample).var() * len(self.x)
            if trial.round_count:
                # LightGBM reports the gain of a full step, which the learning rate shortens.
                learning_rate = self.learning_rate * trial.config.rate_factor * trial.rate_scale
                realized_fraction = 1 - (1 - learning_rate) ** 2
                split_gains = next(remaining_boosters).feature_importance("gain")
                gains += weight * realized_fraction * self.response_scale**2 * split_gains
        return gains * self.target.weight_scale
