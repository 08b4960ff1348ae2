"""How a training was set up, as flat settings that can be laid beside another's."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from smhook.reader.timeline import Timeline
from smhook.reader.trainings import ENVIRONMENT, HYPERPARAMETERS

#: Sections, each with its settings by name.
Setup = dict[str, dict[str, object]]

SETTINGS = "settings"
_SECTIONS = ("git", "files", "versions", "runtime")
#: These list what was imported, so a name that is missing says nothing.
_IMPORTED = ("files", "versions")
#: A hidden word of the command: whose key made its mark, and the mark.
_MARK = re.compile(r"\*\*\*(\w{4}):\w{6}")


class Change(NamedTuple):
    section: str
    name: str
    #: One for each training; None where it has no such setting.
    values: list[object]


def setup_of(timeline: Timeline) -> Setup:
    """As the training's first attempt recorded it. A section that was not recorded is left out."""
    given = timeline.notes(HYPERPARAMETERS)
    setup: Setup = {SETTINGS: dict(given[0].data) if given else {}}
    for data in (note.data for note in timeline.notes(ENVIRONMENT)[:1]):
        if isinstance(data.get("command"), list):
            setup["command"] = _options(map(str, data["command"]))
        setup |= {x: dict(data[x]) for x in _SECTIONS if isinstance(data.get(x), Mapping)}
    return {section: settings for section, settings in setup.items() if settings}


def changes(setups: Sequence[Setup]) -> list[Change]:
    """What is not the same in all those that recorded it."""
    found = []
    for section in (SETTINGS, "command", *_SECTIONS):
        recorded = [setup[section] for setup in setups if section in setup]
        for name in dict.fromkeys(name for each in recorded for name in each):
            known = [x.get(name) for x in recorded if name in x or section not in _IMPORTED]
            texts = set(map(repr, known))
            if len({tuple(_MARK.findall(x)[:1]) for x in texts}) > 1:  # of different keys
                texts = {_MARK.sub("***", x) for x in texts}
            if len(texts) > 1:
                found.append(Change(section, name, [x.get(section, {}).get(name) for x in setups]))
    return found


def _options(words: Iterable[str]) -> dict[str, object]:
    """Each option with the words after it, so that only the one that changed is shown."""
    options: dict[str, list[str]] = {"program": []}
    current = options["program"]
    for word in words:
        if re.match(r"--?[A-Za-z]|[\w.+]+=", word) and options["program"]:
            name, _, word = word.partition("=")
            current = options.setdefault(name, [])
        current += [word] if word else []
    return {name: " ".join(given) or "given" for name, given in options.items()}
