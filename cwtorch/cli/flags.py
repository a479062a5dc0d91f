"""The library's messages name its own arguments, which a user of the command knows as options."""

import re

_OPTIONS = {
    r"\b(restart|partial|resize|shared)=True\b(?! in Python)": r"--\1",
    r"\btrust_ids=True\b": "--trust-ids",
    r"\bmissing=[\"']drop[\"']": "--drop-missing",
    r'\bcolumns=\{"(\w+)": "(\w+)"\}': r"--column \1=\2",
    r"\bcolumns=(?= )": "--column",
    r"(?<=as in )value_range=\(([\d.]+), ([\d.]+)\)": r"--value-range \1 \2",
    r"\bfree=[\"']find[\"']": "--free find",
    r"\bmask_marks=(?=[ .])": "--mask-marks",
    r"\b(masks|labels)=FOLDER\b": r"--\1 FOLDER",
}


def with_flags(message: str) -> str:
    """
    >>> with_flags('Discard them with restart=True, or pass columns={"edited": "NAME"}.')
    'Discard them with --restart, or pass --column edited=NAME.'
    """
    for keyword, option in _OPTIONS.items():
        message = re.sub(keyword, option, message)
    return message
