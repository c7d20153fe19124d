"""Runs, saved models and the model registry in MLflow. Only this layer imports MLflow."""
