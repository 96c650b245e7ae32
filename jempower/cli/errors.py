"""Failures as one line."""

import traceback

# The files that models were loaded from. A failure inside one is reported with its line.
user_files: set[str] = set()


def one_line(error: Exception) -> str:
    """The cause, and where in the user's file it arose, if it did."""
    text = error.format_message() if hasattr(error, "format_message") else str(error)
    text = text.strip().partition("\n")[0]
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in user_files]
    if frames or not text or isinstance(error, SyntaxError | LookupError):
        text = f"{type(error).__name__}: {text}"
    return f"{frames[-1].filename}, line {frames[-1].lineno}: {text}" if frames else text
