"""Named columns of a CSV file, with the line that each value came from."""

import csv
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jempower import checks

SEPARATORS = ",;\t| "
MOST_TITLE_LINES, MOST_BYTES = 100, 2**30
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
MISSING = ["", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"]
FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# A row may have so many more cells than the header, if they are empty.
SPARE_CELLS = 32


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
            self._read(lines, start + 1, separator, wanted)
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

    def _read(self, lines: list[str], start: int, separator: str, wanted: Sequence[str]) -> None:
        import pandas

        try:
            cells = pandas.read_csv(
                io.StringIO("\n" * start + "\n".join(lines[start:])),
                sep=separator,
                header=None,
                names=range(len(self.headings) + SPARE_CELLS),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pandas.errors.ParserError as error:
            raise csv.Error(str(error).rpartition("error: ")[2].strip()) from None
        cells = cells.loc[:, (cells.columns < len(self.headings)) | (cells != "").any()]
        breaks = np.zeros(len(cells), int)
        if any('"' in line for line in lines[start:]):  # A quoted cell may span lines.
            breaks += np.sum([cells[k].str.count("\n") for k in cells], 0)
        cells = cells.apply(lambda column: column.str.strip())
        cells.index += 1 + breaks.cumsum() - breaks
        cells = cells[(cells != "").any(axis=1)]
        used = [found[0] for name in wanted if (found := _matches(self.headings, name))]

        def is_text(row: Any) -> bool:
            return bool(np.isnan(_parsed(row[used])).all())

        last = max(k for k, heading in enumerate(self.headings) if heading.strip() or not k)
        # A row of numbers that starts with #N/A, say, is data.
        remarks = cells[cells[0].str.startswith("#")].iterrows()
        cells = cells.drop([line for line, row in remarks if is_text(row) or not row[last]])
        self.units = [split_unit(heading)[1] for heading in self.headings]
        if (
            len(cells)
            and used
            and is_text(first := cells.iloc[0])
            and not _missing(first[used]).all()
        ):
            self.units = [own or first[k].strip("()[]") for k, own in enumerate(self.units)]
            cells = cells.iloc[1:]
        if (long := (cells.iloc[:, len(self.headings) :] != "").any(axis=1)).any():
            count = (cells.loc[line := long.idxmax()] != "").iloc[::-1].idxmax() + 1
            raise ValueError(
                f"{self.path}, line {line}: {count} cells, but the header on line {start} "
                f"has {last + 1}"
            )
        if separator == " ":  # Any of a short row's cells may be the one that is missing.
            cells.loc[cells[last] == "", used] = ""
        self.cells, self.lines = cells, cells.index.to_numpy()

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

    def texts(self, name: str) -> Any:
        """The cells, as a pandas series."""
        return self.cells[self.index(name)]

    def numbers(self, name: str) -> np.ndarray:
        """NaN where a cell is empty or says so. A decimal comma is read if it must be one."""
        cells = self.texts(name)
        commas = cells.str.contains(",", regex=False).to_numpy(bool)
        if commas.any() and (
            cells.str.contains(".", regex=False).any()
            or cells[commas].str.fullmatch(THOUSANDS).all()
        ):
            cause = "could have a decimal comma or a thousands separator; write plain numbers"
            raise self.fault(row := commas.argmax(), name, f"{cells.iloc[row]!r} {cause}")
        values = _parsed(cells)
        self.require(name, np.isfinite(values), "is not a finite number")
        return values

    def flags(self, name: str) -> np.ndarray:
        """True or false, in words or as 1 and 0. An empty cell is false."""
        cells = self.texts(name)
        values = np.fmax(_parsed(cells), cells.str.casefold().map(FLAGS).to_numpy(float))
        self.require(name, np.isin(values, (0, 1)), "is neither true nor false")
        return values == 1

    def require(self, name: str, sound: np.ndarray, fault: str) -> None:
        """Raise for the first cell that is neither sound nor missing."""
        rows = np.flatnonzero(~sound)
        for row in rows[~_missing(self.texts(name).iloc[rows])][:1]:
            raise self.fault(row, name, f"{self.texts(name).iloc[row]!r:.40} {fault}")


def _missing(cells: Any) -> np.ndarray:
    return cells.str.casefold().isin(MISSING).to_numpy(bool)


def _parsed(cells: Any) -> np.ndarray:
    """NaN where a cell is no number."""
    import pandas

    plain = cells.str.translate({ord(","): ".", ord("\N{MINUS SIGN}"): "-"})
    # Its own conversion is off by a rounding, so pandas only says which cells are numbers.
    return plain.where(pandas.to_numeric(plain, errors="coerce").notna(), "nan").to_numpy(float)
