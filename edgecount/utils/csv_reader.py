"""A CSV reader that accepts the delimiters, title rows and number formats that spreadsheets write."""

import csv
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from edgecount.utils.errors import InputError

MAX_TEXT_BYTES = 500_000_000
_DELIMITERS = ",;\t|"
_TO_ASCII = str.maketrans("\xa0\u202f−", "  -", "\0")  # no-break spaces, the Unicode minus, and NUL padding
_MAX_HEADER_LINE = 30
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # the separator may mark thousands or decimals
_THOUSANDS = re.compile(r"[-+]?\d{1,3}(?:([ '])\d{3}(?:\1\d{3})*(?:[.,]\d+)?|([.,])\d{3}(?:\2\d{3})*(?!\2)[.,]\d+)")


class UnknownTableError(InputError):
    """The file has none of the expected headers, so it may be an unrelated table."""


@dataclass(frozen=True)
class CsvRow:
    """One data row."""

    line_number: int
    cells: dict[str, str]  # by field; "" for a missing cell
    has_extra_cells: bool

    def check_cell_count(self) -> None:
        """Raise ValueError if the row has more cells than the header."""
        if self.has_extra_cells:
            raise ValueError("the row has more cells than the header; is a decimal comma unquoted?")


@dataclass(frozen=True)
class CsvTable:
    """The data rows of a file, and the requested fields that its header has."""

    fields: frozenset[str]
    rows: list[CsvRow]
    delimiter: str
    header: list[str]  # empty if the file has none
    column_names: dict[str, str]  # by field, as the header spells them

    def parse_number(self, row: CsvRow, field: str) -> float:
        """Parse a cell with a decimal point or comma, and optional thousands separators.

        Raises:
            ValueError: The cell is not a number, or is ambiguous (1.234) and no other cell shows the decimal separator.
        """
        text = _remove_thousands_separators(row.cells[field])
        if not is_number(text):
            raise ValueError(f"{field} = {text!r} is not a number" if text else f"{field} is empty")
        if _AMBIGUOUS_NUMBER.fullmatch(text) and self._decimal_separators != {text[-4]}:
            raise ValueError(f"{field} = {text} may be a decimal or thousands; save without thousands separators")
        return float(text.replace(",", "."))

    @cached_property
    def _decimal_separators(self) -> set[str]:
        cells = (_remove_thousands_separators(text) for row in self.rows for text in row.cells.values())
        numbers = (text for text in cells if is_number(text) and not _AMBIGUOUS_NUMBER.fullmatch(text))
        separators = {separator for text in numbers for separator in ".," if separator in text}
        return separators or ({"."} if self.delimiter != ";" else set())


def read_text(path: Path) -> str:
    """Read UTF-8 text with an optional BOM. Raise InputError for other encodings and above `MAX_TEXT_BYTES`."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES // 10**6} MB; split the file")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8')") from None


def read_csv_table(
    path: Path,
    aliases: Mapping[str, Sequence[str]],
    required_field_sets: Sequence[set[str]],
    infer_header: Callable[[list[str]], Sequence[str] | None] = lambda _: None,
    max_row_count: int | None = None,
) -> CsvTable:
    """Read a table, detecting its header line and its delimiter.

    Args:
        aliases: The column names of each field, in order of preference, reduced to lower-case letters and digits.
        required_field_sets: The header is the first line that has all fields of one of these sets.
        infer_header: Given the first row of a file without a header, returns its fields, or None to reject it.
        max_row_count: Parse at most this many lines after a header.

    Raises:
        UnknownTableError: No header was found or inferred.
        InputError: The file is not valid CSV, or has a duplicate column.
    """
    lines = read_text(path).split("\n")
    try:
        for line_number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
            for delimiter in _DELIMITERS:
                header = _split_line(line, delimiter)
                names = list(map(reduce_column_name, header))
                columns = _find_columns(names, aliases)
                if not any(required_fields <= columns.keys() for required_fields in required_field_sets):
                    continue
                if repeated := [header[index] for index in columns.values() if names.count(names[index]) > 1]:
                    raise InputError(f"{path}, line {line_number}: two columns are named {repeated[0]}; rename one")
                end_line = None if max_row_count is None else line_number + max_row_count
                return _parse_rows(lines[:end_line], line_number, delimiter, columns)
        first_line = next((line for line in lines if line.strip(f"{_DELIMITERS} ")), "")
        for delimiter in _DELIMITERS:
            if fields := infer_header(_split_line(first_line, delimiter)):
                return _parse_rows(lines, 0, delimiter, {field: index for index, field in enumerate(fields)})
    except csv.Error as error:
        raise InputError(f"{path}: not readable as CSV ({error}); is a closing quote missing?") from None
    expected = " or ".join(", ".join(name for name in aliases if name in required) for required in required_field_sets)
    raise UnknownTableError(f"{path}: no header with the columns {expected}")


def reduce_column_name(name: str) -> str:
    """Return the lower-case letters and digits of `name`, which is the form of an alias."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def normalize_name(text: str) -> str:
    """Normalize Unicode (NFKC) and whitespace, so that a name typed on different systems compares equal."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def is_number(text: str) -> bool:
    """Return True for a finite number with a decimal point or comma, and no thousands separators."""
    return bool(_NUMBER.fullmatch(text))


def _remove_thousands_separators(text: str) -> str:
    """Remove only unambiguous separators: spaces, apostrophes, or a point or comma that the other follows."""
    match = _THOUSANDS.fullmatch(text)
    return text.replace(match[1] or match[2], "") if match else text


def _split_line(line: str, delimiter: str) -> list[str]:
    return _clean_cells(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))


def _clean_cells(raw_cells: list[str]) -> list[str]:
    cells = [cell.translate(_TO_ASCII).strip() for cell in raw_cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_columns(names: list[str], aliases: Mapping[str, Sequence[str]]) -> dict[str, int]:
    matches = {field: [names.index(alias) for alias in aliases[field] if alias in names] for field in aliases}
    return {field: indices[0] for field, indices in matches.items() if indices}


def _parse_rows(lines: list[str], header_line: int, delimiter: str, columns: Mapping[str, int]) -> CsvTable:
    """Parse the rows after `header_line`, which counts from 1 and is 0 without a header."""
    data_lines = (f"{line}\n" for line in lines[header_line:])
    reader = csv.reader(data_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header = _split_line(lines[header_line - 1], delimiter) if header_line else []
    rows = []
    for cells in map(_clean_cells, reader):
        if cells and cells != header and not cells[0].startswith("# "):  # concatenated files repeat their header
            cells_by_field = {field: cells[index] if index < len(cells) else "" for field, index in columns.items()}
            rows.append(CsvRow(header_line + reader.line_num, cells_by_field, len(cells) > len(header or columns)))
    column_names = {field: header[index] for field, index in columns.items() if header}
    return CsvTable(frozenset(columns), rows, delimiter, header, column_names)
