"""Label files as people have them: lists, plain or numbered; tables; JSON; and Ultralytics' YAML."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable

from atoll.errors import InputError

_NUMBER = re.compile(
    r"\d{1,9}(?:[.,]0+)?|\d(?:[.,]\d+)?E\+0\d", re.IGNORECASE
)  # As a spreadsheet may write it.
_NUMBERED = re.compile(r'"?([0-9]{1,9})"?(?:\s*[:,;]\s*|\s+)(.*)|([0-9]{1,9})')
_FIGURE = re.compile(r"[-+]?[0-9.,]*")
_DELIMITERS = ",;\t|"
# Columns' headings, the best first, without case or punctuation.
_NAME_HEADINGS = (
    *("displayname", "commonname", "comname", "classname", "labelname", "categoryname", "name", "names"),
    *("label", "labels", "class", "classes", "category", "species"),
)
_NUMBER_HEADINGS = (
    *("index", "idx", "classindex", "labelindex", "classid", "labelid", "categoryid", "id"),
    *("number", "no", "class", "label", ""),
)
_HEADER_WITHIN = 8  # Rows. A title may stand above it.

Row = tuple[int, list[str]]  # A line's number and its cells.


def parse_labels(data: bytes, source: str) -> dict[int, str]:
    """Each class's name by number. In a plain list, a blank line stands for a class with no name."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{source} is not UTF-8 text; save the labels as UTF-8, one to a line")
    lines = re.split(r"\r\n|\r|\n", text.rstrip())
    suffix = source.rpartition(".")[2].lower()
    if suffix == "json" or re.match(r'\s*(\{|\[\s*["{\[])', text):
        labels = _structured(_json(text, source), source)
    elif suffix in ("yaml", "yml") or re.search(r"(?m)^names\s*:", text):
        labels = _structured(_yaml(text, source), source)
    else:
        labels = _table(lines, source, suffix in ("csv", "tsv")) or _list(lines, source)
    if not any(labels.values()):
        raise InputError(f"{source} holds no labels")
    return labels


def is_heading(text: str) -> bool:
    """Whether a column of names may be headed so."""
    return _key(text) in _NAME_HEADINGS


def _list(lines: list[str], source: str) -> dict[int, str]:
    lines = [line.strip() for line in lines]
    matches = [(row, _NUMBERED.fullmatch(line)) for row, line in enumerate(lines, 1) if line]
    # Names may begin with digits ("7 up") or be nothing else, so most lines must have a number and a name.
    if 2 * sum(bool(match and match[2]) for _, match in matches) <= len(matches):
        return dict(enumerate(map(_unquoted, lines)))
    entries = []
    for row, match in matches:
        if match is None:
            raise _unnumbered(source, row, lines[row - 1])
        entries.append((f"line {row}", int(match[1] or match[3]), _unquoted(match[2] or "")))
    return _by_number(entries, source)


def _unquoted(name: str) -> str:
    """Spreadsheets put quotes around a name that holds a comma."""
    quoted = re.fullmatch(r'"((?:[^"]|"")+)"', name)
    return quoted[1].replace('""', '"') if quoted else name


def _table(lines: list[str], source: str, named_so: bool) -> dict[int, str] | None:
    """The labels in a table, or None for a list, whose names may hold commas of their own."""
    if lines[0].lower().startswith("sep="):  # Excel's.
        lines = ["", *lines[1:]]
    delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [" ".join(cell.split()) for cell in cells]) for cells in reader]
    except csv.Error:
        return None
    rows = [(line, cells) for line, cells in rows if any(cells)]
    filled = [sum(map(bool, cells)) for _, cells in rows[:_HEADER_WITHIN]]
    for at in dict.fromkeys([filled.index(max(filled)), 0] if rows else []):  # A title fills fewer cells.
        cells, body = rows[at][1], rows[at + 1 :]
        wide = len(cells) > 1 and 2 * sum(len(row) > 1 for _, row in body) > len(body)
        headed = any(map(is_heading, cells)) and not any(map(_NUMBER.fullmatch, cells))
        if headed and named_so and not body:
            raise InputError(f"{source} holds no labels")
        if headed and (wide or (named_so and len(cells) == 1)):
            return _headed(rows[at], body, source)
    if not rows or min(len(cells) for _, cells in rows) < 2:
        return None
    if not all(_NUMBER.fullmatch(cells[0]) for _, cells in rows):
        if (
            len(rows) > 1
            and rows[1][1][0] == "0"
            and all(_NUMBER.fullmatch(cells[0]) for _, cells in rows[1:])
        ):
            rows = rows[1:]  # Headings that are not known.
        elif any(any(cells[1:]) for _, cells in rows):
            return _names_then_numbers(rows, source)
        else:
            return {number: cells[0] for number, (_, cells) in enumerate(rows)}
    columns = range(1, max(len(cells) for _, cells in rows))
    texts = [at for at in columns if not all(_FIGURE.fullmatch(_cell(cells, at)) for _, cells in rows)]
    if len(texts) <= 1:
        return _numbered(rows, 0, texts[0] if texts else 1, source)
    if len({len(cells) for _, cells in rows}) > 1 or all(", " in lines[line - 1] for line, _ in rows[:9]):
        return None
    line, cells = rows[0]
    raise InputError(
        f"{source}, line {line}: cannot tell which of {cells[1:]} is the name; "
        "add a first line that heads the columns, with 'index' over the numbers and 'name' over the names"
    )


