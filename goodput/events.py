"""Reading and appending to the event log, which has one JSON object per line."""

import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from everstep.goodput.event_types import AnyEvent

FORMAT_VERSION = 1

Event = dict[str, Any]
_DECODER = msgspec.json.Decoder(Event)


def log_event(log: Path, event: AnyEvent, timestamp: float | None = None) -> None:
    """Append `event`. Its time is its own `time` field if it has one, or else `timestamp`, or else now."""
    fields = msgspec.to_builtins(event)
    if timestamp is not None:
        fields.setdefault("time", timestamp)
    append_event(log, **fields)


def append_event(log: Path, kind: str, **fields: Any) -> None:
    """Append unvalidated fields in a single write, so that several processes can share the log."""
    line = msgspec.json.encode({"time": time.time(), "kind": kind, **fields})
    with log.open("ab", buffering=0) as file:
        remainder = line + b"\n"
        while remainder:  # after a short write, the next one raises the cause
            remainder = remainder[file.write(remainder) :]


def truncate_partial_line(log: Path) -> None:
    """Truncate an incomplete last line, which a power failure or a full disk can leave behind."""
    if log.exists() and log.stat().st_size:
        with log.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                end = content.rfind(b"\n") + 1
                size = len(content)
            if end < size:
                file.truncate(end)


def find_last_events(log: Path, *kinds: str, **fields: str) -> list[Event]:
    """Return the last event of each of `kinds` and the last that matches each of `fields`, oldest first.

    The search runs backwards and decodes only the matching lines, because the log can be large.
    """
    if not log.exists() or not log.stat().st_size:
        return []
    events_by_offset = {}
    with log.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for name, value in (*(("kind", kind) for kind in kinds), *fields.items()):
            start = content.rfind(b"\n") + 1
            while (match_offset := content.rfind(f'"{name}":"{value}"'.encode(), 0, start)) >= 0:
                start = content.rfind(b"\n", 0, match_offset) + 1
                if event := _decode(content[start : content.find(b"\n", match_offset)]):
                    events_by_offset[start] = event
                    break
    return [events_by_offset[start] for start in sorted(events_by_offset)]


def lacks_end_event(log: Path) -> bool:
    """Return True if the last `launched` event has no `ended` event after it."""
    return [event["kind"] for event in find_last_events(log, "launched", "ended")][-1:] == ["launched"]


def _decode(line: bytes) -> Event | None:
    try:
        event = _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None  # a controller host failed mid-line, and its successor appended to that line
    return event if "kind" in event and "time" in event else None


class LineFollower:
    """Reads the complete lines that were appended to a file since the last read."""

    def __init__(self, path: Path, *, from_end: bool = False, offset: int = 0) -> None:
        self._path = path
        self._offset = offset
        if from_end and path.exists():
            with path.open("rb") as file:  # on NFS, `stat` without `open` may return a cached size
                self._offset = file.seek(0, os.SEEK_END)

    def read(self) -> Iterator[bytes]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                yield line[:-1]


class EventFollower:
    """Reads the events that a running job has logged since the last read."""

    def __init__(self, log: Path, *, from_end: bool = False, offset: int = 0) -> None:
        self._lines = LineFollower(log, from_end=from_end, offset=offset)

    def read(self) -> Iterator[Event]:
        return filter(None, map(_decode, self._lines.read()))


def read_events(log: Path) -> list[Event]:
    """Return every event in `log`, except a last line that is still being written."""
    return list(EventFollower(log).read())
