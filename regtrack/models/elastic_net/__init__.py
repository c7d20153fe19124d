"""The elastic net, the lasso and ridge regression."""
