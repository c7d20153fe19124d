"""Stepwise term selection, as R's `step` and `MASS::stepAIC`."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from ..._typing import FamilyName
from ...data.design.blocks import encode_rows
from ...data.design.builder import compute_gram_factor, fit_design
from ...data.preprocessing.assignment import resolve_formula
from ...data.table.rows import RowSelection
from ...data.table.source import DataSource
from ...data.table.table import RoleColumns
from ...errors import FormulaError, check_choice, check_number, format_names
from ...plot_specs import CategoryPlot
from ...scoring.formula.terms import Formula
from ...scoring.runtime.scorer import Scorer, UnseenPolicy
from ...scoring.serialization import stored_field, stored_record
from ...solvers.glm.newton import fit_null_model
from ...solvers.stepwise.glm_search import GLMSearch
from ...solvers.stepwise.search import CandidateMoves, LeastSquaresSearch, Step, run_search
from ..base.capabilities import Capabilities
from ..base.estimator import adapt_formula, add_model_roles
from ..base.report import ModelReport
from ..base.summary_text import SummaryText
from ..glm import build_glm_fit, fit_glm_scorer
from ..linear.classical import StandardErrors
from ..linear.glm_result import GLMFit
from ..linear.ols_result import LeastSquaresFit, OLSSolution
from ..linear.scorer import build_linear_scorer
from ..ols import OLS, build_ols_fit
from .scope_design import ScopeDesign

_ACTION_BY_SIGN = ["stay", "add", "drop"]  # indexed by 0, 1 and -1
_MAX_PLOTTED_STEPS = 100  # in the trace plot; chosen for legibility
# The value of rows * terms² up to which a GLM search fits every candidate for `candidates_`.
# A judgement about acceptable run time.
_MAX_EXHAUSTIVE_SEARCH_COST = 1e6

_TRACE_CAPTION = (
    "As in R's step(), the trace omits a constant that is the same for every model "
    "(n + n log 2π + 2, for AIC without weights). The logged aic includes it, as R's AIC() does, "
    "so only differences between models are comparable."
)


@dataclass(frozen=True, kw_only=True)
class _SearchResult:
    """The selected model, and the history of the search."""

    formula: Formula
    ols_solution: OLSSolution | None  # None for a GLM
    steps: list[Step]
    step_terms: list[str]  # the label of the term that each step added or dropped
    candidates: list[CandidateMoves]


@stored_record("stepwise", kw_only=True)
class StepwiseFit(LeastSquaresFit):
    """A least-squares fit of the selected terms, with the history of the search."""

    trace: pd.DataFrame = stored_field("trace")
    candidates: pd.DataFrame = stored_field("candidates")


@stored_record("glm_stepwise", kw_only=True)
class GLMStepwiseFit(GLMFit):
    """A GLM fit of the selected terms, with the history of the search."""

    trace: pd.DataFrame = stored_field("trace")
    candidates: pd.DataFrame = stored_field("candidates")


class Stepwise(OLS):
    """Least squares or a GLM on the terms that a stepwise search selects.

    The attributes and methods of `OLS`, or the attributes of `GLM`, describe the selected model.

    Parameters
    ----------
    formula : str, optional
        The initial model. A forward search without `upper` starts from `lower` instead.
    lower : str, optional
        The terms that are never dropped. By default there are none.
    upper : str, optional
        All the terms that may be added. By default, those of `formula`.
    direction : {"both", "backward", "forward"}, default "both"
        Whether a step may drop a term, add a term, or do either.
    criterion : {"aic", "bic", "aicc"}, default "aic"
        The information criterion to minimise.
    max_steps : int, default 1000
        The maximum number of steps.
    family, link, power, theta
        As in `GLM`. For a family with no likelihood, the criterion uses the deviance divided by a
        dispersion (QAIC).
    se, cluster, impute, unseen
        As in `OLS`.

    Attributes
    ----------
    trace_ : DataFrame
        The steps taken. Row 0 is the initial model.
    candidates_ : DataFrame
        Every candidate move that was evaluated at each step.
    """

    short_name = "stepwise"
    fit_type = StepwiseFit

    trace_: pd.DataFrame
    candidates_: pd.DataFrame

    def __init__(
        self,
        formula: str | None = None,
        lower: str | None = None,
        upper: str | None = None,
        direction: Literal["both", "backward", "forward"] = "both",
        criterion: Literal["aic", "bic", "aicc"] = "aic",
        *,
        max_steps: int = 1000,
        family: FamilyName = "gaussian",
        link: str | None = None,
        power: float | None = None,
        theta: float | None = None,
        se: StandardErrors = "classical",
        cluster: str | None = None,
        impute: bool = False,
        unseen: UnseenPolicy = "error",
    ) -> None:
        super().__init__(formula, se=se, cluster=cluster, impute=impute, unseen=unseen)
        self.lower = lower
        self.upper = upper
        self.direction = direction
        self.criterion = criterion
        self.max_steps = max_steps
        self.family = family
        self.link = link
        self.power = power
        self.theta = theta

    def summary(self) -> SummaryText:
        """Describe the search and the selected model.

        Returns
        -------
        str
            The step count and the change in the criterion, followed by R's summary.
        """
        scores = self.trace_["aic"]
        criterion_name = "AICc" if self.criterion == "aicc" else self.criterion.upper()
        return SummaryText.from_lines(
            f"Stepwise ({self.direction}): {len(scores) - 1} steps took {criterion_name} from "
            f"{scores.iloc[0]:.2f} to {scores.iloc[-1]:.2f}.",
            super().summary(),
            "\nThese p-values and intervals are optimistic: the same rows chose the terms.",
        )

    @property
    def capabilities(self) -> Capabilities:
        """A least-squares search runs out of core, because it needs only the Gram factor."""
        return replace(
            super().capabilities,
            supports_out_of_core=self.distribution.is_least_squares,
            selects_terms=True,
        )

    def check_settings(self) -> None:
        """Raise SettingError if a constructor parameter is invalid."""
        super().check_settings()
        check_choice("direction", self.direction, ("both", "backward", "forward"))
        check_choice("criterion", self.criterion, ("aic", "bic", "aicc"))
        check_number("max_steps", self.max_steps, 0, integer=True)

    def resolve_formulas(
        self, source: DataSource, formula_text: str, role_columns: RoleColumns
    ) -> list[Formula]:
        """Return the upper scope, the initial model and the lower scope."""
        [start] = super().resolve_formulas(source, formula_text, role_columns)
        all_role_columns = add_model_roles(self, role_columns)

        def resolve_scope(scope_text: str) -> Formula:
            if "~" not in str(scope_text):
                scope_text = f"~ {scope_text}"
            scope = resolve_formula(source, scope_text, all_role_columns, start.response)
            return adapt_formula(self, scope, is_model_parameter=True)

        lower = resolve_scope(self.lower or "1")
        upper = start if self.upper is None else resolve_scope(self.upper)
        # A scope supplies only terms. The response, intercept and offsets come from `formula`.
        upper = replace(
            start, variables=upper.variables, terms=upper.terms, dot_columns=upper.dot_columns
        )
        _check_terms_included(start, "the formula", upper, "upper")
        _check_terms_included(lower, "lower", start, "the formula")
        if self.direction == "forward" and self.upper is None:
            start = start.with_terms(lower.terms)
        return [upper, start, lower]

    def get_resolved_params(self) -> dict[str, object]:
        """Return the parameters, the number of steps taken and the selected formula."""
        return {
            **super().get_resolved_params(),
            "steps": len(self.trace_) - 1,
            "selected": self.formula_,
        }

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Return the selected model's report, with the criterion at each step."""
        reached_max_steps = len(self.trace_) > self.max_steps
        note = f"The search stopped at max_steps={self.max_steps}."
        return super().build_report(rows) + ModelReport(
            series={"step_aic": self.trace_["aic"].tolist()},
            long_tables=("candidates",),
            captions=(_TRACE_CAPTION,) if isinstance(self.fit_, StepwiseFit) else (),
            plots={"aic_trace": _build_trace_plot(self.trace_, self.criterion.upper())},
            notes=(note,) if reached_max_steps else (),
        )

    def _get_required_variables(self, formulas: list[Formula]) -> list[str]:
        _, _, lower = formulas
        return list(lower.variables)

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> StepwiseFit | GLMStepwiseFit:
        result = _select_terms(self, rows, formulas, reports_candidates=True)
        trace = _build_trace_table(result)
        candidates = _build_candidate_table(formulas[0], result.candidates)
        if result.ols_solution is not None:
            ols_fit = build_ols_fit(self, rows, result.formula, result.ols_solution)
            return StepwiseFit(**vars(ols_fit), trace=trace, candidates=candidates)
        return GLMStepwiseFit(
            **vars(build_glm_fit(self, rows, result.formula)),
            trace=trace.rename(columns={"rss": "deviance"}),
            candidates=candidates.rename(columns={"rss": "deviance"}),
        )

    def _fit_scorer(self, rows: RowSelection, formulas: list[Formula]) -> Scorer:
        result = _select_terms(self, rows, formulas, reports_candidates=False)
        solution = result.ols_solution
        if solution is None:
            return fit_glm_scorer(self, rows, result.formula)
        return build_linear_scorer(solution.design, solution.beta, self.unseen)


