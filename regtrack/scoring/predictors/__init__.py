"""One module for each type of fitted predictor."""
