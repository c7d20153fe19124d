"""Parsing of dates and times from text, and handling of their time zones."""

import pandas as pd

from .arrays import TEXT_DTYPE, make_cell_error

ISO_FORMAT = "ISO8601"
DAY_MONTH_PATTERN = r"\d{1,2}[./-]\d{1,2}[./-]\d{4}"
# The time zone of a column whose UTC offsets differ, in which a naive time is ambiguous.
MIXED_TIME_ZONES = "several"

_NAMED_MONTH_PATTERN = r"\d{1,2}[ -][A-Za-z]{3,9}[ -]\d{4}|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
_YEAR_FIRST_PATTERN = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}(?:[T ].*)?|(?:19|20|21)\d{6}(?:T\d.*)?"
_UTC_OFFSET_PATTERN = r"^.*[T ]\d[\d:.,]* ?(Z|[-+]\d{1,2}(?::?\d\d)?)$"
_TIME_FORMAT_BY_PATTERN = {"": "", r" \d{1,2}:\d\d": " %H:%M", r" \d{1,2}:\d\d:\d\d": " %H:%M:%S"}
_DAY_FIRST_FORMAT = "%d/%m/%Y"
_MONTH_FIRST_FORMAT = "%m/%d/%Y"
_PATTERN_BY_FORMAT = {ISO_FORMAT: _YEAR_FIRST_PATTERN, "mixed": _NAMED_MONTH_PATTERN} | {
    date_format + time_format: DAY_MONTH_PATTERN + time_pattern
    for time_pattern, time_format in _TIME_FORMAT_BY_PATTERN.items()
    for date_format in (_DAY_FIRST_FORMAT, _MONTH_FIRST_FORMAT)
}


def find_date_formats(text: pd.Series) -> list[str]:
    """Return the formats that parse all of `text`: two if day and month order is ambiguous."""
    distinct_text = pd.Series(text.dropna().unique(), dtype=TEXT_DTYPE)
    if distinct_text.empty:
        return [ISO_FORMAT]
    return [
        date_format
        for date_format, pattern in _PATTERN_BY_FORMAT.items()
        if distinct_text.str.fullmatch(pattern).all()
        and parse_dates(distinct_text, date_format).notna().all()
    ]


def can_skip_format_inference(text: pd.Series, trained_format: str | None) -> bool:
    """Return whether `parse_timestamps` would parse or reject `text` without inferring a format."""
    is_year_first = text.str.fullmatch(_YEAR_FIRST_PATTERN).all()
    return bool(is_year_first or parse_dates(text, trained_format or ISO_FORMAT).notna().all())


def compute_date_format_flags(text: pd.Series, trained_format: str | None) -> pd.DataFrame:
    """Return, for each string, the properties from which `parse_timestamps` infers a format."""
    dates = {
        date_format: parse_dates(text[text.str.fullmatch(pattern)], date_format).reindex(text.index)
        for date_format, pattern in _PATTERN_BY_FORMAT.items()
    }
    properties = {date_format: values.notna() for date_format, values in dates.items()}
    for time_format in _TIME_FORMAT_BY_PATTERN.values():
        day_first_dates = dates[_DAY_FIRST_FORMAT + time_format]
        month_first_dates = dates[_MONTH_FIRST_FORMAT + time_format]
        properties[f"same_date{time_format}"] = day_first_dates == month_first_dates
    properties["trained_format"] = parse_dates(text, trained_format or ISO_FORMAT).notna()
    properties["is_utc"] = extract_utc_offsets(text) == "+00:00"
    return pd.DataFrame(properties)


def infer_date_format(text: pd.Series) -> str | None:
    """Return the format of `text`, or None if none fits or those that fit give different dates."""
    formats = find_date_formats(text)
    if len(formats) > 1 and not parse_dates(text, formats[0]).equals(parse_dates(text, formats[1])):
        return None
    return formats[0] if formats else None


def _is_numeric_day_month_format(date_format: str | None) -> bool:
    if date_format is None:
        return False
    return date_format.startswith(("%d", "%m")) and "%b" not in date_format.lower()


def _to_utc_timestamps(text: pd.Series, date_format: str) -> pd.Series:
    return pd.to_datetime(text, format=date_format, utc=True, errors="coerce").dt.as_unit("us")


