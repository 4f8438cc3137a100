"""The reader of a CSV table of transects."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgecount.datasets import UNNAMED_SPECIES
from edgecount.survey.population import WHOLE_AREA, Transect, TransectSample
from edgecount.survey.transects import measure_strata_km2
from edgecount.utils import CsvRow, CsvTable, InputError, normalize_name, read_csv_table

_COLUMN_ALIASES = {
    "transect": ("transect", "transectid", "transectname", "transectno", "unit"),
    "area_km2": ("areakm2", "areakm", "areasqkm"),  # header normalization drops the ² of km²
    "count": ("count", "animals"),
    "species": ("species",),
    "stratum": ("stratum", "strata"),
}
_SUMMARY_LABELS = {"total", "totals", "sum", "grand total", "subtotal", "mean", "average"}


def read_transect_table(path: Path, boundaries: Sequence[dict[str, Any]]) -> TransectSample:
    """Read a table with a row for each transect or, with a `species` column, for each species on it.

    Names are case-insensitive, and keep their first spelling. A species with no row on a transect counts 0 there.

    Args:
        path: The CSV file.
        boundaries: The strata's polygons, from `read_boundaries`, if they give the areas. An unstratified table gets
            their total area.

    Raises:
        InputError: A row is invalid or repeated, there are no counts, or the strata overlap.
    """
    table = read_csv_table(path, _COLUMN_ALIASES, ({"transect", "area_km2", "count"},))
    notes = []
    spellings: dict[tuple[str, str], str] = {}
    areas_km2: dict[tuple[str, str], float] = {}  # this and `counts` are by stratum and transect
    counts: dict[tuple[str, str], dict[str, float]] = {}

    def parse_name(row: CsvRow, column: str, default: str) -> str:
        if not (text := normalize_name(row.cells.get(column, default))):
            raise ValueError(f"{column} is empty")
        return spellings.setdefault((column, text.casefold()), text)

    for row in table.rows:
        if _SUMMARY_LABELS & {row.cells.get(column, "").casefold().rstrip(":") for column in ("transect", "stratum")}:
            notes.append(f"{path}, line {row.line_number} sums up other rows, and is left out")
            continue
        try:
            area_km2, count = _parse_area_and_count(table, row)
            key = parse_name(row, "stratum", WHOLE_AREA), parse_name(row, "transect", "")
            if areas_km2.setdefault(key, area_km2) != area_km2:
                raise ValueError(f"transect {key[1]} already has area_km2 = {areas_km2[key]:g}; names must be unique")
            species_counts = counts.setdefault(key, {})
            if not count and row.cells.get("species") == "":
                continue  # flown, with no animals
            if (species := parse_name(row, "species", UNNAMED_SPECIES)) in species_counts:
                raise ValueError(f"transect {key[1]} is listed twice; sum its counts in one row")
            species_counts[species] = count
        except ValueError as error:
            raise InputError(f"{path}, line {row.line_number}: {error}") from None
    if not any(counts.values()):
        raise InputError(f"{path}: holds no counts")
    transects = [Transect(name, stratum, area, counts[stratum, name]) for (stratum, name), area in areas_km2.items()]
    strata_km2 = measure_strata_km2(boundaries) if boundaries else {}
    if strata_km2 and all(transect.stratum == WHOLE_AREA for transect in transects):
        strata_km2 = {WHOLE_AREA: sum(strata_km2.values())}
    return TransectSample(transects, notes, strata_km2)


def _parse_area_and_count(table: CsvTable, row: CsvRow) -> tuple[float, int]:
    row.check_cell_count()
    if not row.cells["count"]:
        raise ValueError("count is empty; write 0 for a transect with no animals, or remove one that was not flown")
    area_km2, count = table.parse_number(row, "area_km2"), table.parse_number(row, "count")
    if area_km2 <= 0:
        raise ValueError(f"area_km2 = {area_km2:g} is not above 0")
    if count < 0 or not count.is_integer():
        raise ValueError(f"count = {row.cells['count']} is not a whole number of animals")
    return area_km2, int(count)
