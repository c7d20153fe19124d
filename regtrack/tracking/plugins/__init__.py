"""MLflow entry points and the UI server."""
