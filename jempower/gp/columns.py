"""Named columns of a CSV file, with the line that each value came from."""

import csv
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jempower import checks

SEPARATORS = ",;\t| "
MOST_TITLE_LINES, MOST_BYTES = 100, 2**30
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def split_unit(heading: str) -> tuple[str, str]:
    """The name and the unit of a heading such as "speed (rad/s)"."""
    found = re.fullmatch(r"(.+?)\s*[(\[]([^()\[\]]*[^()\[\]\d][^()\[\]]*)[)\]]", heading.strip())
    return (found[1], found[2]) if found else (heading.strip(), "")


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _matches(headings: Sequence[str], name: str) -> list[int]:
    exact = [k for k, heading in enumerate(headings) if heading.strip() == name.strip()]
    return exact or [
        k
        for k, text in enumerate(headings)
        if _key(name) in (_key(text), _key(split_unit(text)[0]))
    ]


class Columns:
    """The rows under the first line that holds the wanted names, split as that line is."""

    def __init__(self, path: str | os.PathLike, wanted: Sequence[str]) -> None:
        self.path = path
        if Path(path).stat().st_size > MOST_BYTES:
            raise checks.TooLargeError(f"{path} is past the limit of 1 GiB; pass arrays to fit")
        try:
            lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
        try:
            start, separator, self.headings = self._header(lines, wanted)
            self._read(lines, start + 1, separator)
        except csv.Error as error:
            raise ValueError(f"{path} is not readable as CSV: {error}") from None

    def _header(self, lines: list[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
        def score(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
            found = sum(bool(_matches(candidate[2], name)) for name in wanted)
            return found, 0 if found else len(candidate[2]) * (candidate[1] != " ")

        candidates = [
            (
                number,
                separator,
                next(csv.reader([line.lstrip("# ")], delimiter=separator, skipinitialspace=True)),
            )
            for separator in SEPARATORS
            for number, line in enumerate(lines[:MOST_TITLE_LINES])
            if line.strip()
        ]
        if not candidates:
            raise ValueError(f"{self.path} is empty")
        return max(candidates, key=score)

    def _read(self, lines: list[str], start: int, separator: str) -> None:
        text = (line + "\n" for line in itertools.islice(lines, start, None))
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
        width = max(k + 1 for k, heading in enumerate(self.headings) if heading.strip() or not k)
        self.rows, self.lines = [], []
        for row in reader:
            # A row of numbers that starts with #N/A, say, is data with a fault.
            comment = (
                row
                and row[0].startswith("#")
                and (len(row) < width or np.isnan([*map(_number, row)]).all())
            )
            if comment or not any(map(str.strip, row)):
                continue
            if len(row) < width or any(map(str.strip, row[len(self.headings) :])):
                raise ValueError(
                    f"{self.path}, line {start + reader.line_num}: {len(row)} cells, but the "
                    f"header on line {start} has {width}"
                )
            self.rows.append(row)
            self.lines.append(start + reader.line_num)

    def has(self, name: str) -> bool:
        return bool(_matches(self.headings, name))

    def index(self, name: str) -> int:
        """The column with this name, in any letter case, with or without its unit."""
        found = _matches(self.headings, name)
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}")
        if not found:
            known = ", ".join(repr(heading.strip()) for heading in self.headings[:40])
            raise ValueError(f"{self.path} has no column {name!r}; its columns are {known}")
        return found[0]

    def fault(self, row: int, name: str, text: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.lines[row]}, column {name!r}: {text}")

    def texts(self, name: str, rows: Sequence[int] | np.ndarray | None = None) -> list[str]:
        """The cells in these rows, by default all. None may be empty."""
        column, rows = self.index(name), range(len(self.rows)) if rows is None else rows
        cells = [self.rows[row][column].strip() for row in rows]
        if "" in cells:
            raise self.fault(rows[cells.index("")], name, "the cell is empty")
        return cells

    def numbers(self, name: str, rows: Sequence[int] | np.ndarray | None = None) -> np.ndarray:
        """Like `texts`, as finite numbers. A decimal comma is read where it can be nothing else."""
        cells, rows = self.texts(name, rows), range(len(self.rows)) if rows is None else rows
        commas = [k for k, cell in enumerate(cells) if "," in cell]
        unclear = any("." in cell for cell in cells) or all(
            THOUSANDS.fullmatch(cells[k]) for k in commas
        )
        if commas and unclear:
            cause = "could have a decimal comma or a thousands separator; write plain numbers"
            raise self.fault(rows[commas[0]], name, f"{cells[commas[0]]!r} {cause}")
        values = np.array([_number(cell) for cell in cells])
        if not np.isfinite(values).all():
            bad = int(np.argmin(np.isfinite(values)))
            raise self.fault(rows[bad], name, f"{cells[bad]!r:.40} is not a finite number")
        return values


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan
