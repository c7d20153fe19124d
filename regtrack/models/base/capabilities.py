"""The properties by which a study decides how to preprocess, fit and evaluate a model."""

from dataclasses import dataclass

from ...scoring.formula.terms import LevelGrouping

# Chosen by judgement, so that a factor adds at most about 50 columns to a model matrix.
DEFAULT_LEVEL_GROUPING = LevelGrouping(max_levels=50, min_frequency=5)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a model supports with its current parameters.

    Attributes
    ----------
    supports_smooths : bool
        Whether it fits `s()`, `te()` and `(1 | g)` terms.
    supports_out_of_core : bool
        Whether fitting needs so few passes over the rows that they can stay on a cluster.
    is_tree_based : bool
        Whether it routes missing numeric values itself, and needs no missing indicators.
    level_grouping : LevelGrouping
        The limits above which automatic preprocessing groups infrequent levels.
    selects_terms : bool
        Whether fitting selects terms, so that each fold may select different ones.
    has_parametric_intervals : bool
        Whether it has R's prediction intervals, which a study then does not replace.
    is_refittable : bool
        Whether a study can refit it in each cross-validation fold.
    uses_executor : bool
        Whether it parallelises through `Executor`, in which case BLAS is limited to one thread.
    """

    supports_smooths: bool = False
    supports_out_of_core: bool = False
    is_tree_based: bool = False
    level_grouping: LevelGrouping = DEFAULT_LEVEL_GROUPING
    selects_terms: bool = False
    has_parametric_intervals: bool = False
    is_refittable: bool = True
    uses_executor: bool = True
