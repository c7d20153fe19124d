"""The immutable result of fitting, whose fields are the estimator's fitted `name_` attributes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...data.profiling.reference_profile import ReferenceProfile
from ...data.table.sample import BackgroundData
from ...scoring.predictors.external import External
from ...scoring.runtime.scorer import Scorer
from ...scoring.serialization import get_stored_keys, stored_field, stored_record
from .report import Check


@stored_record("fit", kw_only=True)
class FitResult:
    """The fitted state of a model. `Model._fit` sets the fields that have no default."""

    # Stored separately, so that a server needs only the `scoring` package.
    scorer: Scorer = stored_field(None)
    formula: str = stored_field("formula")
    n_parameters: float = stored_field("n_parameters")  # p in the adjusted R²
    # `Model` sets the remaining fields.
    n_rows: int = stored_field("n_rows", default=0)
    weights: str | None = stored_field("weights", default=None)  # the column's name
    screened: pd.DataFrame | None = stored_field("screened", default=None)
    preparation: pd.DataFrame | None = stored_field("preparation", default=None)
    # The baseline of contributions. An unsaved model can build it from its training rows instead.
    background: BackgroundData | None = stored_field("reference", default=None)
    # Only a study sets this.
    reference_profile: ReferenceProfile | None = stored_field("norms", default=None)
    # Whether the training data had column names.
    named: bool = stored_field("named", default=True)

    @property
    def n_features_in(self) -> int:
        """The number of input columns, as in scikit-learn."""
        return len(self.scorer.schema.column_order)

    @property
    def feature_names_in(self) -> np.ndarray:
        """The names of the input columns, as in scikit-learn."""
        if not self.named or not self.scorer.schema.column_order:
            raise AttributeError("The training data had no column names.")
        return np.array(self.scorer.schema.column_order, dtype=object)

    def iter_warnings(self) -> Iterator[Check]:
        """Yield the failed checks that `Model.fit` warns about even outside a study."""
        return iter(())

    @classmethod
    def from_format1(cls, attributes: Mapping[str, Any], scorer: Scorer) -> FitResult:
        """Build a fit from a format 1 estimator's `attributes`.

        A field's stored key is its format 1 attribute name without the trailing underscore.
        """
        field_by_key = get_stored_keys(cls)
        field_values = {
            field_by_key[name[:-1]]: value
            for name, value in attributes.items()
            if name[:-1] in field_by_key
        }
        column_order = attributes.get("_positional", attributes.get("feature_names_in_", ()))
        scorer = replace(scorer, schema=replace(scorer.schema, column_order=tuple(column_order)))
        has_names = "feature_names_in_" in attributes or "n_features_in_" not in attributes
        return cls(scorer=scorer, **field_values, named=has_names)


def get_external_estimator(scorer: Scorer) -> object:
    """Return the third-party estimator that `scorer` calls, or None."""
    return scorer.predictor.estimator if isinstance(scorer.predictor, External) else None
