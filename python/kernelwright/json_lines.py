"""JSON Lines files as rows of plain values, as Python's `json` reads and writes them: with NaN and Infinity."""

import json
import re
from collections.abc import Iterator
from typing import Any

_ARRAY = re.compile(r"\s*\[\s*\{")
_LOOKAHEAD = 256


def _row_or_fault(line: str) -> dict[str, Any] | str:
    try:
        line.encode()
        row = json.loads(line.removeprefix("\ufeff"))  # files joined with `cat` have one at each seam
    except UnicodeEncodeError:
        return "it has text that is not UTF-8"
    except json.JSONDecodeError as error:
        return f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except (RecursionError, ValueError) as error:
        return f"it cannot be read: {error}"
    return row if isinstance(row, dict) else "it is not a JSON object"


class Reader:
    types = None

    def __init__(self, path: bytes) -> None:
        self._path = path

    def __iter__(self) -> Iterator[dict[str, Any] | str | None]:
        """A blank line comes as None, and one that cannot be read as a text that says why.

        A file that is one array of rows is read whole.
        """
        with open(self._path, encoding="utf-8-sig", errors="surrogateescape") as lines:
            if _ARRAY.match(lines.read(_LOOKAHEAD)):
                lines.seek(0)
                yield from (row if isinstance(row, dict) else "it is not a JSON object" for row in json.load(lines))
                return
            lines.seek(0)
            for line in lines:
                yield None if line.isspace() else _row_or_fault(line)


class Writer:
    def __init__(self, path: bytes, _types: dict[str, Any]) -> None:
        self._file = open(path, "w", encoding="utf-8")  # noqa: SIM115

    def add(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row, ensure_ascii=False, separators=(",", ":"), default=list) + "\n")

    def close(self) -> None:
        self._file.close()
