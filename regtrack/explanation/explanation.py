"""A model's explanation: permutation importances, effects, and sentences on the main drivers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import pandas as pd

from ..parallel import Executor
from ..plot_specs import CategoryPlot, EffectPlot, Plot, select_largest_rows
from ..scoring.formula.parser import get_column_names
from ..scoring.runtime.scorer import Scorer
from .ale import compute_effects
from .correlated_features import find_covariate, group_correlated_features
from .effect_model import Effect, EffectModel
from .permutation_importance import PermutationEvaluator
from .sentences import describe_effects, describe_no_effect, format_subject, select_effects

# These constants are judgements of how much a reader can use.
_MAX_DRIVERS = 6
_MAX_IMPORTANCE_RATIO = 100  # of the largest importance to that of any driver
_MAX_DISPLAYED_VARIABLES = 20  # in the importance plot and in `repr`


class _LazyEffects(Mapping[str, pd.DataFrame]):
    """Effect tables that are computed on access, as there can be thousands of variables."""

    def __init__(self, names: Sequence[str], get_table: Callable[[str], pd.DataFrame]) -> None:
        self._names = dict.fromkeys(names)
        self._get_table = get_table

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._names:
            raise KeyError(name)
        return self._get_table(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<the effects of {', '.join(self._names)}>"


class Driver(NamedTuple):
    """One of the most important variables of a model.

    Attributes
    ----------
    name : str
        The variable's name.
    share : float
        Its importance as a fraction of the largest importance.
    sentence : str
        A description of its effect.
    """

    name: str
    share: float
    sentence: str


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The importances and effects of a model's variables, as returned by `Run.explain`.

    Attributes
    ----------
    model : str
        The model's name in the study.
    response : str
        The name of the response column.
    metric : str
        The label of the metric in whose units importance is measured.
    importance : pandas.DataFrame
        By variable, largest first: the permutation `importance` (the increase in held-out error), a
        95% confidence interval from `low` to `high`, and any correlated features that it was
        `shuffled_with`.
    effects : Mapping[str, pandas.DataFrame]
        By variable, a table of each `value` and the mean `prediction` there.
    drivers : tuple of Driver
        The most important of the variables whose importance is statistically significant, each with
        a sentence on its effect.
    held_out : bool
        Whether the error was measured on rows that the model was not trained on.
    components : Mapping[str, Mapping[str, pandas.DataFrame]]
        By driver and then by "month", "weekday", "hour" or "missing": the table behind each
        sentence that is not about the driver's main effect.
    qualifier : str
        The text that follows the response's name under an offset, as in "per unit of years".
    """

    model: str
    response: str
    metric: str
    importance: pd.DataFrame
    effects: Mapping[str, pd.DataFrame]
    drivers: tuple[Driver, ...]
    held_out: bool
    components: Mapping[str, Mapping[str, pd.DataFrame]]
    qualifier: str

    @property
    def quantity(self) -> str:
        """What each `prediction` is of: the response or, under an offset, a rate or difference."""
        return _format_quantity(self.response, self.qualifier)

    def __repr__(self) -> str:
        table = self.importance.head(_MAX_DISPLAYED_VARIABLES).to_string()
        sentences = "\n".join(driver.sentence for driver in self.drivers)
        return f"{table}\n\n{sentences}".rstrip()

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that a study logs.

        Returns
        -------
        dict of str to pandas.DataFrame
            "importance" and, if there are drivers, "effects": their effects and components in long
            format, indexed by variable.
        """
        effects = {}
        for driver in self.drivers:
            effects[driver.name] = self.effects[driver.name]
            for component, table in self.components[driver.name].items():
                effects[f"{driver.name} ({component})"] = table
        if not effects:
            return {"importance": self.importance}
        stacked = pd.concat(
            {name: table.astype({"value": object}) for name, table in effects.items()}
        )
        stacked = stacked.droplevel(1).rename_axis("variable").assign(quantity=self.quantity)
        return {"importance": self.importance, "effects": stacked}

    def build_plots(self) -> dict[str, Plot]:
        """Return the specifications of the importance plot and of the drivers' effect plots.

        Returns
        -------
        dict of str to Plot
            By artifact name. It is empty if there are no variables.
        """
        if self.importance.empty:
            return {}
        plots: dict[str, Plot] = {"importance": self._build_importance_plot()}
        for rank, driver in enumerate(self.drivers, 1):
            correlated_names = self.importance["shuffled_with"][driver.name]
            names = [driver.name, correlated_names] if correlated_names else [driver.name]
            curves = {f"effect_{rank}": (format_subject(names), self.effects[driver.name])}
            for component, curve in self.components[driver.name].items():
                curves[f"effect_{rank}_{component}"] = (f"{driver.name} ({component})", curve)
            for key, (title, curve) in curves.items():
                if len(curve) > 1:
                    plots[key] = EffectPlot(title, self.response, curve, self.qualifier)
        return plots

    def _build_importance_plot(self) -> CategoryPlot:
        table = _select_group_representatives(self.importance)
        correlated_names = table["shuffled_with"]
        label_suffixes = (" (with " + correlated_names + ")").where(correlated_names != "", "")
        table.index = table.index + label_suffixes
        table, title_suffix = select_largest_rows(
            table, table["importance"].clip(lower=0), _MAX_DISPLAYED_VARIABLES
        )
        table = table.assign(value=table["importance"], faint=~(table["low"] > 0))
        row_description = "held-out" if self.held_out else "training"
        axis_label = f"How much worse the {row_description} {self.metric} is when it is shuffled"
        return CategoryPlot(f"importance, with 95% intervals{title_suffix}", axis_label, table)


def _format_quantity(response: str, qualifier: str) -> str:
    return f"{response} {qualifier}" if qualifier else response


def build_explanation(
    model_name: str,
    scorer: Scorer,
    candidate_columns: Sequence[str],
    evaluator: PermutationEvaluator,
    is_held_out: bool,
) -> Explanation:
    """Compute the importances of a model's variables, and describe its drivers.

    Parameters
    ----------
    model_name
        The model's name in the study.
    scorer
        The scorer of the full fit, whose effects are computed.
    candidate_columns
        The columns that the model could have used. Those that it did not use are listed too.
    evaluator
        The fold models and rows on which importance is measured.
    is_held_out
        Whether those rows were held out from those models.
    """
    design = scorer.design
    sample = evaluator.sample
    used_names = get_column_names(*(variable.expr for variable in design.variables.values()))
    offset_only_names = set(get_column_names(*design.offsets)) - set(used_names)
    names = [
        name
        for name in dict.fromkeys([*used_names, *candidate_columns])
        if name not in offset_only_names
    ]
    groups = group_correlated_features(names, evaluator)
    importance = evaluator.compute_importance(groups)
    model = EffectModel(scorer, sample, evaluator.response)
    quantity = _format_quantity(evaluator.response, model.scale.qualifier)
    # Each variable's group, with that variable first.
    group_by_name = {
        name: (name, *(other for other in group if other != name))
        for group in groups
        for name in group
    }
    significant = _select_group_representatives(importance[importance["low"] > 0])
    top_importance = significant.head(_MAX_DRIVERS)["importance"]
    top_importance = top_importance[top_importance > top_importance.max() / _MAX_IMPORTANCE_RATIO]

    @cache
    def get_effects(name: str) -> list[Effect]:
        return compute_effects(model, group_by_name[name])

    def describe_driver(name: str) -> tuple[Driver, list[Effect]] | None:
        group = group_by_name[name]
        total_variance = model.compute_total_variance(group)
        if not total_variance:  # only some folds used it
            return None
        effects = select_effects(get_effects(name), total_variance)
        other_names = [other for other in used_names if other not in group]
        covariate = find_covariate(sample, name, other_names)
        fixed_names = [covariate] if covariate else []
        if model.scale.mode == "response":  # any offset that the quantity still includes
            offset_names = get_column_names(*model.scale.offsets)
            fixed_names += [other for other in offset_names if other in offset_only_names]
        if effects:
            sentence = describe_effects(group, effects, quantity, fixed_names)
        else:
            sentence = describe_no_effect(group, get_effects(name)[0])
        share = top_importance[name] / top_importance.iloc[0]
        return Driver(name=name, share=share, sentence=sentence), effects

    def get_effect_table(name: str) -> pd.DataFrame:
        table = get_effects(name)[0].table.copy()
        table.attrs["quantity"] = quantity
        return table

    results = Executor.get_current().map(describe_driver, list(top_importance.index))
    descriptions = [result for result in results if result is not None]
    return Explanation(
        model=model_name,
        response=evaluator.response,
        metric=evaluator.metric.label,
        importance=importance,
        effects=_LazyEffects(list(importance.index), get_effect_table),
        drivers=tuple(driver for driver, _ in descriptions),
        held_out=is_held_out,
        components={
            driver.name: {effect.component: effect.table for effect in effects if effect.component}
            for driver, effects in descriptions
        },
        qualifier=model.scale.qualifier,
    )


def _select_group_representatives(importance: pd.DataFrame) -> pd.DataFrame:
    """Return the first row of each group of correlated features, whose rows have equal values."""
    has_repeated_values = importance.duplicated(["importance", "low", "high"])
    is_grouped = importance["shuffled_with"] != ""
    return importance[~(has_repeated_values & is_grouped)].copy()
