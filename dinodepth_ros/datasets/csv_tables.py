"""Parses CSV tables, either handwritten or exported by a spreadsheet."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dinodepth_ros.core.errors import DinoDepthError


@dataclass(frozen=True)
class TableRow:
    location: str  # the file and line, for messages
    cells: dict[str, str]  # by lower-case column name, without the empty ones

    def parse_number(self, column: str, *, positive: bool = False, infinite: bool = False) -> float:
        text = self.cells.get(column, "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) or (infinite and value > 0)) or (positive and value <= 0):
            expected = "a positive number" if positive else "a number"
            raise DinoDepthError(f"{self.location}: {column} is {text!r}, not {expected}")
        return value


def read_table(path: Path, columns: Sequence[str]) -> list[TableRow]:
    """Return the rows under the header, each of which has all of `columns`."""
    lines = [
        (line_number, line)
        for line_number, line in enumerate(_read_utf8(path).splitlines(), 1)
        if line.strip(' \t,;"') and not re.fullmatch(r'"?sep=."?', line)  # Excel's delimiter hint
    ]
    delimiter = max(",;\t", key=lines[0][1].count) if lines else ","

    def split_cells(line: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]

    try:
        header, *records = [split_cells(line) for _, line in lines] or [[]]
    except csv.Error as error:
        raise DinoDepthError(f"{path} is not a CSV file: {error}") from None
    column_names, rows = [name.lower() for name in header], []
    if not set(columns) <= set(column_names):
        raise DinoDepthError(f"{path} must begin with the header {','.join(columns)}")
    for (line_number, _), record in zip(lines[1:], records, strict=True):
        cells = {name: cell for name, cell in zip(column_names, record, strict=False) if cell}
        row = TableRow(f"{path}, line {line_number}", cells)
        if any(record[len(column_names) :]):
            raise DinoDepthError(
                f"{row.location} has more cells than the header: use decimal points"
            )
        if missing := [name for name in columns if name not in cells]:
            raise DinoDepthError(f"{row.location} lacks {', '.join(missing)}")
        rows.append(row)
    return rows


def normalize_file_stem(name: str) -> str:
    """Strip leading zeros from a numeric `name`, as a spreadsheet does."""
    return str(int(name)) if name.isdecimal() else name


def _read_utf8(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise DinoDepthError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DinoDepthError(f"{path} is not UTF-8 text: save it as UTF-8") from None
