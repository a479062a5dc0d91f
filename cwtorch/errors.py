"""Errors that carry a message for the user."""


class InputError(ValueError):
    """An argument or file that cannot be used. The message names it, says what it was and what to do."""


class SolverError(RuntimeError):
    """A solver stopped early, failed, or gave an answer that its certificate does not support."""
