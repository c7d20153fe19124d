"""Stepwise selection of terms by an information criterion, as in R's `step`.

The search greedily decreases n log(RSS / n) + k rank, with k = 2 for AIC and log n for BIC, one
term at a time. Each iteration evaluates every allowed move with one `Sweep`, and takes the best.
Moves respect marginality: `a` cannot be dropped while `a:b` is in the model, and `a:b` cannot be
added while `a` is in the scope but not in the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...errors import DataError
from .sweep import Sweep

# Scores this close are tied, and the first move is taken. A judgement of rounding error.
_TIE_TOLERANCE = 1e-9
# The increase in score above which a move is rejected. R's `step` uses the same margin.
_MAX_SCORE_INCREASE = 1e-7
_MOVE_SIGNS = np.array([0, -1, 1])  # no change, drop, addition
_NO_MOVES = (np.zeros(0, dtype=int),) * 3


class CandidateMoves(NamedTuple):
    """The moves that are possible from one model, as parallel arrays."""

    sign: np.ndarray  # -1 for a drop, 1 for an addition, and 0 for no change
    term: np.ndarray
    df: np.ndarray  # the absolute change in rank
    rss: np.ndarray  # of the model after the move
    score: np.ndarray  # its information criterion


@dataclass(frozen=True, kw_only=True)
class Step:
    """A move that was taken, as in `CandidateMoves`, with the resulting model's terms and rank."""

    sign: int
    term: int
    df: int
    rss: float
    score: float
    model: list[int]
    rank: int


class Scope(NamedTuple):
    """The models that a search may visit. Terms are indexed in the order of the upper scope.

    Attributes
    ----------
    term_variables
        A mask, terms x variables, of the variables in each term.
    initial_terms
        The terms of the first model.
    required_terms
        The terms that are never dropped: the lower scope.
    has_intercept
        Whether column 0 is in every model.
    assign_columns
        A function from a model's terms to each column's term, or -1, like R's `assign` attribute.
    has_variable_coding
        Whether the result of `assign_columns` depends on the model, as a factor's coding can.
    """

    term_variables: np.ndarray
    initial_terms: list[int]
    required_terms: list[int]
    has_intercept: bool
    assign_columns: Callable[[Sequence[int]], np.ndarray]
    has_variable_coding: bool


def run_search(
    search: LeastSquaresSearch, direction: str, max_steps: int
) -> tuple[list[Step], list[CandidateMoves]]:
    """Take the move with the lowest criterion until none improves it, or for `max_steps` moves.

    `direction` is "both", "backward" or "forward". Returns the steps, of which the first is the
    initial model, and the candidate moves that were evaluated after each step.
    """
    row_count = search.row_count
    steps = [search.fit(search.scope.initial_terms)]
    candidates = []
    if steps[0].rank >= row_count:
        column_count = steps[0].rank + search.sweep.aliased_columns.size
        raise DataError(
            f"Stepwise cannot start from {column_count:,} columns on {row_count:,} rows "
            f"(n_samples={row_count}): no residual degrees of freedom are left. "
            "Use direction='forward', or Lasso."
        )
    # Recoding the remaining terms, or a new dispersion, can cancel a move's predicted improvement.
    needs_verification = search.scope.has_variable_coding or not search.has_exact_scores
    while len(steps) <= max_steps:
        current = steps[-1]
        candidates.append(search.evaluate_moves(current, direction))
        sign, term = _select_best_move(candidates[-1])
        if not sign:
            break
        other_terms = [other for other in current.model if other != term]
        model = search.add_terms(other_terms, [term]) if sign > 0 else other_terms
        step = search.fit(model, sign, term, current.rank)
        if needs_verification:
            is_worse = step.score > current.score + _MAX_SCORE_INCREASE
            if is_worse or any(set(model) == set(visited.model) for visited in steps):
                break
        steps.append(step)
    return steps, candidates


def _select_best_move(moves: CandidateMoves) -> tuple[int, int]:
    """Return the sign and the term of the move to take.

    As in R, the last term that can be dropped without losing rank is dropped first. Making no
    change also has `df` 0, but it has index 0, so it is the last such move only if no drop is.
    """
    index = (moves.df == 0).nonzero()[0][-1]
    if not index:
        index = (moves.score <= moves.score.min() + _TIE_TOLERANCE).argmax()
    return int(moves.sign[index]), int(moves.term[index])


