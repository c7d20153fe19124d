"""A study without a store, for the tests of ranking and of the checks."""

import numpy as np
import pandas as pd

from regtrack.study import planning
from regtrack.study.candidates import choose_models
from regtrack.study.results import fit_models, plan_study
from regtrack.study.settings import Settings


def make_study(frame, formula, models, test=None, **options):
    settings = Settings(frame, formula, **options)
    models = choose_models(models, settings.impute)
    return planning.make_study(
        [table for table in (frame, test) if table is not None], settings, models
    ), models


def fit_study(frame, formula, models, **settings):
    results, candidates = plan_study(Settings(frame, formula, models=models, **settings))
    fit_models(results, candidates)
    assert not results.failed
    return results


def evaluate_models(frame, formula, models, **options):
    results, candidates = plan_study(Settings(frame, formula, models, **options))
    fit_models(results, candidates or {"mean": planning.build_baseline(results.study)})
    assert not results.failed
    return results.study, {result.name: result for result in results.model_results}


def make_noise_data(rows, columns, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, columns + 1))
    return pd.DataFrame(values, columns=["y", *(f"x{i}" for i in range(columns))])
