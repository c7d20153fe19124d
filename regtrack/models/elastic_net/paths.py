"""The regularisation path of an elastic net: one driver over interchangeable solvers.

`choose_solver` selects a `PathSolver`, and `fit_path` drives it: it builds the lambda grid,
solves the path, cross-validates it, extends the grid if necessary, and selects a lambda.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np

from ...data.design.blocks import encode_rows, get_indicator_ranges, select_splits
from ...data.design.builder import compute_gram_factors_by_split
from ...data.design.sparse_gram import compute_sparse_grams_by_split, should_use_sparse_gram
from ...data.table.rows import RowSelection
from ...parallel import Executor
from ...scoring.design import Design
from ...solvers.elastic_net import glm_path, sparse
from ...solvers.elastic_net.constrained import Constraints
from ...solvers.elastic_net.gaussian import GaussianProblem, PathProblem
from ...solvers.elastic_net.glm_path import GLMProblem
from ...solvers.elastic_net.sparse import SparseGram, SparseProblem
from ...solvers.families import Family
from ...solvers.glm.blocks import BlockedDesignMatrix, EncodedBlock
from ...solvers.glm.newton import estimate_family_theta, fit_null_model
from ...solvers.linear.gram_factor import GramFactor

SelectionRule = Literal["min", "1se"]

# The default grid is extended while its last lambda has the minimum cross-validation error. The
# three values are judgements. One extension spans two decades, at ten lambdas per decade.
_GRID_EXTENSION_RATIOS = np.geomspace(1, 0.01, 21)[1:]
_MIN_LAMBDA_RATIO = 1e-11  # extension stops at this ratio of the last lambda to the first
_MIN_RELATIVE_GAIN = 1e-4  # and when the last decade reduces the error by less than this fraction

# Held-out probabilities are clipped to this interval, as in `cv.glmnet`.
_PROBABILITY_BOUNDS = (1e-5, 1 - 1e-5)
# Replaces a non-finite held-out loss. Its square, in the standard error, still fits in a float64.
_MAX_LOSS = 1e150
# Bounds the tolerance of a final GLM path, which grows with the row count (a judgement).
_MAX_FINAL_GLM_TOLERANCE = 1e-12
# The cost of a GLM fold per row, by which the executor decides to use threads (a judgement).
_GLM_COST_PER_ROW = 20


@dataclass(frozen=True, kw_only=True)
class PathSpec:
    """The data and the objective of a regularisation path."""

    rows: RowSelection
    design: Design
    family: Family
    l1_ratio: float
    constraints: Constraints | None
    # Whether a loose tolerance suffices, because the fit only predicts one fold of a study.
    is_fold_fit: bool


class PathSolver(ABC):
    """A solver of the path on all the rows and on each fold.

    Lambdas are in descending order, and each call is warm-started from the last lambda of the
    previous call. A coefficient vector is in the units of the data, with the intercept first.
    """

    loss_name: ClassVar[str]  # the loss that `score_folds` returns
    requires_dense_design: ClassVar[bool] = True  # whether `check_design_size` applies
    problem: PathProblem | GLMProblem  # the objective on all the rows

    def __init__(self, spec: PathSpec) -> None:
        self.spec = spec

    @abstractmethod
    def solve_path(self, lambdas: np.ndarray, stop_early: bool = False) -> np.ndarray:
        """Return one row of coefficients per lambda, fitted on all the rows.

        With `stop_early`, the path ends where the fit stops improving.
        """

    @abstractmethod
    def score_folds(self, lambdas: np.ndarray) -> tuple[np.ndarray, list[float]]:
        """Return the mean held-out loss by fold and lambda, and the weight sum of each fold."""

    def compute_degrees_of_freedom(self, lam: float, coefficients: np.ndarray) -> float:
        """Return the effective degrees of freedom of the solution `coefficients` at `lam`."""
        return self.problem.compute_degrees_of_freedom(lam, coefficients)

    def get_standard_deviations(self) -> np.ndarray:
        """Return the standard deviation of each column, after a zero for the intercept."""
        deviations = np.zeros(self.spec.design.column_count + 1)
        deviations[1 + self.problem.nonconstant_columns] = self.problem.scale
        return deviations


def choose_solver(design: Design, family: Family, is_constrained: bool) -> type[PathSolver]:
    """Choose the fastest solver that supports the objective.

    Parameters
    ----------
    design : Design
        The fitted design.
    family : Family
        The response distribution and its link.
    is_constrained : bool
        Whether `penalty_factor`, `lower_limits` or `upper_limits` is set.
    """
    if not family.is_least_squares:
        # The working weights change at every iteration, so no fixed Gram matrix summarises the
        # rows, and they must be in memory. This solver supports constraints.
        return _GLMSolver
    if is_constrained:
        # Bounds and penalty factors rule out the fast algorithms, which assume an equal penalty
        # on unbounded coefficients: the sparse solver and, within `GaussianProblem`, closed-form
        # ridge and the unconstrained active set. Only its constrained active set remains, which
        # needs a dense Gram factor however many levels there are.
        return _DenseGramSolver
    if should_use_sparse_gram(design):
        # Indicator columns dominate, so a dense Gram factor would be large and slow to compute.
        return _SparseGramSolver
    # One pass over the rows yields a Gram factor per split, which serves every fold and lambda.
    return _DenseGramSolver


@dataclass(frozen=True, kw_only=True)
class RegularizationPath:
    """The solutions and the cross-validation errors over a descending grid of lambdas."""

    lambdas: np.ndarray
    coefficients: np.ndarray  # one row per lambda
    cv_errors: np.ndarray  # NaN without cross-validation
    cv_standard_errors: np.ndarray

    def select_index(self, rule: SelectionRule) -> int:
        """Return the index of the minimum error, or of the largest lambda within 1 SE of it."""
        min_index = int(np.argmin(self.cv_errors))
        if rule == "min":
            return min_index
        max_error = self.cv_errors[min_index] + np.nan_to_num(self.cv_standard_errors[min_index])
        return int(np.argmax(self.cv_errors <= max_error))


def needs_cross_validation(lambdas: np.ndarray | None) -> bool:
    """Return whether there are several lambdas to select from. None is the default grid."""
    return lambdas is None or len(lambdas) > 1


def fit_path(solver: PathSolver, requested_lambdas: np.ndarray | None) -> RegularizationPath:
    """Solve and cross-validate the path at `requested_lambdas`, which must be descending.

    None selects glmnet's grid, which is extended while its last lambda has the minimum error. If
    `needs_cross_validation(requested_lambdas)`, the rows of `solver` must be assigned to folds.
    """
    uses_default_grid = requested_lambdas is None
    lambdas = solver.problem.build_grid() if requested_lambdas is None else requested_lambdas
    coefficients = solver.solve_path(lambdas, stop_early=uses_default_grid)
    lambdas = lambdas[: len(coefficients)]
    if needs_cross_validation(requested_lambdas):
        errors, standard_errors = _cross_validate(solver, lambdas)
    else:
        errors, standard_errors = np.full((2, 1), np.nan)

    while uses_default_grid and _should_extend_grid(lambdas, errors):
        new_lambdas = lambdas[-1] * _GRID_EXTENSION_RATIOS
        lambdas = np.append(lambdas, new_lambdas)
        coefficients = np.vstack([coefficients, solver.solve_path(new_lambdas)])
        new_errors, new_standard_errors = _cross_validate(solver, new_lambdas)
        errors = np.append(errors, new_errors)
        standard_errors = np.append(standard_errors, new_standard_errors)
        error_a_decade_earlier = errors[-len(new_lambdas) // 2]
        if errors[-1] > (1 - _MIN_RELATIVE_GAIN) * error_a_decade_earlier:
            break
    return RegularizationPath(
        lambdas=lambdas,
        coefficients=coefficients,
        cv_errors=errors,
        cv_standard_errors=standard_errors,
    )


def _cross_validate(solver: PathSolver, lambdas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean of the fold errors at each lambda, and its standard error."""
    fold_errors, fold_weights = solver.score_folds(lambdas)
    mean = np.average(fold_errors, axis=0, weights=fold_weights)
    variance = np.average((fold_errors - mean) ** 2, axis=0, weights=fold_weights)
    return mean, np.sqrt(variance / (len(fold_weights) - 1 or np.nan))


