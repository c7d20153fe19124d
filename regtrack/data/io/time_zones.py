"""Finding a time zone for times that were written with several UTC offsets."""

from zoneinfo import available_timezones

import pandas as pd

from ...scoring.columns.dates import extract_utc_offsets


def find_matching_zone(text: pd.Series, instants: pd.Series) -> str:
    """Return a zone in which each of `instants` has the offset in its `text`, or else "UTC".

    The zone only recovers the wall-clock times, for explanations. It is not stored.
    """
    offset_text = extract_utc_offsets(text).dropna()
    expected_offsets = pd.to_timedelta(offset_text + ":00")
    utc_times = instants[offset_text.index].dt.tz_localize(None)

    def has_offsets(zone: str, mask: pd.Series) -> bool:
        times = utc_times[mask]
        local_times = times.dt.tz_localize("UTC").dt.tz_convert(zone).dt.tz_localize(None)
        return bool((local_times - times == expected_offsets[mask]).all())

    # The first row of each offset rules out most zones cheaply.
    is_first_of_offset = ~offset_text.duplicated()
    for zone in sorted(available_timezones()):
        if has_offsets(zone, is_first_of_offset) and has_offsets(zone, offset_text.notna()):
            return zone
    return "UTC"
