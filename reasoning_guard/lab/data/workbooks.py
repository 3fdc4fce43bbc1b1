"""Reads the sheets of a workbook. calamine reads the values; it omits number formats, so those are read separately."""

import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from reasoning_guard.lab.data.cells import FormattedNumber, format_names
from reasoning_guard.lab.data.notation import parse_numbers
from reasoning_guard.lab.errors import LabError, require_cli_extra

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_CELLS = 20_000_000
_FORMAT_TOKEN = re.compile(r'\[[^]]*]|[_*\\].|"[^"]*"|\.[0#]+|.')
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

type Grid = list[list[Any]]


def read_sheets(path: Path, sheet_name: str | None) -> dict[str, Grid]:
    """Return the sheet `sheet_name`, or every visible sheet. Numbers, dates and booleans keep their types."""
    with require_cli_extra(f"{path} is a workbook"):
        import python_calamine as calamine

    def convert_cell(cell: Any) -> Any:
        if isinstance(cell, calamine.CellError):
            return cell.value
        if isinstance(cell, float):
            number = float(f"{cell:.15g}")  # a spreadsheet displays 15 digits, so that 0.1 + 0.2 is 0.3
            return int(number) if number.is_integer() else number
        return cell.replace("\r\n", "\n") if isinstance(cell, str) else cell

    grids, supports_merges = {}, path.suffix.lower() != ".ods"
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            if sheet_name and sheet_name not in book.sheet_names:
                raise LabError(f"{path}: no sheet {sheet_name!r} among {format_names(book.sheet_names)}.")
            visible = [one.name for one in book.sheets_metadata if one.visible == calamine.SheetVisibleEnum.Visible]
            for name in [sheet_name] if sheet_name else visible:
                sheet = book.get_sheet_by_name(name, load_merged_cells=supports_merges)
                if sheet.total_height * sheet.total_width > MAX_CELLS:
                    raise LabError(f"{path}: the sheet {name!r} spans more than {MAX_CELLS:,} cells.")
                rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                grid = grids[name] = [[convert_cell(cell) for cell in cells] for cells in rows]
                for (top, left), (bottom, _) in sheet.merged_cell_ranges if supports_merges else ():
                    for cells in grid[top + 1 : bottom + 1]:  # a merged cell applies to each of its rows
                        cells[left : left + 1] = grid[top][left : left + 1]
    except calamine.CalamineError as error:
        raise LabError(f"{path} cannot be read as a workbook ({error}). Save it again, with no password.") from None
    return grids


def apply_number_formats(path: Path, sheet_name: str, grid: Grid) -> None:
    """Replace each number in `grid` that has a number format with a `FormattedNumber`."""
    if not any(type(cell) in (int, float) for cells in grid for cell in cells):
        return
    suffix = path.suffix.lower()
    read_formats = {".xls": _read_xls_formats, ".ods": _read_ods_texts}.get(suffix, _read_xlsx_formats)
    render_number = _normalize_ods_text if suffix == ".ods" else _format_number
    try:
        for cells, formats in zip(grid, read_formats(path, sheet_name), strict=False):
            for index, (cell, number_format) in enumerate(zip(cells, formats, strict=False)):
                if type(cell) in (int, float) and number_format and (text := render_number(cell, number_format)):
                    cells[index] = FormattedNumber(cell)
                    cells[index].text = text
    except (
        Exception
    ) as error:  # xlsb has no reader of formats, and these libraries reject some files that calamine reads
        logging.getLogger("reasoning_guard").warning(
            "%s: number formats such as leading zeros were not applied (%r). Save it as xlsx or CSV.", path, error
        )


def _read_xlsx_formats(path: Path, sheet_name: str) -> Iterator[list[str]]:
    with zipfile.ZipFile(path) as archive:
        styles = [archive.read(name) for name in archive.namelist() if "/styles" in name]
    cell_styles = (cell for xml in styles for cell in ElementTree.fromstring(xml).iterfind("{*}cellXfs/*"))
    if all(cell.get("numFmtId", "0") == "0" for cell in cell_styles):
        return iter([])  # every format is General, and importing openpyxl would cost more than reading the file
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about parts that would be lost on saving
        sheet: Any = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)[sheet_name]
        sheet.reset_dimensions()
        return iter([[cell.number_format for cell in cells] for cells in sheet.iter_rows()])


def _read_xls_formats(path: Path, sheet_name: str) -> Iterator[list[str]]:
    import xlrd

    book = xlrd.open_workbook(path, formatting_info=True, logfile=io.StringIO())
    for cells in book.sheet_by_name(sheet_name).get_rows():
        yield [book.format_map[book.xf_list[cell.xf_index].format_key].format_str for cell in cells]


def _read_ods_texts(path: Path, sheet_name: str) -> Iterator[list[str]]:
    """OpenDocument stores the displayed text of each cell. Equal rows and cells are run-length encoded."""
    with zipfile.ZipFile(path) as archive:
        tables = ElementTree.fromstring(archive.read("content.xml")).iter(f"{_ODS_TABLE}table")
    table = next(table for table in tables if table.get(f"{_ODS_TABLE}name") == sheet_name)
    for row in table.iter(f"{_ODS_TABLE}table-row"):
        texts = []
        for cell in row:
            text = "".join(part for paragraph in cell.iterfind("{*}p") for part in paragraph.itertext())
            texts += [text] * min(int(cell.get(f"{_ODS_TABLE}number-columns-repeated", 1)), 16_384)
        yield from (texts for _ in range(int(row.get(f"{_ODS_TABLE}number-rows-repeated", 1))))


def _normalize_ods_text(number: float, text: str) -> str:
    """`text` is in the author's locale. If it can mean 1.190 or 1190, the size of `number` decides."""
    values = sorted(parse_numbers(text.replace("\xa0", " ")).values(), key=lambda value: "." in value)
    return (values[0] if abs(number) >= 1000 else values[-1]) if values else text


def _format_number(number: float, number_format: str) -> str | None:
    """Render an Excel format of digits, literals and `%`, without thousands separators. Return `None` for any other."""
    sections, condition = number_format.split(";"), re.match(r"\[<=(\d+)].*;", number_format)  # as in phone numbers
    tokens = _FORMAT_TOKEN.findall(sections[1 if condition and number > int(condition[1]) else 0])
    codes = "".join(token for token in tokens if token[0] not in '[_*\\"')
    if not re.fullmatch(r"[^\w?/@.]*[0#][-0#,() ]*(?<!,)(\.[0#]+)?[^\w?/@.,#]*", codes):
        return None
    decimals = next((token[1:] for token in tokens if token[0] == "."), "")
    with localcontext(rounding=ROUND_HALF_UP):
        value = Decimal(str(abs(number))) * (100 if "%" in codes else 1)
        integer, _, fraction = f"{value:.{len(decimals)}f}".partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    digits, text = list(integer), ""
    first_index = next(index for index, token in enumerate(tokens) if token in "0#")
    for index, token in reversed(list(enumerate(tokens))):
        if token in "0#":
            token = ("".join(digits) if index == first_index else digits and digits.pop()) or token.strip("#")
        elif token[0] == ".":
            token = fraction and f".{fraction}"
        else:  # a literal or a currency is displayed; a colour, padding and a thousands separator are not
            token = re.sub(r'^\[\$([^]-]*).*|^[\[_*,].*|^\\|"', r"\1", token)
        text = token + text
    return ("-" if number < 0 else "") + text.strip()
