"""A design that contains the columns of every model in the scope of a stepwise search."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...scoring.design import CodedTerm, Design, encode_terms
from ...scoring.formula.terms import Formula
from ...solvers.stepwise.search import Scope


class ScopeDesign:
    """The design of the upper scope, from which each submodel selects its columns.

    The search indexes terms in the order of `upper`, and columns from 0 for the intercept.

    If a term's marginal terms can be absent, a factor's coding depends on the other terms in the
    model. In that case `needs_recoding` is true, and the design has an indicator for every level,
    so that any coding is a subset of its columns.
    """

    def __init__(self, design: Design, upper: Formula, start: Formula) -> None:
        factors = {
            label for label, variable in design.variables.items() if variable.levels is not None
        }
        has_fixed_coding = (
            design.intercept
            and _has_marginal_terms(upper, factors)
            and _has_marginal_terms(start, factors)
        )
        self.needs_recoding = bool(factors) and not has_fixed_coding
        if self.needs_recoding:
            design = design.with_terms(
                tuple((label, False) for label, _ in term) for term in design.terms
            )
        self.design = design
        self.upper = upper
        self._term_indices = {frozenset(term): index for index, term in enumerate(upper.terms)}
        self._get_columns = cache(self._find_columns)

    def build_scope(self, start: Formula, lower: Formula) -> Scope:
        """Return the solver's description of a search from `start` that always keeps `lower`."""
        upper = self.upper
        column_counts = [len(columns) for columns in self.design.term_ranges]
        column_terms = np.repeat(np.arange(len(column_counts)), column_counts)
        # The intercept is the first column and the response is the last. Neither has a term.
        fixed_column_terms = np.concatenate([[-1], column_terms, [-1]])

        def get_column_terms(term_indices: Sequence[int]) -> np.ndarray:
            if not self.needs_recoding:
                return fixed_column_terms
            recoded_column_terms = np.full_like(fixed_column_terms, -1)
            submodel = upper.with_terms(upper.terms[index] for index in term_indices)
            for index, term in zip(term_indices, self._encode_terms(submodel), strict=True):
                recoded_column_terms[self._get_columns(term)] = index
            return recoded_column_terms

        term_has_variable = np.zeros((len(upper.terms), len(upper.variables)), dtype=bool)
        variable_indices = {label: index for index, label in enumerate(upper.variables)}
        for term_index, term in enumerate(upper.terms):
            for label in term:
                term_has_variable[term_index, variable_indices[label]] = True
        start_terms = [self._term_indices[frozenset(term)] for term in start.terms]
        lower_terms = [self._term_indices[frozenset(term)] for term in lower.terms]
        return Scope(
            term_has_variable,
            start_terms,
            lower_terms,
            upper.intercept,
            get_column_terms,
            self.needs_recoding,
        )

    def select_submodel(self, formula: Formula) -> tuple[Design, list[int]]:
        """Return `formula`'s design, and its columns' indices in this one without the intercept."""
        design = self.design.with_terms(self._encode_terms(formula))
        return design, [column - 1 for term in design.terms for column in self._get_columns(term)]

    def _encode_terms(self, formula: Formula) -> tuple[CodedTerm, ...]:
        return encode_terms(formula.terms, self.design.variables, formula.intercept)

    def _find_columns(self, term: CodedTerm) -> list[int]:
        """Return the indices of `term`'s columns, for any coding and order of its variables."""
        design = self.design
        term_index = self._term_indices[frozenset(dict(term))]
        columns = design.term_ranges[term_index]
        scope_term = design.terms[term_index]
        if term == scope_term or (len(columns) == 1 and not self.needs_recoding):
            return [column + 1 for column in columns]
        scope_keys = map(frozenset, design.get_column_keys(scope_term))
        column_by_key = dict(zip(scope_keys, columns, strict=True))
        return [column_by_key[frozenset(key)] + 1 for key in design.get_column_keys(term)]


def _has_marginal_terms(formula: Formula, factors: set[str]) -> bool:
    """Return whether removing any factor from any term gives another term, or the intercept."""
    terms = {frozenset(), *map(frozenset, formula.terms)}
    return all(term - {label} in terms for term in terms for label in term & factors)
