"""Numbers as people write them, and dates and truth values as numbers."""

from functools import cached_property

import polars as pl

from splitaudit_core.data.tables.reading.cells import MISSING_NUMBER, Cells, without

ISO_DATE = r"^\d{4}[-/]\d\d[-/]\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:?\d\d)?)?$"
DATE_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M%#z", "%Y-%m-%d %H:%M:%S%.f%#z")
MICROSECONDS_A_DAY = 86_400e6
THREE_DECIMALS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
GROUP_SPACES = "[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}]"


class Numbers:
    """The numbers of one file. Where a column does not show which mark is the decimal one, the others may."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    def read(self, name: str) -> tuple[pl.Series, pl.Series]:
        """A column's numbers, null where there is none, and which cells hold something else."""
        cells = self.cells
        if cells.frame[name].dtype.is_numeric():
            values = cells.frame[name].cast(pl.Float64).fill_nan(None)
            return values, pl.repeat(False, len(values), eager=True)
        text = cells.text(name)
        values = text.cast(pl.Float64, strict=False)
        if (values.is_not_null() | (text == "")).all() and (cells.separator == "," or _shows_point(text)):
            return values.fill_nan(None), pl.repeat(False, len(values), eager=True)
        # Each different cell once, which for a column of words is next to no work.
        distinct = without(text.unique(), MISSING_NUMBER).drop_nulls()
        point, comma = _parsed(distinct, "."), _parsed(distinct, ",")
        if point.null_count() != comma.null_count():
            parsed = min(point, comma, key=pl.Series.null_count)
        elif (point != comma).any() and not point.has_nulls():
            parsed = point if self._mark(name, distinct, distinct.filter(point != comma)) == "." else comma
        else:
            parsed = point
        values = text.replace_strict(distinct, parsed, default=None, return_dtype=pl.Float64)
        return values.fill_nan(None), values.is_null() & text.is_in(distinct.implode()).fill_null(False)

    def _mark(self, name: str, distinct: pl.Series, unclear: pl.Series) -> str:
        """For a column in which 1,234 or 1.234 could be read either way."""
        points = not unclear.str.contains(",", literal=True).any()
        if points and self.cells.separator in (",", None):
            return "."
        if len(self._marks) == 1:
            return next(iter(self._marks))
        if points and self.cells.separator != ";" and len(unclear) == len(distinct):
            return "."
        raise self.cells.error(
            name,
            self.cells.text(name).is_in(unclear.implode()),
            "could have a decimal mark or a thousands separator: "
            "save the table with commas between fields, decimal points and no thousands separators",
        )

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks of the columns that can be read in only one way."""
        marks = set()
        for column in self.cells.frame:
            if column.dtype == pl.String:
                distinct = without(column.unique(), MISSING_NUMBER).drop_nulls()
                possible = [mark for mark in ".," if not _parsed(distinct, mark).has_nulls()]
                marks.update(possible if len(possible) == 1 else [])
        return marks


def truth_values(text: pl.Series) -> pl.Series:
    """1 and 0, and null for any other cell."""
    return text.str.to_lowercase().replace_strict({"true": 1.0, "false": 0.0}, default=None, return_dtype=pl.Float64)


def days(text: pl.Series) -> pl.Series:
    """Since 1970, for dates with the year first, and null for any other cell."""
    dates = pl.when(pl.first().str.contains(ISO_DATE)).then(pl.first().str.replace_many({"/": "-", "T": " "}))
    times = (pl.first().str.to_datetime(each, time_unit="us", strict=False).dt.epoch("us") for each in DATE_FORMATS)
    return text.to_frame().select(dates).select(pl.coalesce(times) / MICROSECONDS_A_DAY).to_series()


def written(number: float) -> str:
    return str(int(number)) if number.is_integer() else repr(number)


def _shows_point(text: pl.Series) -> bool:
    """Whether numbers that have no commas cannot have points between their thousands."""
    pointed = text.filter(text.str.contains(".", literal=True))
    return pointed.is_empty() or not pointed.str.contains(THREE_DECIMALS).all()


def _parsed(text: pl.Series, mark: str) -> pl.Series:
    """With `mark` as the decimal mark, and the other one allowed between thousands."""
    other = "," if mark == "." else "."
    cell = pl.first().str.replace("\N{MINUS SIGN}", "-", literal=True)
    between = f"(?:[{other}]|{GROUP_SPACES})"
    grouped = cell.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({between}\d{{3}})+([{mark}]\d*)?$")
    bare = pl.when(grouped).then(cell.str.replace_all(between, "")).when(~cell.str.contains(other, literal=True))
    number = bare.then(cell).str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
    return text.to_frame().select(number).to_series()
