"""An estimator's pickle state, as in a saved `Pipeline`: its serialized fit, without its rows."""

from typing import Any

from ...scoring.runtime import format1
from ...scoring.serialization import FORMAT_VERSIONS, Arrays, check_format_version, decode, encode
from .fit_result import FitResult


def pack_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the pickle state of an estimator that has these `attributes`."""
    state = {name: value for name, value in attributes.items() if name != "_rows"}
    if fit := state.pop("fit_", None):
        arrays: Arrays = {}
        encoded_scorer = encode(fit.scorer, arrays)
        encoded_fit = encode(fit, arrays)
        version = FORMAT_VERSIONS["model"]
        # The order of this tuple is part of the stored format.
        state["_stored"] = (version, encoded_scorer, encoded_fit, arrays, fit.scorer.estimators)
    return state


def unpack_state(state: dict[str, Any], fit_type: type[FitResult]) -> dict[str, Any]:
    """Return an estimator's attributes from a pickle `state` of any supported format."""
    if "scorer_" in state:
        return _convert_format1_state(state, fit_type)
    if "_stored" not in state:
        return state
    version, encoded_scorer, encoded_fit, arrays, estimators = state.pop("_stored")
    check_format_version("model", version, "A pickled model")
    scorer = decode(encoded_scorer, arrays).with_estimators(iter(estimators))
    return state | {"fit_": decode(encoded_fit, arrays, scorer=scorer)}


def _convert_format1_state(state: dict[str, Any], fit_type: type[FitResult]) -> dict[str, Any]:
    scorer = format1.convert_scorer(state["scorer_"], state["scorer_"].predictor)
    if "design_" in state:
        state["design_"] = format1.convert_design(state["design_"])
    # Keep the constructor parameters and scikit-learn's version marker.
    parameters = {
        name: value
        for name, value in state.items()
        if not (name.startswith("_") or name.endswith("_")) or "sklearn" in name
    }
    return parameters | {"fit_": fit_type.from_format1(state, scorer)}
