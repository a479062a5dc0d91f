"""The error for bad input."""


class InputError(ValueError):
    """An argument or file that cannot be used. The message names it, says what it was and what to do."""
