"""Scoring a file with a saved model."""

import shutil
import sys
import tempfile
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from ..data.io.batches import read_batches
from ..data.io.dialect import add_evidence, collect_evidence, depends_on_other_chunks
from ..data.io.options import ReadOptions
from ..data.io.raw_table import RawTable
from ..data.io.type_inference import mask_missing_codes, parse_all_rows
from ..errors import DataError, RegtrackWarning, SettingError, suggest_name
from ..persistence.load_scorer import load_scorer
from ..report.csv_export import to_csv
from ..scoring.columns.arrays import get_column_error
from ..scoring.columns.cells import format_cells_as_text
from ..scoring.design import Interval
from ..scoring.runtime.scorer import Scorer, UnseenPolicy
from ..scoring.schema import check_columns_parsed
lazy from ..persistence.load import load_model

_MAX_SPOOL_BYTES = 2**24  # of output in memory; the rest is buffered on disk


def predict_file(
    model: str,
    path: Path,
    read: Mapping[str, object],
    keep: list[str],
    tracking_uri: str | None,
    interval: Interval | None = None,
    level: float = 0.95,
    unseen: UnseenPolicy | None = None,
    with_contributions: bool = False,
) -> Iterator[str]:
    """Yield chunks of CSV with each row's number, its `keep` columns and its prediction."""
    if with_contributions:
        estimator = load_model(model, tracking_uri=tracking_uri)
        if estimator.fit_.background is None:
            raise SettingError(
                "This model was saved without the background data that contributions need. Run "
                "its study again, or in Python call model.contributions(new, data=training_frame)."
            )
        estimator.unseen = unseen or estimator.unseen
    scorer = estimator.scorer_ if with_contributions else load_scorer(model, tracking_uri)
    is_first_chunk = True
    for kept_columns, frame in _parse_chunks(path, ReadOptions.from_mapping(read), scorer, keep):
        predictions = scorer.predict(frame, interval, level, unseen)
        if isinstance(predictions, np.ndarray):
            predictions = pd.DataFrame({"fit": predictions}, frame.index)
        if with_contributions:
            contributions = estimator.contributions(frame)
            if contributions.attrs["method"] != "exact" and is_first_chunk:
                message = "This model's contributions are approximate, though each row's add up."
                warnings.warn(message, RegtrackWarning, stacklevel=2)
            predictions = pd.concat(
                [predictions, contributions.add_prefix("contribution_")], axis=1
            )
        predictions = predictions.rename(columns={"fit": "prediction"}).reindex(kept_columns.index)
        yield to_csv(
            pd.concat([kept_columns, predictions], axis=1).rename_axis("row"), header=is_first_chunk
        )
        is_first_chunk = False
    if is_first_chunk:
        raise DataError(f"{path.name} has no rows of data.")


def _parse_chunks(
    path: Path, options: ReadOptions, scorer: Scorer, keep: list[str]
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield, for each chunk, the `keep` columns as they are written and the rows to score.

    The file is read once, unless a chunk is invalid or its parse could depend on other rows. The
    whole file is then scanned for evidence rows, with which the remaining chunks are parsed.
    """
    input_columns = {name: scorer.schema.columns[name] for name in scorer.input_columns}
    input_contract = replace(scorer.schema, columns=input_columns)
    input_contract = input_contract.with_overrides(options.missing or (), options.date_format)
    parsed_count = 0
    for chunk in _read_chunks(path, options, scorer, keep):
        if chunk.is_chunk and depends_on_other_chunks(chunk, input_contract):
            break
        frame = _parse_inputs(chunk, options, scorer)
        if chunk.is_chunk and any(get_column_error(frame[name]) for name in scorer.design.inputs):
            break
        yield _select_kept_columns(chunk, keep), frame
        parsed_count += 1
    else:
        return
    text_options = replace(options, text=(*options.text, *scorer.schema.columns))
    evidence = collect_evidence(_read_chunks(path, text_options, scorer, keep), input_contract)
    # The evidence rows alone give the errors and the warnings of the whole file.
    check_columns_parsed(_parse_inputs(evidence, options, scorer), scorer.design.inputs)
    for chunk in islice(_read_chunks(path, text_options, scorer, keep), parsed_count, None):
        with warnings.catch_warnings(action="ignore", category=RegtrackWarning):
            frame = _parse_inputs(add_evidence(chunk, evidence), options, scorer)
        yield _select_kept_columns(chunk, keep), frame[frame.index.isin(chunk.cells.index)]


def _read_chunks(
    path: Path, options: ReadOptions, scorer: Scorer, keep: list[str]
) -> Iterator[RawTable]:
    """Yield the file's non-empty chunks, unparsed. Raise DataError if a column is absent."""
    options = replace(options, text=(*options.text, *keep))
    for chunk in read_batches(path, options, scorer.schema, {*keep, *scorer.input_columns}):
        if not isinstance(chunk, RawTable):
            if chunk.index.nlevels > 1 or not chunk.index.is_unique:
                chunk = chunk.reset_index(drop=True)
            chunk = RawTable(chunk, is_text_file=False)
        if not len(chunk.cells):
            continue
        for name in (*keep, *scorer.design.inputs):
            if name not in chunk.cells.columns:
                hint = suggest_name(name, chunk.cells.columns)
                raise DataError(f"{path.name} has no column {name!r}. {hint}".strip())
        yield chunk


def _parse_inputs(chunk: RawTable, options: ReadOptions, scorer: Scorer) -> pd.DataFrame:
    if chunk.is_text_file:
        return parse_all_rows(chunk, options, scorer.schema, scorer.input_columns)
    contract = scorer.schema.with_overrides((), options.date_format)
    frame = mask_missing_codes(chunk.cells, options)
    return contract.conform(frame, scorer.input_columns, decimal=options.decimal)


def _select_kept_columns(chunk: RawTable, keep: list[str]) -> pd.DataFrame:
    if not chunk.is_text_file:
        return chunk.cells[list(dict.fromkeys(keep))]
    return pd.DataFrame(
        {name: format_cells_as_text(chunk.cells[name]) for name in keep}, chunk.cells.index
    )


def _check_output_path(output: Path, source: Path, force: bool) -> None:
    """Raise SettingError if writing `output` would overwrite a file without permission."""
    if not output.exists():
        return
    if source.exists() and output.samefile(source):
        raise SettingError("The output would overwrite the input. Choose another file.")
    if not output.is_file():
        raise SettingError(f"{output} is not a file. Name one, or leave --output out to print.")
    if not force:
        raise SettingError(f"{output} exists. Choose another name, or replace it with --force.")


def write_atomically(output: Path, text: Iterable[str], source: Path, force: bool) -> None:
    """Write `output` through a temporary file, so that a failure leaves no partial file."""
    _check_output_path(output, source, force)
    output_path = output.resolve()
    temporary_path = output_path.with_name(f".regtrack-{uuid.uuid4().hex[:12]}.tmp")
    try:
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(text)
        _check_output_path(output, source, force)  # the file may have appeared during scoring
        if output_path.exists():
            shutil.copymode(output_path, temporary_path)
        temporary_path.replace(output_path)
    except OSError as error:
        raise SettingError(f"{output_path} cannot be written: {error.strerror}.") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def print_atomically(text: Iterable[str]) -> None:
    """Print all of `text`, or nothing if producing it fails."""
    with tempfile.SpooledTemporaryFile(
        _MAX_SPOOL_BYTES, "w+", encoding="utf-8", newline=""
    ) as spool:
        for chunk in text:
            spool.write(chunk)
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)
