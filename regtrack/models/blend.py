"""Stacking: a convex combination of the other models of a study."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Never

import pandas as pd

from ..data.table.rows import RowSelection
from ..errors import SettingError
from ..plot_specs import CategoryPlot
from ..scoring.design import Design, Variable
from ..scoring.formula.parser import Expr, deparse, get_column_names, quote
from ..scoring.runtime.scorer import Mixture, Scorer, UnseenPolicy
from ..scoring.schema import InputSchema
from ..scoring.serialization import stored_field, stored_record
from .base.capabilities import Capabilities
from .base.estimator import Model
from .base.fit_result import FitResult
from .base.report import ModelReport
from .base.summary_text import SummaryText, align_columns, format_number


class BlendMember(NamedTuple):
    """A fitted model that a blend may include."""

    fit: FitResult
    complexity: float


@stored_record("blend", kw_only=True)
class BlendFit(FitResult):
    """The fit result of a `Blend`."""

    blend: pd.DataFrame = stored_field("blend")
    complexity: float = stored_field("complexity")


class Blend(Model):
    """A weighted mean of a study's other models, fitted to their out-of-fold predictions.

    Only a study can fit a blend, which it does last. The weights are non-negative and sum to 1,
    and members with a negligible contribution are excluded. With a family, the mean is taken on
    the link scale.

    Parameters
    ----------
    formula : None
        Unused, since each member has its own formula.
    unseen : str, default "error"
        As in `OLS`.

    Attributes
    ----------
    blend_ : pandas.DataFrame
        One row per member, with its weight.
    """

    short_name = "blend"
    fit_type = BlendFit
    impute = False

    fit_: BlendFit
    blend_: pd.DataFrame

    def __init__(self, formula: str | None = None, *, unseen: UnseenPolicy = "error") -> None:
        self.formula = formula
        self.unseen = unseen

    @property
    def capabilities(self) -> Capabilities:
        """A member may have smooth terms."""
        return Capabilities(supports_smooths=True)

    def _build_rows(self, *fit_arguments: object) -> Never:
        raise SettingError(
            "A Blend weights other models by their out-of-fold predictions, so only a study can "
            "fit it. Pass it to run() in models=, together with the models to blend."
        )

    def combine(
        self, members: Mapping[str, BlendMember], weights: pd.Series, rows: RowSelection, link: str
    ) -> BlendFit:
        """Combine fitted models into the fit result of a blend.

        Parameters
        ----------
        members : mapping of str to BlendMember
            The fitted models, by name.
        weights : pandas.Series
            The weight of each member, by name. Members with zero weight are excluded.
        rows : RowSelection
            The training rows.
        link : str
            The link function on whose scale the predictions are averaged.

        Returns
        -------
        BlendFit
            The fit result. The estimator itself is not modified.
        """
        weights = weights[weights > 0].sort_values(ascending=False, kind="stable")
        selected_members = [members[name] for name in weights.index]
        scorers = [member.fit.scorer for member in selected_members]
        candidate_columns = dict.fromkeys(
            name for scorer in scorers for name in scorer.candidate_columns
        )
        mixture_scorer = replace(
            build_mixture_scorer(scorers, tuple(weights), link),
            unseen=self.unseen,
            schema=_merge_schemas([scorer.schema for scorer in scorers]),
            candidate_columns=tuple(candidate_columns),
        )
        design = mixture_scorer.design
        right_hand_side = " + ".join(map(quote, design.inputs)) or "1"
        return BlendFit(
            scorer=mixture_scorer,
            formula=f"{deparse(design.response)} ~ {right_hand_side}",
            n_parameters=max(member.fit.n_parameters for member in selected_members),
            n_rows=rows.row_count,
            weights=rows.table.weights_column,
            blend=weights.rename_axis("member").to_frame("weight"),
            complexity=1 + sum(member.complexity for member in selected_members),
        )

    @property
    def complexity(self) -> float:
        """One more than the total complexity of the members."""
        return self.fit_.complexity

    def get_resolved_params(self) -> dict[str, object]:
        """Return the parameters that a study logs.

        Returns
        -------
        dict
            The parameters, and the weighted sum of the members as text under "members".
        """
        terms = (f"{weight:.2f} {name}" for name, weight in self.blend_["weight"].items())
        return {**super().get_resolved_params(), "members": " + ".join(terms)}

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Build the tables and plots that a study logs for this model.

        Parameters
        ----------
        rows : RowSelection or None
            The training rows. Unused.

        Returns
        -------
        ModelReport
            The member weights, as a table and a bar plot.
        """
        plot = CategoryPlot("members", "Weight", self.blend_.set_axis(["value"], axis=1), "bars")
        return ModelReport(tables=self.tables(), plots={"weights": plot})

    def summary(self) -> SummaryText:
        """Summarise the fit.

        Returns
        -------
        SummaryText
            The formula and the weight of each member.
        """
        weight_rows = [
            [name, format_number(weight)] for name, weight in self.blend_["weight"].items()
        ]
        return SummaryText.from_lines(
            f"Blend: {self.formula_}", "\n" + align_columns([["", "Weight"], *weight_rows])
        )


def build_mixture_scorer(scorers: list[Scorer], weights: tuple[float, ...], link: str) -> Scorer:
    """Build a scorer that averages `scorers` with `weights` on the scale of `link`."""
    members = tuple(
        replace(scorer, schema=InputSchema(), conformal_intervals=None) for scorer in scorers
    )
    design = _merge_designs([scorer.design for scorer in scorers])
    return Scorer(design, Mixture(members, weights, link), link=link)


def _merge_designs(designs: list[Design]) -> Design:
    """Return a design that reads the columns of all `designs`. Earlier designs take precedence."""
    variables: dict[str, Variable] = {}
    for design in designs:
        for label, variable in design.variables.items():
            variables.setdefault(label, variable)
    column_types: dict[str, str] = {}
    for design in reversed(designs):
        column_types |= design.column_types
    return Design(
        response=Expr("name", get_column_names(designs[0].response)[0]),
        column_types=column_types,
        variables=variables,
        terms=(),
        intercept=True,
        offsets=tuple(dict.fromkeys(offset for design in designs for offset in design.offsets)),
    )


def _merge_schemas(schemas: list[InputSchema]) -> InputSchema:
    """Return a schema with the union of the columns of `schemas`, and of their levels."""
    columns = dict(schemas[0].columns)
    for schema in schemas[1:]:
        for name, column in schema.columns.items():
            levels = dict.fromkeys((*columns.get(name, column).levels, *column.levels))
            columns[name] = replace(column, levels=tuple(levels))
    return replace(schemas[0], columns=columns)
