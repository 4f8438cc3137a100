"""Vectorized formatting of text rows, and CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

NumericColumn = tuple[NDArray[Any] | None, int]  # the values (None for an empty column), and their decimals

_PADDING = b"\xfe"  # neither byte occurs in UTF-8
_PREFIX_PLACEHOLDER = b"\xff"
_CHUNK_ROW_COUNT = 20_000
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class NumberField:
    """One number per row, in fixed-point notation."""

    values: NDArray[Any]
    decimals: int = 0
    nan_text: bytes = b""  # also for infinity


@dataclass(frozen=True)
class CategoricalField:
    """One of `texts` per row, selected by `indices`."""

    texts: Sequence[bytes]
    indices: NDArray[np.integer[Any]]


RowField = bytes | NumberField | CategoricalField


def render_rows(fields: Sequence[RowField], row_count: int) -> Iterator[bytes]:
    """Yield chunks of `row_count` rows. A row is the concatenation of `fields`, with no separators added.

    The rows are built as a matrix of padded bytes, which is several times faster than Python's string formatting.
    """
    for start in range(0, row_count, _CHUNK_ROW_COUNT):
        chunk = slice(start, min(row_count, start + _CHUNK_ROW_COUNT))
        blocks = [block for field in fields for block in _render_field(field, chunk)]
        layout = np.dtype([("", block.dtype) for block in blocks])
        rows = np.empty(chunk.stop - start, layout)
        for name, block in zip(layout.names or (), blocks, strict=True):
            rows[name] = block
        yield rows.tobytes().translate(None, _PADDING)


def format_csv_row(cells: Iterable[Any]) -> bytes:
    """Format one UTF-8 CSV row, with formulas escaped."""
    return format_csv_rows([map(escape_formula, cells)])


def format_csv_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    """Format UTF-8 CSV rows. The caller must have applied `escape_formula` to their text cells."""
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows(rows)
    return "".join([f"{line[:-2]}\n" for line in lines]).encode()  # with the CRLF terminator, csv quotes both CR and LF


def format_numeric_csv_rows(
    prefixes: Sequence[Sequence[Any]], prefix_indices: NDArray[np.int64], columns: Sequence[NumericColumn]
) -> bytes:
    """Format N CSV rows that consist of leading cells and numbers.

    Args:
        prefixes: The distinct sequences of leading cells.
        prefix_indices: (N,) each row's index into `prefixes`.
        columns: The numeric columns, of N values each. NaN gives an empty cell.
    """
    texts = [format_csv_row([*prefix, None])[:-2] for prefix in prefixes]
    first, last = min(texts, default=b""), max(texts, default=b"")  # their common prefix is that of all texts
    common_prefix = first[: next((index for index, byte in enumerate(first) if byte != last[index]), None)]
    remainders = CategoricalField([text[len(common_prefix) :] for text in texts], prefix_indices)
    fields: list[RowField] = [_PREFIX_PLACEHOLDER, remainders]
    for values, decimals in columns:
        fields += [b","] if values is None else [b",", NumberField(values, decimals)]
    # The common prefix is usually a long path. Inserting it last avoids scanning it for padding in every row.
    return b"".join(render_rows([*fields, b"\n"], len(prefix_indices))).replace(_PREFIX_PLACEHOLDER, common_prefix)


def escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula. Other values are unchanged."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell


def _render_field(field: RowField, chunk: slice) -> list[NDArray[Any]]:
    """Return the field's text as fixed-width blocks, from left to right."""
    if isinstance(field, bytes):
        return [_pad_texts([field])] if field else []
    if isinstance(field, CategoricalField):
        return [_pad_texts(field.texts)[field.indices[chunk]]] if any(field.texts) else []
    values = field.values[chunk]
    if not (is_finite := np.isfinite(values)).any():
        return _render_field(field.nan_text, chunk)
    if has_missing := not is_finite.all():
        values = np.where(is_finite, values, 0)
    scaled = np.rint(values * 10.0**field.decimals).astype(np.int64)
    blocks = _render_digits(np.abs(scaled), field.decimals)
    if (is_negative := scaled < 0).any():
        blocks.insert(0, _pad_texts([b"", b"-"])[is_negative.astype(np.intp)])
    if not has_missing:
        return blocks
    for block in blocks:
        block[~is_finite] = _PADDING * block.itemsize
    return [*blocks, *_render_field(CategoricalField([field.nan_text, b""], is_finite.astype(np.intp)), slice(None))]


def _render_digits(scaled: NDArray[np.int64], decimals: int) -> list[NDArray[Any]]:
    """Render fixed-point integers by table lookup, three digits at a time, starting with the least significant."""
    blocks = []
    while decimals:
        width = min(decimals, 3)
        decimals -= width
        quotient = scaled // 10**width
        blocks.append(_build_digit_table(width, b"" if decimals else b".")[scaled - quotient * 10**width])
        scaled = quotient
    units_index = len(blocks)
    while len(blocks) == units_index or scaled.any():
        quotient = scaled // 1000
        table = _build_integer_table(len(blocks) == units_index)
        blocks.append(table[scaled - quotient * 1000 + 1000 * (quotient == 0)])
        scaled = quotient
    return blocks[::-1]


@cache
def _build_digit_table(width: int, prefix: bytes) -> NDArray[Any]:
    return _pad_texts([prefix + b"%0*d" % (width, number) for number in range(10**width)])


@cache
def _build_integer_table(is_units_group: bool) -> NDArray[Any]:
    """Return 0 to 999 with leading zeros, for inner groups, followed by 0 to 999 without, for the leading group."""
    leading_groups = [b"%d" % number if number or is_units_group else b"" for number in range(1000)]
    return np.concatenate([_build_digit_table(3, b""), _pad_texts(leading_groups)])


def _pad_texts(texts: Sequence[bytes]) -> NDArray[Any]:
    width = max(map(len, texts))
    return np.frombuffer(b"".join([text.ljust(width, _PADDING) for text in texts]), f"V{width}")
