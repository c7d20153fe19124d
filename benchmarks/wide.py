"""Fitting time of the lasso and ridge on many numeric columns, or on a factor of many levels."""

import regtrack as rt

from . import shapes
from .timing import print_header, print_row, time_fit, time_r_call


def main():
    print_header()
    formula = "y ~ x0 + x1 + x2 + x3 + x4 + g"
    for row_count, level_count in ((5000, 900), (5000, 9000), (50_000, 9000)):
        frame = shapes.make_high_cardinality_data(row_count, level_count)
        description = f"{row_count:,} rows, a factor of {frame['g'].nunique():,} levels"
        for model_type, alpha in ((rt.Lasso, 1), (rt.Ridge, 0)):
            peer_seconds = time_r_call(
                frame, f"cv.glmnet(x, y, alpha = {alpha})", "glmnet", sparse=True
            )
            seconds = time_fit(model_type(formula), frame)
            print_row(
                f"{model_type.__name__}, {description}",
                seconds,
                {"sparse `cv.glmnet`": peer_seconds},
            )
    wide_frame = shapes.make_numeric_data(200, 5000)
    peers = {
        "`cv.glmnet`": time_r_call(wide_frame, "cv.glmnet(x, y)", "glmnet"),
        "converged as regtrack is": time_r_call(
            wide_frame, "cv.glmnet(x, y, thresh = 1e-14)", "glmnet"
        ),
    }
    print_row("Lasso, 200 x 5,000", time_fit(rt.Lasso("y ~ ."), wide_frame), peers)