class LeastSquaresSearch:
    """The state of a search: the model that was fitted last, from which moves are evaluated.

    Parameters
    ----------
    factor
        Any matrix with the cross-product of `[1 X y]`.
    row_count
        The number of rows of data.
    scope
        The terms to select from.
    criterion
        "aic", "bic" or "aicc".

    Attributes
    ----------
    is_in_model, column_terms
        A mask of the current model's terms, and each column's term. `fit` sets them.
    marginal_terms, interaction_terms
        Parallel arrays of all pairs of terms in which the second strictly contains the first.
    min_rss
        A smaller RSS is rounding error. It is raised to this value, so that rounding does not
        decide between exact fits.
    """

    has_exact_scores = True  # whether a fitted model's score equals its score as a candidate
    has_dispersion = True

    def __init__(self, factor: np.ndarray, row_count: int, scope: Scope, criterion: str) -> None:
        self.sweep = Sweep(factor)
        self.row_count = row_count
        self.scope = scope
        self.criterion = criterion
        degrees = scope.term_variables.sum(axis=1)
        self.term_degrees = degrees.tolist()
        incidence = scope.term_variables.astype(np.float32)
        is_marginal = (incidence @ incidence.T == degrees[:, None]) & (degrees[:, None] < degrees)
        self.marginal_terms, self.interaction_terms = is_marginal.nonzero()
        self.min_rss = max((1e-13 * self.sweep.norms[-1]) ** 2, np.finfo(float).tiny * row_count)

    def add_terms(self, model: list[int], terms: list[int]) -> list[int]:
        """Return `model` plus `terms`, in R's order: by degree, and then by order of addition."""
        return sorted(model + terms, key=self.term_degrees.__getitem__)

    def fit(self, model: list[int], sign: int = 0, term: int = -1, previous_rank: int = 0) -> Step:
        """Fit the terms in `model`. The other arguments describe the move that led to it."""
        self._set_model(model)
        self.sweep.set_columns(self._get_column_mask(self.column_terms))
        rss = self.sweep.rss
        rank = self.sweep.rank
        df = sign * (rank - previous_rank)
        score = float(self._compute_score(rss, rank))
        return Step(sign=sign, term=term, df=df, rss=rss, score=score, model=model, rank=rank)

    def _set_model(self, model: list[int]) -> None:
        self.is_in_model = np.zeros(len(self.term_degrees), dtype=bool)
        self.is_in_model[model] = True
        self.column_terms = self.scope.assign_columns(model)

    def evaluate_moves(self, step: Step, direction: str) -> CandidateMoves:
        """Evaluate no change, the drops and the additions from `step`, the last model fitted.

        The order matters: evaluating the additions may move the sweep to another coding.
        """
        drops = _NO_MOVES if direction == "forward" else self._evaluate_drops(step)
        additions = _NO_MOVES if direction == "backward" else self._evaluate_additions(step)
        drop_terms, drop_df, drop_rss = drops
        addition_terms, addition_df, addition_rss = additions
        rss = np.maximum(np.concatenate([[step.rss], drop_rss, addition_rss]), 0)
        rank = np.concatenate([[step.rank], step.rank - drop_df, self.sweep.rank + addition_df])
        return CandidateMoves(
            sign=_MOVE_SIGNS.repeat([1, len(drop_terms), len(addition_terms)]),
            term=np.concatenate([[-1], drop_terms, addition_terms]),
            df=np.concatenate([[0], drop_df, addition_df]),
            rss=rss,
            score=self._compute_score(rss, rank),
        )

    def _evaluate_drops(self, step: Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the terms that can be dropped, with each one's decrease in rank and new RSS."""
        can_drop = self.is_in_model.copy()
        can_drop[self.marginal_terms[self.is_in_model[self.interaction_terms]]] = False
        can_drop[self.scope.required_terms] = False
        model = np.array(step.model, dtype=int)
        terms = model[can_drop[model]]
        return terms, *self.sweep.evaluate_drops(self.column_terms, terms)

    def _evaluate_additions(self, step: Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the terms that can be added, with each one's increase in rank and new RSS.

        A term is omitted if it adds no rank, or leaves no residual degrees of freedom.
        """
        can_add = ~self.is_in_model
        can_add[self.interaction_terms[can_add[self.marginal_terms]]] = False
        terms = can_add.nonzero()[0]
        column_terms = self.column_terms
        if self.scope.has_variable_coding:  # R codes each term as if all of them were added
            column_terms = self.scope.assign_columns(self.add_terms(step.model, terms.tolist()))
            self.sweep.set_columns(self._get_column_mask(column_terms))
        self.addition_column_terms = column_terms
        df, rss = self.sweep.evaluate_additions(column_terms, terms)
        is_valid = (df > 0) & (self.sweep.rank + df < self.row_count)
        return terms[is_valid], df[is_valid], rss[is_valid]

    def _get_column_mask(self, column_terms: np.ndarray) -> np.ndarray:
        """Return a mask of the columns of `[1 X y]` that `column_terms` assigns to the model."""
        column_mask = column_terms >= 0
        if self.term_degrees:
            column_mask &= self.is_in_model[column_terms]
        column_mask[0] = self.scope.has_intercept
        return column_mask

    def _compute_score(self, rss: np.ndarray | float, rank: np.ndarray | int) -> np.ndarray:
        """Return n log(RSS / n) plus the penalty, as in R's `extractAIC`."""
        mean_square = np.maximum(rss, self.min_rss) / self.row_count
        return self.row_count * np.log(mean_square) + self._compute_penalty(rank)

    def _compute_penalty(self, rank: np.ndarray | int) -> np.ndarray:
        """Return the criterion's penalty. AICc's correction counts a dispersion as a parameter."""
        penalty = np.multiply(np.log(self.row_count) if self.criterion == "bic" else 2, rank)
        if self.criterion == "aicc":
            parameter_count = rank + self.has_dispersion
            divisor = np.maximum(self.row_count - parameter_count - 1, 0)
            with np.errstate(divide="ignore"):
                penalty = penalty + 2 * parameter_count * (parameter_count + 1) / divisor
        return penalty