def _select_terms(
    model: Stepwise, rows: RowSelection, formulas: list[Formula], *, reports_candidates: bool
) -> _SearchResult:
    """Run the search. With `reports_candidates`, a small GLM search fits every candidate."""
    upper, start, lower = formulas
    family = model.distribution
    scope_design = ScopeDesign(fit_design(rows, upper), upper, start)
    model.validate_design(scope_design.design, rows)
    row_count = rows.row_count
    scope = scope_design.build_scope(start, lower)
    gram = None
    if family.is_least_squares:
        gram = compute_gram_factor(scope_design.design, rows)
        r_factor = gram.build_uncentered_factor()
        search = LeastSquaresSearch(r_factor, row_count, scope, model.criterion)
    else:
        rows.check_in_memory(f"A {family.name} stepwise search")
        blocks = encode_rows(scope_design.design, rows).blocks
        is_small = row_count * len(upper.terms) ** 2 <= _MAX_EXHAUSTIVE_SEARCH_COST
        fits_all = reports_candidates and is_small
        null_model = fit_null_model(blocks, family, upper.intercept)
        search = GLMSearch(blocks, family, null_model, row_count, scope, model.criterion, fits_all)
    steps, candidates = run_search(search, model.direction, model.max_steps)
    formula, step_terms = _apply_steps(start, upper, steps)
    ols_solution = None
    if gram is not None:
        design, columns = scope_design.select_submodel(formula)
        ols_solution = OLSSolution.from_gram_factor(design, gram.select([*columns, -1]))
    return _SearchResult(
        formula=formula,
        ols_solution=ols_solution,
        steps=steps,
        step_terms=step_terms,
        candidates=candidates,
    )


