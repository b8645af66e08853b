"""Reads pairs from one file that holds both languages: a table, or a TMX translation memory."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from seq2seq.data.languages import language_of, languages_in
from seq2seq.data.pairs import Pairs
from vit_jax.core.errors import UserError, a_few
from vit_jax.data import identities
from vit_jax.data.columns import Columns
from vit_jax.data.sources.tables import roles
from vit_jax.io.cells import Row, read_rows
from vit_jax.io.table import MOST_TITLE_ROWS, Table, column_name
from vit_jax.io.text_files import read_bytes, suffix_of

ROLES = ("source", "target", "split", "group")

_SIDES = (("source", "target"), ("src", "tgt"), ("src", "trg"), ("input", "output"))
_NO_SENTENCE = re.compile(r"\d+|CC[- ]?(BY|0)\b.*|https?://\S+")  # Ids and credits.
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"

Languages = tuple[str, str]


class Found(NamedTuple):
    """`columns` maps each role to a header. `splits` has each pair's split, if the file says."""

    pairs: Pairs
    columns: dict[str, str]
    splits: list[str] | None = None


def read(file: Path, languages: Languages, columns: Columns) -> Found:
    if suffix_of(file) == ".tmx":
        columns.refuse_for(file)
        pairs = list(_from_tmx(file, languages))
        if not pairs:
            raise UserError(f"{file} has no unit with both {' and '.join(languages)}.")
        return Found(Pairs([x for x, _ in pairs], [y for _, y in pairs]), {})
    table, sides = _table(file, languages, columns)
    group = roles.named(table, columns, "group")
    split = roles.split_column(table, columns, [*sides, group])
    for side in sides:
        table.values(side)
    # As they are written, since spaces count in the hash that chooses the holdout.
    sources, targets = ([cells[side] for _, cells in table.rows] for side in sides)
    used = zip(ROLES, (*sides, split, group), strict=True)
    return Found(
        Pairs(sources, targets, identities.of_groups(roles.groups_in(table, group))),
        {role: table.header[column] for role, column in used if column is not None},
        None if split is None else roles.splits_in(table, split),
    )


def _table(file: Path, languages: Languages, columns: Columns) -> tuple[Table, list[int]]:
    """The table, and the indices of its source and target columns."""
    rows, has_commas = read_rows(file)
    if not rows:
        raise UserError(f"{file} is empty.")
    given = [columns.given.get(role) for role in ROLES[:2]]
    if any(given) and not all(given):
        raise UserError("Set both columns.source and columns.target, or neither.")
    usual = [columns.usual.get(role, "") for role in ROLES[:2]]
    wanted = [given] if all(given) else [*_SIDES, *([] if usual[0].isdecimal() else [usual])]
    for number, (_, cells) in enumerate(rows[:MOST_TITLE_ROWS]):
        names = [column_name(cell.strip('"')) for cell in cells]
        spoken = [language_of(cell, languages) for cell in cells]
        if columns.as_released:
            both = zip(spoken, names, strict=True)
            spoken = [code if code and code.lower() == name else None for code, name in both]
        options: list[Any] = [(names, [*map(column_name, each)]) for each in wanted]
        options[:0] = [] if all(given) else [(spoken, languages)]
        for found, sides in options:
            if all(side and side in found for side in sides):
                table = Table.of(file, cells, rows[number + 1 :], is_whole=True)
                return table, [found.index(side) for side in sides]
    if all(x and x.isdecimal() for x in given):
        table = Table.of(file, None, rows, is_whole=True)
        return table, [table.require(columns.given[x], f"columns.{x}") for x in ROLES[:2]]
    _check_has_no_header(file, rows, languages, has_commas or all(given))
    table = Table.of(file, None, rows, is_whole=True)
    return table, _sides_by_contents(table, languages, columns)


def _check_has_no_header(
    file: Path, rows: list[Row], languages: Languages, needs_one: bool
) -> None:
    first = next((cells for _, cells in rows[:MOST_TITLE_ROWS] if len(cells) > 1), rows[0][1])
    spoken = {language_of(cell, languages) for cell in first} - {None}
    if len(spoken) > 1:
        missing = next(language for language in languages if language not in spoken)
        raise UserError(
            f"{file} has no column for the language {missing!r}, only {a_few(first)}. Check "
            "source_lang and target_lang."
        )
    if needs_one:  # Or any text with commas would pass for a CSV.
        raise UserError(
            f"{file} needs a header that names {' and '.join(languages)}, or tabs between its "
            f"sentences. Its first row is: {a_few(cell[:40] for cell in first)}. Other columns can "
            "be named in columns.source and columns.target; without a header, by numbers from 1."
        )


def _sides_by_contents(table: Table, languages: Languages, columns: Columns) -> list[int]:
    """The two columns of sentences, in the order that the file's name or its credits tell."""
    texts = list(range(len(table.names)))
    if len(texts) > 2:
        split = roles.split_column(table, columns, [])
        sample = [cells for _, cells in table.rows[:100]]
        wordless = [n for n in texts if all(_NO_SENTENCE.fullmatch(x[n].strip()) for x in sample)]
        texts = [column for column in texts if column != split and column not in wordless]
    if len(texts) != 2:
        raise UserError(
            f"{table.file} has {len(texts)} column(s) of text, and no header that names "
            f"{' and '.join(languages)}. Add one, or give the numbers of two columns, from 1, in "
            "columns.source and columns.target."
        )
    order = [] if columns.as_released else languages_in(table.file.name, languages)
    is_ankis = texts == [0, 1] and "tatoeba.org" in table.rows[0][1][-1] and len(table.names) == 3
    if is_ankis and "en" in languages:  # Its decks have English first.
        return texts if languages[0] == "en" else texts[::-1]
    return texts[::-1] if tuple(order) == languages[::-1] else texts


def _from_tmx(file: Path, languages: Languages) -> Iterator[tuple[str, str]]:
    try:
        for _, unit in ElementTree.iterparse(io.BytesIO(read_bytes(file))):
            if unit.tag.rpartition("}")[2] == "tu":
                texts = {
                    language_of(each.get(_LANGUAGE) or each.get("lang", ""), languages): _text(seg)
                    for each in unit.iterfind("{*}tuv")
                    if (seg := each.find("{*}seg")) is not None
                }
                if all(language in texts for language in languages):
                    yield texts[languages[0]], texts[languages[1]]
                unit.clear()
    except (ElementTree.ParseError, LookupError, RecursionError, ValueError) as error:
        raise UserError(f"Cannot read {file} as TMX: {error}.") from error


def _text(segment: ElementTree.Element) -> str:
    """Of its inner elements only `hi` holds text. The others hold a document's formatting."""

    def parts(element: ElementTree.Element) -> Iterator[str]:
        yield element.text or ""
        for inner in element:
            yield from parts(inner) if inner.tag.rpartition("}")[2] == "hi" else ()
            yield inner.tail or ""

    return " ".join("".join(parts(segment)).split())
