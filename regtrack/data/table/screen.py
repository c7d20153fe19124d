"""The options of predictor screening, which a table passes on to its folds."""

from dataclasses import dataclass

from ...errors import check_number


@dataclass(frozen=True)
class Screen:
    """Filters by which `run(screen=...)` removes numeric predictors, using only training rows.

    Parameters
    ----------
    correlation : float or None, default 0.9
        If the absolute correlation of two columns exceeds this cutoff, the one that is more
        correlated with the other columns is removed. None disables this filter.
    linear_combos : bool, default True
        Whether to remove a column that is an exact linear combination of earlier columns.
    """

    # The field names are public, and are the keys under which a study stores them.
    correlation: float | None = 0.9
    linear_combos: bool = True

    def __post_init__(self) -> None:
        if self.correlation is not None:
            check_number("correlation", self.correlation, 0, 1)