def parse_dates(text: pd.Series, date_format: str) -> pd.Series:
    """Parse `text` as UTC timestamps, with NaT where it does not match. A naive time is UTC."""
    is_year_first = text.str.fullmatch(_YEAR_FIRST_PATTERN).fillna(False)
    if date_format == ISO_FORMAT:  # without the mask, pandas parses a number such as 2024
        return _to_utc_timestamps(text.where(is_year_first), ISO_FORMAT)
    if date_format == "mixed":  # without the mask, pandas guesses the order of 01/02/2024
        has_named_month = text.str.fullmatch(_NAMED_MONTH_PATTERN).fillna(False)
        dates = _to_utc_timestamps(text.where(has_named_month), date_format)
    else:
        dates = _to_utc_timestamps(text, date_format)
    has_slashes = date_format.startswith((_DAY_FIRST_FORMAT, _MONTH_FIRST_FORMAT))
    if has_slashes and dates.count() < text.count():
        slashed_text = text.str.replace(r"[.-]", "/", regex=True)
        dates = dates.fillna(_to_utc_timestamps(slashed_text, date_format))
    if dates.hasnans:
        # A year-first date is unambiguous, and a workbook's date cells arrive in that format.
        dates = dates.fillna(_to_utc_timestamps(text.where(is_year_first), ISO_FORMAT))
    return dates


def extract_utc_offsets(values: pd.Series) -> pd.Series:
    """Return each time's UTC offset as +HH:MM, or a missing value for a naive time."""
    text = values.astype(TEXT_DTYPE)
    aware_text = text.where(text.str.fullmatch(_UTC_OFFSET_PATTERN).fillna(False))
    suffix = aware_text.str.replace(_UTC_OFFSET_PATTERN, r"\1", regex=True).str.replace("Z", "+00")
    sign = suffix.str[:1]
    digits = suffix.str[1:].str.replace(":", "")
    digits = digits.str.replace(r"^(\d|\d{3})$", r"0\1", regex=True).str.ljust(4, "0")
    return sign + digits.str[:2] + ":" + digits.str[2:]


def infer_time_zone(values: pd.Series) -> str | None:
    """Return the time zone of `values` as a name that pandas accepts, or None for naive times."""
    first_values = values.dropna()[:1].tolist()
    tzinfo = getattr(first_values[0], "tzinfo", None) if first_values else None
    if values.dtype.kind == "M" and tzinfo is None:
        return None
    # zoneinfo has `key`, and pytz has `zone`.
    if zone_name := getattr(tzinfo, "key", None) or getattr(tzinfo, "zone", None):
        return zone_name
    distinct_offsets = extract_utc_offsets(values).dropna().unique().tolist()
    return MIXED_TIME_ZONES if len(distinct_offsets) > 1 else next(iter(distinct_offsets), None)


def parse_timestamps(
    values: pd.Series, date_format: str | None, time_zone: str | None
) -> pd.Series:
    """Convert timestamps or text, given the training column's `date_format` and `time_zone`.

    The result is naive if `time_zone` is None. Otherwise it is in UTC, and a naive input is
    interpreted in `time_zone`.
    """
    if values.dtype.kind == "M":
        utc_times = pd.to_datetime(values, utc=True).astype("datetime64[us, UTC]")
        is_naive = values.notna() & (infer_time_zone(values) is None)
    else:
        utc_times = _parse_with_format_fallback(values, date_format)
        is_naive = values.notna() & extract_utc_offsets(values).isna()
    naive_times = utc_times.dt.tz_localize(None)
    if time_zone is None:
        aware_values = values[values.notna() & ~is_naive]
        has_nonzero_offset = extract_utc_offsets(aware_values) != "+00:00"
        if has_nonzero_offset.any():
            reason = "but the training times had no time zone. Pass the local time"
            raise make_cell_error(aware_values, has_nonzero_offset, reason)
        return naive_times
    if not is_naive.any():
        return utc_times
    if time_zone == MIXED_TIME_ZONES:
        reason = "with no offset from UTC, which the training times had"
        raise make_cell_error(values, is_naive, reason)
    local_times = naive_times.dt.tz_localize(time_zone, ambiguous="NaT", nonexistent="NaT")
    is_unresolved = is_naive & local_times.isna()
    if is_unresolved.any():
        reason = f"which is nonexistent or ambiguous in {time_zone}. Add its UTC offset"
        raise make_cell_error(values, is_unresolved, reason)
    return utc_times.mask(is_naive, local_times.dt.tz_convert("UTC"))


def _parse_with_format_fallback(text: pd.Series, trained_format: str | None) -> pd.Series:
    """Parse `text` in `trained_format` or, if that fails, in an unambiguous inferred format."""
    dates = parse_dates(text, trained_format or ISO_FORMAT)
    is_unparsed = dates.isna() & text.notna()
    if not is_unparsed.any():
        return dates
    inferred_format = infer_date_format(text)
    # A day and month order opposite to the training file's may equally be a data-entry error.
    may_be_swapped = all(map(_is_numeric_day_month_format, (inferred_format, trained_format)))
    if inferred_format and not may_be_swapped:
        return parse_dates(text, inferred_format)
    if trained_format and "%" in trained_format:
        expected = f"in the format {trained_format!r}"
    else:
        expected = "such as 2024-12-31"
    reason = f"where a date {expected} is needed. Correct it, or set date_format"
    raise make_cell_error(text, is_unparsed, reason)
