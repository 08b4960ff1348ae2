"""DFTracer's .pfw files: a JSON object on each line, with times in microseconds since the epoch."""

import codecs
import gzip
import io
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from smhook._messages import log
from smhook.exceptions import ConfigError
from smhook.profiler.timeline import Event, compact, replacing

#: DFTracer 2 numbers the kinds of event. Aggregates have no length, so they become instants.
_KINDS = {1: "X", 2: "C", 3: "i", "A": "i", 4: "M"}
#: The lines that say what a hash stands for, and the arguments that hold such a hash.
_HASHES = ("HH", "FH", "SH")
_HASHED = {"hhash": "hostname", "fhash": "fname", "cmd_hash": "cmd", "exec_hash": "exec"}


def write_pfw(events: Iterable[Event], path: str) -> None:
    """The format has no counters, so system samples are left out."""
    counts: Counter[int] = Counter()
    described: set[tuple[int, str]] = set()
    with replacing(path) as file:

        def write(event: Event) -> None:
            counts[event["pid"]] += 1
            file.write(compact({"id": counts[event["pid"]], **event}) + "\n")

        file.write("[\n")
        for event in events:
            if event["ph"] not in ("X", "M"):
                continue
            host = event.pop("host")
            hashed = {"hhash": zlib.crc32(host.encode(errors="replace"))} if host else {}
            about = {"cat": "dftracer", "pid": event["pid"], "tid": event["tid"], "ph": "M"}
            if host and (event["pid"], host) not in described:
                described.add((event["pid"], host))
                args = {**hashed, "name": host, "value": hashed["hhash"]}
                write({"name": "HH", **about, "args": args})
            if event["ph"] == "M":
                args = {**hashed, "name": event["name"], "value": event["args"]["name"]}
                write({"name": "PR", **about, "args": args})
            else:
                write(event | {"args": event["args"] | hashed})
        file.write("]\n")


def read_pfw(path: str) -> Iterator[Event]:
    """A file's events, with hashes spelled out. Lines that a crash damaged are reported."""
    meanings: dict[str, Any] = {}
    damaged: list[int] = []
    count = 0
    for number, line in enumerate(_lines(path), 1):
        text = line.strip().strip("\0\x1a").removeprefix("[").removesuffix("]").strip(", \t")
        if not text:
            continue
        try:
            record = json.loads(text, parse_constant=str)
            record["ph"] = _KINDS.get(record["ph"], record["ph"])
            if record["ph"] == "M":
                if record["name"] in _HASHES:
                    meanings[str(record["args"]["value"])] = record["args"]["name"]
                continue
            event = _event(record, meanings)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            damaged.append(number)
            continue
        count += 1
        yield event
    if damaged and not count:
        raise ConfigError(
            f"{path} is not a DFTracer trace: line {damaged[0]} is not one whole JSON event "
            "with name, ph, pid, tid and ts."
        )
    if damaged:
        log.warning(
            "smhook: %s: skipped %d damaged line(s); the first is line %d.",
            *(path, len(damaged), damaged[0]),
        )
    elif not count:
        log.warning("smhook: %s has no events.", path)


def _event(record: dict[str, Any], meanings: dict[str, Any]) -> Event:
    args = dict(record.get("args") or {})
    for key, plain in _HASHED.items():
        if str(args.get(key)) in meanings:
            args[plain] = meanings[str(args.pop(key))]
    times = ("ts", "dur") if record["ph"] == "X" else ("ts",)
    return {
        "name": str(record["name"]),
        "cat": str(record.get("cat", "")),
        "host": str(args.get("hostname", "")),
        **{key: int(_number(record[key])) for key in ("pid", "tid")},
        **{key: _number(record[key]) for key in times},
        "ph": str(record["ph"]),
        "args": args,
    }


def _number(value: Any) -> int | float:
    number = json.loads(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not 0 <= number < math.inf:
        raise ValueError(f"{value!r} is not a time or an id")
    return int(number) if number == int(number) else float(number)


def _lines(path: str) -> Iterator[str]:
    try:
        with open(path, "rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", "replace") as text:
                yield from text
    except EOFError:
        log.warning("smhook: %s is cut short. Its events up to there are merged.", path)
    except (OSError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path} cannot be read: {reason}.") from None
