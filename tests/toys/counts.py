"""Poisson regression by Newton's method, in memory."""

import numpy as np
import pandas as pd
from scipy.special import xlogy

from ..data.design.builder import fit_design
from ..plot_specs import CategoryPlot
from ..scoring.serialization import stored_field, stored_record
from ..solvers.families import Family
from .base.estimator import Model
from .base.fit_result import FitResult
from .base.report import Check, ModelReport
from .linear.scorer import build_linear_scorer


class CountsFamily(Family):
    name = "counts"
    links = ("log",)

    def compute_deviance(self, y, mean):
        return 2 * (xlogy(y, y / mean) - y + mean)


@stored_record("counts", kw_only=True)
class CountsFit(FitResult):
    ratios: pd.DataFrame = stored_field("ratios")


class Counts(Model):
    short_name = "counts"
    family = "counts"

    def __init__(self, formula=None, *, max_iter=25, impute=False, unseen="error"):
        self.formula = formula
        self.max_iter = max_iter
        self.impute = impute
        self.unseen = unseen

    def _fit(self, rows, formulas):
        design = fit_design(rows, formulas[0])

        def build_block_matrix(block):
            values = design.evaluate(block.columns)
            y = design.evaluate_numeric(design.response, block.columns)
            return np.column_stack([y, values.offset, np.ones(len(y)), design.build_matrix(values)])

        table = rows.collect(build_block_matrix)
        y = table[:, 0]
        offset = table[:, 1]
        x = table[:, 2:]
        beta = np.zeros(x.shape[1])
        beta[0] = np.log(y.sum() / np.exp(offset).sum())
        for _ in range(self.max_iter):
            mean = np.exp(x @ beta + offset)
            beta += np.linalg.solve(x.T * mean @ x, x.T @ (y - mean))
        return CountsFit(
            scorer=build_linear_scorer(design, beta, self.unseen),
            formula=str(formulas[0]),
            n_parameters=design.column_count,
            ratios=pd.DataFrame({"value": np.exp(beta[1:])}, design.column_names),
        )

    def build_report(self, rows):
        return ModelReport(
            metrics={"largest_ratio": self.ratios_["value"].max()},
            tables=self.tables(),
            plots={"ratios": CategoryPlot("rate ratios", "Ratio", self.ratios_, "bars")},
            checks=(Check("toy", "It is only a toy."),),
        )