def _should_extend_grid(lambdas: np.ndarray, errors: np.ndarray) -> bool:
    is_last_best = np.argmin(errors) == len(errors) - 1
    return is_last_best and lambdas[-1] > _MIN_LAMBDA_RATIO * lambdas[0]


class _GramSolver(PathSolver):
    """Penalised least squares from the sufficient statistics of each split."""

    loss_name = "mse"
    problem: PathProblem

    def __init__(self, spec: PathSpec) -> None:
        super().__init__(spec)
        self._gram_by_split = self._compute_grams()
        self.problem = self._build_problem(self._gram_by_split, spec.is_fold_fit)
        # The last solution of each fold. The key None is the fit on all the rows.
        self._warm_starts: dict[int | None, np.ndarray] = {}

    @abstractmethod
    def _compute_grams(self) -> Mapping[int, Any]:
        """Return the sufficient statistics of each split, by split id."""

    @abstractmethod
    def _build_problem(self, split_ids: Iterable[int], is_fold_fit: bool) -> PathProblem:
        """Build the objective on the union of the splits `split_ids`."""

    def _solve_with_warm_start(
        self,
        problem: PathProblem,
        fold_index: int | None,
        lambdas: np.ndarray,
        stop_early: bool = False,
    ) -> np.ndarray:
        path = problem.solve_path(lambdas, stop_early, self._warm_starts.get(fold_index))
        self._warm_starts[fold_index] = path[-1].copy()
        return path

    @override
    def solve_path(self, lambdas: np.ndarray, stop_early: bool = False) -> np.ndarray:
        return self._solve_with_warm_start(self.problem, None, lambdas, stop_early)

    @override
    def score_folds(self, lambdas: np.ndarray) -> tuple[np.ndarray, list[float]]:
        folds = self.spec.rows.split_folds()
        held_out_grams = [self._gram_by_split[held_out.split_ids[0]] for _, held_out in folds]

        def score_fold(fold_index: int) -> np.ndarray:
            train, _ = folds[fold_index]
            problem = self._build_problem(train.split_ids, is_fold_fit=True)
            path = self._solve_with_warm_start(problem, fold_index, lambdas)
            held_out_gram = held_out_grams[fold_index]
            return held_out_gram.compute_rss(path) / held_out_gram.weight_sum

        column_count = self.spec.design.column_count
        fold_cost = column_count * min(column_count, self.spec.rows.row_count)
        errors = Executor.get_current().map(score_fold, range(len(folds)), fold_cost)
        return np.array(errors), [gram.weight_sum for gram in held_out_grams]


