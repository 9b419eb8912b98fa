"""JSON Lines: an object or a two-item array on each line."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

from knnmt.corpus.files import FilePath, malformed, read_lines, wrong_languages
from knnmt.corpus.records import DETAILS, find_fields, label_languages, to_cells, to_pair
from knnmt.pair import Pair


def read(path: FilePath, source: str, target: str) -> Iterator[Pair | str]:
    found = False
    other_keys: set[str] = set()
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = _record(json.loads(line))
            if places := find_fields(tuple(record), source, target):
                found = True
                values = list(record.values())
                yield to_pair({field: _text(field, values[at]) for field, at in places.items()})
            else:
                other_keys.update(record if len(other_keys) < 100 else ())
                yield "untranslated"
        except (json.JSONDecodeError, RecursionError) as error:
            problem = f"not JSON ({getattr(error, 'msg', 'nested too deeply')})"
            raise malformed(path, number, f"{problem}. Put one whole object on a line.") from None
        except ValueError as error:
            raise malformed(path, number, str(error)) from None
    if other_keys and not found:
        keys = sorted(other_keys)
        if len(languages := label_languages(keys, source, target)) > 1:
            raise wrong_languages(path, source, target, languages)
        problem = f'expected the keys "source" and "target", or "{source}" and "{target}"'
        raise malformed(path, None, f"{problem}, got {', '.join(map(json.dumps, keys))}.")


def write(stream: IO[bytes], pairs: Iterable[Pair], source: str, target: str) -> None:
    for pair in pairs:
        cells = zip(("source", "target", *DETAILS), to_cells(pair), strict=True)
        record = {key: True if key == "synthetic" else cell for key, cell in cells if cell}
        stream.write(f"{json.dumps(record, ensure_ascii=False)}\n".encode())


def _record(value: Any) -> dict[str, Any]:
    if isinstance(value, list) and len(value) == 2:
        return {"source": value[0], "target": value[1]}
    if not isinstance(value, dict):
        raise ValueError('expected {"source": ..., "target": ...} or [source, target].')
    if isinstance(value.get("translation"), dict):  # as in Hugging Face's data sets
        return dict(value.pop("translation")) | value
    return value


def _text(field: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list | dict):
        raise ValueError(f"expected text for the {field}, got {json.dumps(value)[:40]}.")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the {field} holds half of a \\u surrogate pair. Remove it.") from None
    return text
