"""Stepwise selection of terms for a GLM, as in R's `step`.

R fits every candidate model. Here, one weighted least-squares problem approximates all of them, by
Wald statistics for drops and Rao's score statistics for additions. Only the candidates that could
be the best are then fitted.
"""

from dataclasses import replace

import numpy as np

from ...errors import DataError
from ..families import Family
from ..glm.blocks import BlockedDesignMatrix
from ..glm.newton import (
    GLMSolution,
    NullModel,
    compute_neg2_loglik,
    compute_newton_state,
    factorize_information,
    fit_glm,
)
from .search import CandidateMoves, LeastSquaresSearch, Scope, Step
from .sweep import Sweep

# The factor by which an approximate change in deviance is assumed to err at most. A judgement.
_MAX_APPROXIMATION_ERROR = 4.0


class GLMSearch(LeastSquaresSearch):
    """The state of a search over GLMs, in which the `rss` of a step or a move is the deviance.

    If `fit_all_candidates` is true, no candidate is left with an approximate score.
    """

    has_exact_scores = False

    def __init__(
        self,
        design_matrix: BlockedDesignMatrix,
        family: Family,
        null_model: NullModel,
        row_count: int,
        scope: Scope,
        criterion: str,
        fit_all_candidates: bool,
    ) -> None:
        super().__init__(np.zeros((1, 1)), row_count, scope, criterion)
        self.design_matrix = design_matrix
        self.family = family
        self.null_model = null_model
        self.fit_all_candidates = fit_all_candidates
        self.solution: GLMSolution | None = None
        self.has_dispersion = not family.has_fixed_dispersion or family.needs_shape
        self.quasi_dispersion = None if family.has_likelihood else self._estimate_qaic_dispersion()

    def _estimate_qaic_dispersion(self) -> float:
        """Return the common dispersion that scales the deviances of a quasi-family, as in QAIC.

        It is that of the full model or, if that has too many columns, of the initial model.
        """
        self._set_model(list(range(len(self.term_degrees))))
        column_mask = self._get_design_mask(self.column_terms)
        if column_mask.sum() >= self.row_count / 2:
            self._set_model(self.scope.initial_terms)
            column_mask = self._get_design_mask(self.column_terms)
        solution = fit_glm(self.design_matrix, self.family, self.null_model, column_mask)
        return self._estimate_dispersion(solution)

    def _estimate_dispersion(self, solution: GLMSolution) -> float:
        """Return Pearson's estimate of the dispersion, or 1 if the family fixes it."""
        family = solution.family
        beta = solution.beta
        if family.has_fixed_dispersion:
            return 1.0
        [pearson] = self.design_matrix.sum_blocks(
            lambda block: (block.compute_pearson(family, block.x.multiply(beta)),)
        )
        residual_df = max(self.row_count - solution.is_estimable.sum(), 1)
        return max(pearson / residual_df, 1e-20 * self.null_model.mean_deviance)

    def _fit_columns(self, column_mask: np.ndarray, family: Family) -> GLMSolution:
        """Fit a GLM, warm-started from the current solution if its coefficients are usable."""
        current = self.solution
        initial_beta = None
        if current and not current.diverging.any() and not self.scope.has_variable_coding:
            initial_beta = current.beta
        return fit_glm(self.design_matrix, family, self.null_model, column_mask, initial_beta)

    def fit(self, model: list[int], sign: int = 0, term: int = -1, previous_rank: int = 0) -> Step:
        """Fit the terms in `model`. The other arguments describe the move that led to it."""
        self._set_model(model)
        solution = self._fit_columns(self._get_design_mask(self.column_terms), self.family)
        self.solution = solution
        self.sweep = Sweep(self._build_working_factor(solution))
        self.sweep.set_columns(self._get_column_mask(self.column_terms))
        self.working_rss = self.sweep.rss
        self.dispersion = self.quasi_dispersion or self._estimate_dispersion(solution)
        deviance = solution.deviance
        if self.quasi_dispersion:
            self.neg2_loglik = deviance / self.quasi_dispersion
        else:
            self.neg2_loglik = compute_neg2_loglik(self.design_matrix, solution.family, deviance)
            if (
                not self.family.has_fixed_dispersion
            ):  # `extractAIC` counts a dispersion, but not theta
                self.neg2_loglik += 2
        rank = self.sweep.rank
        df = sign * (rank - previous_rank)
        score = float(self.neg2_loglik + self._compute_penalty(rank))
        return Step(sign=sign, term=term, df=df, rss=deviance, score=score, model=model, rank=rank)

    def _build_working_factor(self, solution: GLMSolution) -> np.ndarray:
        """Return a factor of `[1 X y]` for the weighted least-squares problem at `solution`."""
        family = solution.family
        state = compute_newton_state(self.design_matrix, family, solution.beta, observed=False)
        factor = factorize_information(self.design_matrix, family, state, observed=False)
        norms = np.linalg.norm(factor, axis=0) + 1e-300
        residual = np.linalg.lstsq((factor / norms).T, state.gradient / norms, rcond=1e-9)[0]
        return np.column_stack([factor, factor @ solution.beta + residual])

    def _compute_score(self, rss: np.ndarray | float, rank: np.ndarray | int) -> np.ndarray:
        """Score the deviance `rss` with the current dispersion or theta, as R's `drop1` does."""
        assert self.solution is not None
        current_deviance = self.solution.deviance
        if self.family.name == "gaussian":
            deviance_ratio = np.maximum(rss, 1e-300) / max(current_deviance, 1e-300)
            change = self.row_count * np.log(deviance_ratio)
        else:
            change = np.subtract(rss, current_deviance) / self.dispersion
        return self.neg2_loglik + change + self._compute_penalty(rank)

    def evaluate_moves(self, step: Step, direction: str) -> CandidateMoves:
        """Approximate all moves from `step` by least squares, and fit those that could be best."""
        moves = super().evaluate_moves(replace(step, rss=self.working_rss), direction)
        change = moves.rss - self.working_rss
        rank = step.rank + moves.sign * moves.df
        deviance = np.maximum(step.rss + change, 0)
        min_deviance = step.rss + change * _MAX_APPROXIMATION_ERROR ** moves.sign.astype(float)
        min_score = self._compute_score(min_deviance, rank)
        score = self._compute_score(deviance, rank)
        is_exact = moves.df == 0
        for index in np.argsort(score, kind="stable"):
            if is_exact[index]:
                continue
            if self.fit_all_candidates or min_score[index] <= score[is_exact].min():
                deviance[index] = self._compute_move_deviance(moves.sign[index], moves.term[index])
                score[index] = self._compute_score(deviance[index], rank[index])
                is_exact[index] = True
        # The lowest score is exact, since an approximate one has a lower bound above an exact one.
        return moves._replace(rss=deviance, score=score)

    def _compute_move_deviance(self, sign: int, term: int) -> float:
        """Return the deviance after the move, or infinity if that model cannot be fitted."""
        assert self.solution is not None
        column_terms = self.column_terms if sign < 0 else self.addition_column_terms
        column_mask = self._get_design_mask(column_terms)
        is_in_term = (column_terms == term)[:-1]
        column_mask = column_mask & ~is_in_term if sign < 0 else column_mask | is_in_term
        try:
            return self._fit_columns(column_mask, self.solution.family).deviance
        except DataError:
            return np.inf

    def _get_design_mask(self, column_terms: np.ndarray) -> np.ndarray:
        """Return `_get_column_mask` without its last entry, which is the response's."""
        return self._get_column_mask(column_terms)[:-1]