def _build_trace_plot(trace: pd.DataFrame, criterion_name: str) -> CategoryPlot:
    positions = np.linspace(0, len(trace) - 1, _MAX_PLOTTED_STEPS).round().astype(int)
    plotted_steps = trace.iloc[np.unique(positions)]
    signs = plotted_steps["action"].map({"start": "start", "drop": "\u2212", "add": "+"})
    labels = signs + " " + plotted_steps["term"]
    scores = pd.DataFrame({"value": plotted_steps["aic"].to_numpy()}, labels)
    title = f"{criterion_name} after each step"
    if len(plotted_steps) < len(trace):
        title += f" ({len(plotted_steps)} of {len(trace)} shown)"
    return CategoryPlot(title, criterion_name, scores, "line")


def _build_trace_table(result: _SearchResult) -> pd.DataFrame:
    steps = result.steps
    columns = {
        "action": ["start", *(_ACTION_BY_SIGN[step.sign] for step in steps[1:])],
        "term": result.step_terms,
        "df": [step.df for step in steps],
        "rss": [step.rss for step in steps],
        "aic": [step.score for step in steps],
    }
    return pd.DataFrame(columns, pd.RangeIndex(len(steps), name="step"))


def _build_candidate_table(upper: Formula, moves_by_step: list[CandidateMoves]) -> pd.DataFrame:
    """Return every evaluated move, sorted by step and then by the criterion."""
    no_moves = CandidateMoves(*np.zeros((5, 0), dtype=int))  # in case there are no steps
    moves = CandidateMoves(*map(np.concatenate, zip(no_moves, *moves_by_step, strict=True)))
    move_counts = [len(step_moves.sign) for step_moves in moves_by_step]
    step_numbers = np.repeat(np.arange(len(moves_by_step)), move_counts)
    order = np.lexsort((moves.score, step_numbers))
    term_labels = pd.Index([*(":".join(term) for term in upper.terms), ""])
    columns = {
        "step": step_numbers,
        "action": pd.Index(_ACTION_BY_SIGN).take(moves.sign[order]),
        "term": term_labels.take(moves.term[order]),
        "df": moves.df[order],
        "rss": moves.rss[order],
        "aic": moves.score[order],
    }
    return pd.DataFrame(columns, copy=False)


def _apply_steps(start: Formula, upper: Formula, steps: list[Step]) -> tuple[Formula, list[str]]:
    """Return the final formula and the label of each step's term, in R's variable order.

    R rewrites the formula after each step, which can turn `a:b` into `b:a`.
    """
    terms = list(start.terms)
    variable_order = list(start.variables)
    step_terms = [""]

    def reorder_term(term: tuple[str, ...]) -> tuple[str, ...]:
        return term if len(term) == 1 else tuple(sorted(term, key=variable_order.index))

    for step in steps[1:]:
        scope_term = upper.terms[step.term]
        variable_order += [label for label in scope_term if label not in variable_order]
        model_term = reorder_term(scope_term)
        if step.sign > 0:
            step_terms.append(":".join(scope_term))
            terms = sorted([*terms, model_term], key=len)
        else:
            step_terms.append(":".join(model_term))
            terms.remove(model_term)
        previous_order = variable_order
        variable_order = list(dict.fromkeys(itertools.chain.from_iterable(terms)))
        if variable_order != previous_order:
            terms = [reorder_term(term) for term in terms]
    variables = {label: upper.variables[label] for label in variable_order}
    return replace(upper, variables=variables, terms=tuple(terms)), step_terms


def _check_terms_included(inner: Formula, inner_name: str, outer: Formula, outer_name: str) -> None:
    """Raise FormulaError if `inner` has a term that is not in `outer`."""
    outer_terms = set(map(frozenset, outer.terms))
    extra_terms = [":".join(term) for term in inner.terms if frozenset(term) not in outer_terms]
    if extra_terms:
        raise FormulaError(
            f"{inner_name} has {format_names(extra_terms)}, which {outer_name} does not include."
        )
