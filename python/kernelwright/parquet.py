"""Parquet files as rows of plain values. Types are written as in `src/data/formats/column_types.h`."""

import base64
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_ROWS_READ_AT_ONCE = 128
_ROWS_IN_A_GROUP = 1000
_SERIALISED = "arrow:"


def _described(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return {field.name: _described(field.type) for field in kind}
    if pa.types.is_list(kind):
        return [_described(kind.value_type)]
    try:
        return str(pa.type_for_alias(str(kind)))
    except ValueError:
        return _SERIALISED + base64.b64encode(pa.schema([("", kind)]).serialize()).decode()


def _arrow_type(described: Any) -> pa.DataType:
    if isinstance(described, dict):
        return pa.struct([(name, _arrow_type(part)) for name, part in described.items()])
    if isinstance(described, list):
        return pa.list_(_arrow_type(described[0]))
    if described.startswith(_SERIALISED):
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(described.removeprefix(_SERIALISED))))[0].type
    return pa.type_for_alias(described)


def _plain(kind: pa.DataType) -> pa.DataType:
    """A type of numbers, text and bytes to which `kind` is cast, and back, without loss."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type)
    if types.is_struct(kind):
        return pa.struct([(field.name, _plain(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(_plain(kind.key_type), _plain(kind.item_type))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.list_(_plain(kind.value_type))
    if types.is_dictionary(kind):
        return _plain(kind.value_type)
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_decimal(kind):
        return pa.string()
    if types.is_temporal(kind):
        return pa.int32() if types.is_time32(kind) else pa.int64()
    return pa.float32() if types.is_float16(kind) else kind


def _plain_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, _plain(field.type)) for field in schema])


def _row_or_fault(row: pa.RecordBatch) -> dict[str, Any] | str:
    try:
        return row.to_pylist()[0]
    except UnicodeDecodeError:
        return "it has text that is not UTF-8"


class Reader:
    def __init__(self, path: bytes) -> None:
        self._file = pq.ParquetFile(pa.OSFile(path), buffer_size=1 << 20, pre_buffer=False)
        self.types = _described(pa.struct(self._file.schema_arrow))

    def __iter__(self) -> Iterator[dict[str, Any] | str]:
        """A row that cannot be read comes as a text that says why."""
        plain = _plain_schema(self._file.schema_arrow)
        for batch in self._file.iter_batches(_ROWS_READ_AT_ONCE, use_threads=False):
            rows = batch.cast(plain)
            try:
                yield from rows.to_pylist()
            except UnicodeDecodeError:
                yield from (_row_or_fault(rows.slice(i, 1)) for i in range(len(rows)))


class Writer:
    def __init__(self, path: bytes, types: dict[str, Any]) -> None:
        self._schema = pa.schema(_arrow_type(types))
        self._file = pa.OSFile(path, "w")
        self._writer = pq.ParquetWriter(self._file, self._schema, compression="zstd")
        self._rows: list[dict[str, Any]] = []

    def add(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        if len(self._rows) == _ROWS_IN_A_GROUP:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()
        self._file.close()

    def _flush(self) -> None:
        if self._rows:
            self._writer.write_table(pa.Table.from_pylist(self._rows, _plain_schema(self._schema)).cast(self._schema))
        self._rows = []
