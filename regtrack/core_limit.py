"""The number of cores that the current context may use. Saved models include this module."""

from contextvars import ContextVar

# Set by `Executor.activate`. None means every core.
core_limit: ContextVar[int | None] = ContextVar("core_limit", default=None)