class _DenseGramSolver(_GramSolver):
    """Penalised least squares on the triangular factor of the Gram matrix."""

    @override
    def _compute_grams(self) -> Mapping[int, GramFactor]:
        return compute_gram_factors_by_split(self.spec.design, self.spec.rows)

    @override
    def _build_problem(self, split_ids: Iterable[int], is_fold_fit: bool) -> PathProblem:
        spec = self.spec
        gram = GramFactor.merge([self._gram_by_split[split_id] for split_id in split_ids])
        return GaussianProblem(gram, spec.l1_ratio, spec.design.intercept, spec.constraints)


class _SparseGramSolver(_GramSolver):
    """Unconstrained penalised least squares on a sparse Gram matrix, for many factor levels."""

    requires_dense_design = False

    @override
    def _compute_grams(self) -> Mapping[int, SparseGram]:
        return compute_sparse_grams_by_split(self.spec.design, self.spec.rows)

    @override
    def _build_problem(self, split_ids: Iterable[int], is_fold_fit: bool) -> PathProblem:
        design = self.spec.design
        gram = SparseGram.merge([self._gram_by_split[split_id] for split_id in split_ids])
        largest_factor = max(get_indicator_ranges(design), key=len)
        tolerance = sparse.FOLD_TOLERANCE if is_fold_fit else sparse.FINAL_TOLERANCE
        return SparseProblem(gram, self.spec.l1_ratio, design.intercept, largest_factor, tolerance)


