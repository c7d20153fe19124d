"""Applying a study's family to its candidate models."""

from dataclasses import replace

from ..data.design.blocks import encode_rows
from ..data.design.builder import fit_design
from ..data.preprocessing.response import check_response_support
from ..data.table.rows import RowSelection
from ..data.table.table import TEST
from ..errors import FormulaError
from ..models.base.estimator import Model
from ..models.blend import Blend
from ..models.external.adapter import Regressor
from ..models.external.link_inference import IDENTITY, detect_link
from ..models.glm import GLM
from ..models.ols import OLS
from ..scoring.formula.parser import deparse, parse
from ..scoring.formula.terms import Formula, is_target_only
from ..solvers.families import GAUSSIAN, Family
from ..solvers.glm.newton import estimate_family_theta


def resolve_family(family: Family, formula: Formula, training_rows: RowSelection) -> Family:
    """Check the response against `family`, and estimate the theta by which models are ranked."""
    if family.name == "gaussian":
        return family
    if formula.response.op != "name":
        raise FormulaError(
            f"With family={family.name!r} the response must be a column, and not "
            f"{deparse(formula.response)}: the family's link replaces a transformation."
        )
    used_rows = RowSelection(training_rows.table, (*training_rows.split_ids, TEST))
    check_response_support(used_rows.with_user_index(), formula, family)
    if not family.needs_shape:
        return family
    encoded = encode_rows(fit_design(training_rows, formula), training_rows)
    theta = estimate_family_theta(
        encoded.blocks, family, encoded.column_mask, training_rows.row_count
    ).shape
    return replace(family, shape=float(f"{theta:.4g}"))


def apply_family_to_all(
    models: dict[str, Model], family: Family
) -> tuple[dict[str, Model], list[str]]:
    """Return the models that support `family`, set to it, and notes on the others."""
    converted_models = {}
    omitted_names = []
    notes = []
    for name, original_model in models.items():
        model = apply_family(original_model, family)
        new_name = "glm" if name == "ols" and isinstance(model, GLM) else name
        if model is None or (new_name != name and new_name in models):
            omitted_names.append(name)
            continue
        converted_models[new_name] = model
        if "link" in model.get_params(deep=False) and family.name not in ("gaussian", model.family):
            notes.append(f"{name} keeps its own family, {model.family}.")
    if omitted_names:
        *first_names, last_name = omitted_names
        names = f"{', '.join(first_names)} and {last_name}" if first_names else last_name
        notes.append(f"Left out {names}, which cannot fit the {family.name} family.")
    return converted_models, notes


def apply_family(model: Model, family: Family) -> Model | None:
    """Return `model` set to `family`, or None if it does not support it. Validate its settings."""
    if family.name == "gaussian" or _should_ignore_family(model):
        converted_model: Model | None = model
    else:
        converted_model = _convert_model(model, family)
    (model if converted_model is None else converted_model).check_settings()
    return converted_model


def _should_ignore_family(model: Model) -> bool:
    # Gaussian is the default, so it counts as the user's choice only with an explicit link.
    is_explicitly_gaussian = model.family == "gaussian" and model.link in GAUSSIAN.links
    return is_explicitly_gaussian or isinstance(model, Blend) or _has_transformed_response(model)


def _convert_model(model: Model, family: Family) -> Model | None:
    if isinstance(model, Regressor):
        link = None if is_classifier(model) else detect_link(model.estimator)
        has_wrong_link = link == IDENTITY or (link and family.link_name != "log")
        return None if has_wrong_link else model
    if type(model) is OLS:
        model = GLM(**model.get_params())
    params = model.get_params()
    if "family" not in params:
        return None if model.family == "gaussian" else model
    if model.family not in ("gaussian", family.name):
        return model
    shape_name = "power" if family.name == "tweedie" else "theta"
    defaults = {"link": family.link_name, shape_name: family.shape}
    unset_params = {
        name: value for name, value in defaults.items() if name in params and params[name] is None
    }
    return model.set_params(family=family.name, **unset_params)


def is_classifier(model: Model) -> bool:
    """Return whether `model` wraps a scikit-learn classifier."""
    return hasattr(getattr(model, "estimator", None), "predict_proba")


def _has_transformed_response(model: Model) -> bool:
    """Return whether `model` has a response such as log(y), and so is compared unchanged."""
    if model.formula is None or is_target_only(model.formula, ()):
        return False
    response = parse(model.formula)[0]
    return response is not None and response.op != "name"
