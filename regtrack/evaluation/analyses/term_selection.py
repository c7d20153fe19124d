"""The frequency with which the cross-validation folds select each term."""

from collections import Counter

import pandas as pd

from ...models.base.report import ModelReport
from ...plot_specs import CategoryPlot, select_largest_rows
from ...scoring.runtime.scorer import Scorer
from ..predictions import ModelEvaluation

_MAX_PLOTTED_TERMS = 40  # a judgement of how many labels are legible


def analyze_term_selection(evaluation: ModelEvaluation) -> ModelReport:
    """Report the fraction of folds that select each term, for a model that selects terms."""
    fold_scorers = list(evaluation.fit.fold_scorers.values())
    if not (evaluation.model.unwrapped.capabilities.selects_terms and fold_scorers):
        return ModelReport()
    final_terms = _get_term_labels(evaluation.model.scorer_)
    terms_by_fold = [_get_term_labels(scorer) for scorer in fold_scorers]
    labels = {key: label for terms in (*terms_by_fold, final_terms) for key, label in terms.items()}
    if not labels:
        return ModelReport()
    fold_count = len(fold_scorers)
    selection_counts = Counter(key for terms in terms_by_fold for key in terms)
    table = pd.DataFrame(
        [(selection_counts[key] / fold_count, key in final_terms) for key in labels],
        index=pd.Index(list(labels.values()), name="term"),
        columns=["share_of_folds", "in_final_model"],
    ).sort_values(["share_of_folds", "in_final_model"], ascending=False, kind="stable")

    plotted, title_suffix = select_largest_rows(table, table["share_of_folds"], _MAX_PLOTTED_TERMS)
    points = pd.DataFrame({"value": plotted["share_of_folds"], "faint": ~plotted["in_final_model"]})
    axis_label = f"Fraction of the {fold_count} folds (grey: not in the final model)"
    plot = CategoryPlot(f"term selection frequency{title_suffix}", axis_label, points)
    return ModelReport(tables={"selection": table}, plots={"selection": plot})


def _get_term_labels(scorer: Scorer) -> dict[frozenset[str], str]:
    """Return each term's label, keyed by its set of variables, so that `a:b` matches `b:a`."""
    keys = (frozenset(variable for variable, _ in term) for term in scorer.design.terms)
    return dict(zip(keys, scorer.design.term_labels, strict=True))
