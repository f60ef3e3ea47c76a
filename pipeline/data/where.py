"""`--where`: an SQL condition on a row's columns and its image's size, evaluated by SQLite."""

import math
import re
import sqlite3
import threading
from contextlib import closing
from functools import cache
from typing import Any

from ..errors import TigerError
from .sources.columns import Fields, plain

SIZES = ("width", "height")
MAX_LENGTH = 4000
ALLOWED = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_READ)
STRING = r"'(?:[^']|'')*'"
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
WORDS = {"": None, "nan": None, "true": 1, "false": 0}


class Where:
    def __init__(self, expression: str) -> None:
        if len(expression) > MAX_LENGTH:
            raise TigerError(f"--where has over {MAX_LENGTH:,} characters. Shorten it.")
        # SQLite would take a misspelt "column" for a string. In backticks it is always a column.
        self.sql = re.sub(rf'{STRING}|"([^"]*)"', lambda m: m[0] if m[1] is None else f"`{m[1]}`", expression)
        self.names: list[str] = []
        self.lock, self.database = threading.Lock(), sqlite3.connect(":memory:", check_same_thread=False)
        self.database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in ALLOWED else sqlite3.SQLITE_DENY)
        while missing := self._first_unknown(expression):
            self.names.append(missing)
        self.columns = list(map(plain, self.names))
        self.numeric = [self._is_used_as(name, r"[-+]?\.?\d", "[-+*/<>]") for name in self.names]
        self.textual = [self._is_used_as(name, "'", "like|glob") for name in self.names]
        if re.search(r"[<>]=?\s*[\w.`]+\s*[<>]", re.sub(STRING, "", self.sql)):
            raise TigerError("--where cannot chain comparisons, as in 1 < x < 5. Write x > 1 AND x < 5.")

    def holds(self, fields: Fields) -> bool:
        """A row that lacks a value does not meet a condition on it."""
        try:
            return bool(self._run([self._value(i, fields.get(column)) for i, column in enumerate(self.columns)]))
        except (sqlite3.Error, OverflowError) as error:
            raise TigerError(f"--where cannot be evaluated: {error}. Correct it.") from None

    def _run(self, values: list[Any]) -> Any:
        columns = "".join(f", ? AS `{name}`" for name in self.names)
        query = f"SELECT 1 FROM (SELECT 1{columns}) WHERE ({self.sql}\n)"
        with self.lock, closing(self.database.execute(query, values)) as result:
            return result.fetchone()

    def _first_unknown(self, expression: str) -> str | None:
        try:
            self._run([None] * len(self.names))
        except sqlite3.Error as error:
            if (match := re.fullmatch(r"no such column: (.+)", str(error))) and match[1] not in self.names:
                return match[1]
            raise TigerError(
                f"--where {expression} is not an SQL condition ({error}). An example: score > 5 AND lang = 'en'."
            ) from None
        return None

    def _is_used_as(self, name: str, literal: str, operators: str) -> bool:
        """Whether the column is compared with such a literal, or has one of the operators beside it."""
        column = rf"(?<![\w'])`?{re.escape(name)}`?(?![\w'])"
        comparison = r"\s*(?:[<>=!]+|(?:not\s+)?(?:between|in\s*\())\s*"
        sql = re.sub(STRING, "''", self.sql)
        uses = rf"{column}{comparison}{literal}|{literal}{comparison}{column}|{column}\s*(?:{operators})(?![=>]?\s*')"
        return bool(re.search(uses + (rf"|{column}\s*(?:not\s+)?(?:like|glob)" if literal == "'" else ""), sql, re.I))

    def _value(self, i: int, cell: Any) -> Any:
        """CSV cells are text, and to SQLite any text is greater than any number. So numbers are converted."""
        if cell is None or isinstance(cell, int | float):
            return str(cell) if self.textual[i] and type(cell) is int else cell
        if self.textual[i]:
            return str(cell)
        if (word := str(cell).strip().lower()) in WORDS:
            return WORDS[word]
        if NUMBER.fullmatch(word) and math.isfinite(float(word)):
            return float(word)
        if self.numeric[i]:
            raise TigerError(
                f"--where takes {self.names[i]} as a number, and a row has {str(cell)[:50]!r}. Correct it."
            )
        return str(cell)


@cache
def compiled(expression: str) -> Where:
    return Where(expression)
