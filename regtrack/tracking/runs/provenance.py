"""The tags that record the user, the script and the Git commit that started a run."""

import subprocess
from pathlib import Path

from mlflow.tracking.context.registry import resolve_tags

from ..store.environment import quiet_mlflow

_COMMIT_TAG = "mlflow.source.git.commit"
_GIT_QUERIES = {
    _COMMIT_TAG: ["rev-parse", "--verify", "HEAD"],
    "mlflow.source.git.branch": ["branch", "--show-current"],
    "mlflow.source.git.repoURL": ["config", "--get", "remote.origin.url"],
}


def resolve_provenance_tags() -> dict[str, str]:
    """Return the user, source and Git tags of `mlflow.start_run`.

    MLflow reads the commit through GitPython, and silently omits the Git tags if Git is older
    than 2.42. They are then read from the `git` command.
    """
    with quiet_mlflow:
        tags = {key: str(value) for key, value in resolve_tags().items()}
    if _COMMIT_TAG in tags:
        return tags
    script_directory = Path(tags.get("mlflow.source.name", "")).parent
    return (_read_git_tags(script_directory) or _read_git_tags(Path())) | tags


def _read_git_tags(directory: Path) -> dict[str, str]:
    """Return the Git tags of the repository that contains `directory`, if there is one."""
    is_ignored = _run_git(directory, ["check-ignore", "."])  # for example, a virtual environment
    if is_ignored or not _run_git(directory, _GIT_QUERIES[_COMMIT_TAG]):
        return {}
    outputs = {tag: _run_git(directory, arguments) for tag, arguments in _GIT_QUERIES.items()}
    return {tag: output for tag, output in outputs.items() if output}


def _run_git(directory: Path, arguments: list[str]) -> str:
    """Return the command's output, or an empty string if it fails or Git is not installed."""
    command = ["git", "-C", str(directory), *arguments]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, errors="replace")
    except OSError, subprocess.CalledProcessError:
        return ""
    return output.strip()