class _GLMSolver(PathSolver):
    """Penalised deviance minimisation on the encoded rows, which must be in memory."""

    loss_name = "deviance"
    problem: GLMProblem

    def __init__(self, spec: PathSpec) -> None:
        super().__init__(spec)
        family = spec.family
        spec.rows.check_in_memory(f"The {family.name} elastic net")
        self._encoded = encode_rows(spec.design, spec.rows)
        blocks = self._encoded.blocks
        if family.needs_shape:
            column_mask = self._encoded.column_mask
            family = estimate_family_theta(blocks, family, column_mask, spec.rows.row_count)
        self._family = family
        null_model = fit_null_model(blocks, family, spec.design.intercept)
        self._null_intercept = null_model.constant if spec.design.intercept else None
        self.problem = self._build_problem(blocks)
        # The training objective and the held-out rows of each fold, built on first use.
        self._folds: list[tuple[GLMProblem, BlockedDesignMatrix]] = []

    def _build_problem(self, blocks: BlockedDesignMatrix) -> GLMProblem:
        return GLMProblem(
            blocks, self._family, self.spec.l1_ratio, self.spec.constraints, self._null_intercept
        )

    @property
    def _path_tolerance(self) -> float:
        if self.spec.is_fold_fit:
            return glm_path.FOLD_TOLERANCE
        return min(glm_path.FINAL_TOLERANCE * self.spec.rows.row_count, _MAX_FINAL_GLM_TOLERANCE)

    @property
    def _cv_tolerance(self) -> float:
        if self.spec.is_fold_fit:
            return glm_path.FOLD_TOLERANCE
        # This gives five significant digits of the held-out deviance. The errors of the rows
        # average out, so the tolerance grows with the row count (the exponent is empirical).
        scaled_tolerance = glm_path.FINAL_TOLERANCE * self.spec.rows.row_count**2.5
        return min(scaled_tolerance, glm_path.FOLD_TOLERANCE / 10)

    @override
    def solve_path(self, lambdas: np.ndarray, stop_early: bool = False) -> np.ndarray:
        if stop_early:
            solutions = self.problem.solve_path_with_early_stopping(lambdas, self._path_tolerance)
        else:
            solutions = self.problem.solve_path(lambdas, self._path_tolerance)
        centered_path = np.array(list(solutions))
        return self._encoded.uncenter(centered_path.T).T

    @override
    def score_folds(self, lambdas: np.ndarray) -> tuple[np.ndarray, list[float]]:
        if not self._folds:
            blocks = self._encoded.blocks
            for train, held_out in self.spec.rows.split_folds():
                problem = self._build_problem(select_splits(blocks, train.split_ids))
                self._folds.append((problem, select_splits(blocks, held_out.split_ids)))
        tolerance = self._cv_tolerance
        family = self._family

        def score_fold(fold: tuple[GLMProblem, BlockedDesignMatrix]) -> tuple[np.ndarray, float]:
            problem, held_out_blocks = fold
            path = list(problem.solve_path(lambdas, tolerance))
            loss_sums, weight_sum = held_out_blocks.sum_blocks(
                lambda block: _sum_block_losses(block, family, path)
            )
            return loss_sums / weight_sum, weight_sum

        fold_cost = _GLM_COST_PER_ROW * self.spec.rows.row_count
        scores = Executor.get_current().map(score_fold, self._folds, fold_cost)
        errors, weight_sums = zip(*scores, strict=True)
        return np.array(errors), list(weight_sums)

    @override
    def compute_degrees_of_freedom(self, lam: float, coefficients: np.ndarray) -> float:
        centered_intercept = coefficients[0] + self._encoded.center @ coefficients
        centered_coefficients = np.append(centered_intercept, coefficients[1:])
        return super().compute_degrees_of_freedom(lam, centered_coefficients)


def _sum_block_losses(
    block: EncodedBlock, family: Family, path: list[np.ndarray]
) -> tuple[np.ndarray, float]:
    """Return the weighted loss of `block` at each solution in `path`, and its weight sum."""
    mean_bounds = _PROBABILITY_BOUNDS if family.name == "binomial" else family.support
    loss_sums = []
    with np.errstate(all="ignore"):
        for coefficients in path:
            mean = family.link.mean(block.x.multiply(coefficients) + block.offset)
            loss_sums.append(family.compute_loss(block.y, mean.clip(*mean_bounds)) @ block.weights)
    return np.nan_to_num(loss_sums, nan=_MAX_LOSS).clip(max=_MAX_LOSS), block.weights.sum()
