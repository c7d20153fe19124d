"""Formatting of numbers and of users' text, for every layer."""

import unicodedata

_MAX_POSITIONAL_VALUE = 1e12  # larger numbers are written with an exponent


def get_display_width(text: str) -> int:
    """Return the terminal columns of `text`, where a wide East Asian character takes two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def escape_control_characters(text: object) -> str:
    """Replace the characters that could move a terminal's cursor or change its colors."""
    return "".join(
        character if character.isprintable() or character == "\n" else "?"
        for character in str(text)
    )


def format_significant(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, or as an integer if it has more than that."""
    if 10**digits - 0.5 <= abs(value) < _MAX_POSITIONAL_VALUE:
        return f"{value:,.0f}"
    return f"{value:,.{digits}g}"


def format_signed(value: float) -> str:
    """Format `value` to three significant digits, with a sign even if it is positive."""
    text = format_significant(value)
    return text if value < 0 else f"+{text}"