def _names_then_numbers(rows: list[Row], source: str) -> dict[int, str] | None:
    numbers = {cells[1] for _, cells in rows if len(cells) == 2 and _NUMBER.fullmatch(cells[1])}
    return _numbered(rows, 1, 0, source) if len(numbers) == len(rows) else None


def _headed(header: Row, body: list[Row], source: str) -> dict[int, str]:
    keys = [_key(cell) for cell in header[1]]
    body = [(line, cells) for line, cells in body if cells != header[1]]  # Joined exports repeat it.

    def counts(at: int) -> bool:
        return 2 * sum(bool(_NUMBER.fullmatch(_cell(cells, at))) for _, cells in body) > len(body)

    number = next(
        (keys.index(key) for key in _NUMBER_HEADINGS if key in keys and counts(keys.index(key))), None
    )
    names = [keys.index(key) for key in _NAME_HEADINGS if key in keys and keys.index(key) != number]
    names = names or [at for at, key in enumerate(keys) if key and at != number]
    name = min(names, key=counts) if names else number or 0
    for line, cells in body:
        if any(cells[len(keys) :]):
            raise InputError(
                f"{source}, line {line}: there are more cells than headings; put quotes around such a name"
            )
    if number is None and (others := [at for at in range(len(keys)) if at != name and counts(at)]):
        # Under any other heading, only numbers that leave none out are surely the classes'.
        values = {_whole(_cell(cells, others[0])) for _, cells in body}
        number = others[0] if values == set(range(len(body))) else None
    if number is None or number == name:
        return {place: _cell(cells, name) for place, (_, cells) in enumerate(body)}
    return _numbered(body, number, name, source)


def _numbered(rows: list[Row], number: int, name: int, source: str) -> dict[int, str]:
    entries = []
    for line, cells in rows:
        if (value := _whole(_cell(cells, number))) is None:
            raise _unnumbered(source, line, ",".join(cells))
        entries.append((f"line {line}", value, _cell(cells, name)))
    return _by_number(entries, source)


def _json(text: str, source: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if re.match(r"\s*\{\s*[0-9]+\s*:", text):  # A dict as Python prints it, which is also YAML.
            return _yaml(text, source)
        raise InputError(f"{source} is not valid JSON: {error}") from None


def _yaml(text: str, source: str) -> object:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # It makes only text, so a class named "no" stays one.
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def _structured(value: object, source: str) -> dict[int, str]:
    if isinstance(value, dict):
        keys = ("id2label", "names", "labels", "classes", "categories", "label2id")
        value = next((value[key] for key in keys if isinstance(value.get(key), dict | list)), value)
    pairs: list[tuple[object, object]] = []
    if isinstance(value, list):  # Of names, or of COCO's categories.
        pairs = [
            (each.get("id", at), each.get("name")) if isinstance(each, dict) else (at, each)
            for at, each in enumerate(value)
        ]
    elif isinstance(value, dict):
        by_number = all(_NUMBER.fullmatch(str(key)) for key in value)
        pairs = [(key, each) if by_number else (each, key) for key, each in value.items()]
    entries = []
    for number, name in pairs:
        name = name[-1] if isinstance(name, list) and name else name  # Keras has ["n01440764", "tench"].
        whole = _whole(str(number)) if isinstance(number, str | int) else None
        if whole is None or not isinstance(name, str | int):
            raise InputError(
                f"{source} has no list of names; give them under 'names' or 'id2label', "
                "as a list or by their classes' numbers"
            )
        entries.append((repr(name), whole, " ".join(str(name).split())))
    return _by_number(entries, source)


def _by_number(entries: Iterable[tuple[str, int, str]], source: str) -> dict[int, str]:
    labels: dict[int, str] = {}
    for where, number, name in entries:
        if number in labels:
            raise InputError(f"{source}, {where}: class {number} is named twice; give each its own number")
        labels[number] = name
    return labels


def _unnumbered(source: str, line: int, text: str) -> InputError:
    return InputError(
        f"{source}, line {line}: {text!r} has no number, unlike most lines; "
        "remove it, or start every line with its class's number"
    )


def _whole(text: str) -> int | None:
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else 0.5
    return int(value) if value.is_integer() else None


def _cell(cells: list[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()
