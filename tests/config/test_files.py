import json
import os
import sys

import pytest

from smhook.config import files, values
from smhook.exceptions import ConfigError

TABLE = {"out_dir": "läufe/ж", "on": True, "off": False, "steps": [1, 2]}
JSON = json.dumps(TABLE, indent=1, ensure_ascii=False)
TOML = 'out_dir = "läufe/ж"\non = true\noff = false\nsteps = [1, 2]\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("name", "text"), [("a.json", JSON), ("a.toml", TOML), ("a", JSON)])
def test_encodings_and_line_ends(name, text, encoding, newline):
    assert files.parse_document(text.replace("\n", newline).encode(encoding), name) == TABLE


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", "{'out_dir': 'läufe/ж', 'on': true, 'off': false, 'steps': [1, 2]}"),
        (
            "a.json",
            '// why\n{"out_dir": "läufe/ж", "on": true, /* x */ "off": false, "steps": [1,2,],}',
        ),
        ("a.toml", f"# {'.' * 70}\n" + TOML.replace("true", "true # it's on")),
    ],
)
def test_text_as_people_type_it(name, text):
    assert files.parse_document(text.encode(), name) == TABLE


def test_plain_json_does_not_need_the_slow_parser(monkeypatch):
    monkeypatch.setitem(sys.modules, "json5", None)
    assert files.parse_json(JSON, "a") == TABLE


def test_strings_are_left_as_they_are():
    tricky = {"a": "s3://b/#True, ]", "b": 'it\'s "None" /* x */', "c": "[" * 99}
    assert (
        files.parse_json(json.dumps(tricky), "a") == tricky == files.parse_json(repr(tricky), "a")
    )
    toml = b"a = 'C:\\runs\\'\nb = 'True'\nTrue_x = 1"
    assert files.parse_document(toml, "a.toml") == {"a": "C:\\runs\\", "b": "True", "True_x": 1}


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.json", b" " * 1_000_001, "1 MB"),
        ("a.json", b"[" * 900_000, "nested"),
        ("a.toml", b"a = " + b"[" * 900_000, "nested"),
        ("a.toml", b"a." * 400_000 + b"a = 1", "nested"),
        ("a.json", b'"' + b'\\"' * 400_000, "not valid JSON"),
        ("a.json", b'{"a": 1,\n "b": ', "line 2"),
        ("a.json", b'{"a": 1, "a": 2}', "'a' is given twice"),
        ("a.json", b'{"a": 1, "a": 2,}', "'a' is given twice"),
        ("a.json", repr(TABLE).encode(), "line 1 .*no True.*true and false"),
        ("a.json", b'// why\n{"on": TRUE, /* x */ "off": False}', "line 2 .*no TRUE"),
        ("a.json", b'{\n\n"end_step": None}', "line 3 .*no None"),
        ("a.toml", b"a = 1\non = True # it's on", "line 2,.*no True"),
        ("a.toml", b"off = FALSE", "line 1,.*no FALSE"),
        ("a.json", b'// why\n{"include_regex": "fc\\d"}', "backslash.*line 2"),
        ("a.json", b'{"a": [' + b"1,\n" * 300_000 + b"]}", "line 30000[01] .*plain JSON"),
        ("a.json", b'{"a":' * 33 + b"1" + b"}" * 33, "nested"),
        ("a.json", b"// why\n" + b"[" * 9000, "nested"),
        ("a.toml", b"a = {" + b'"a" . ' * 100_000 + b"a = 1}", "nested"),
        ("a.json", b"[]", "one object"),
        ("a.json", b"", "empty"),
        ("a.toml", b"a = ", "not valid TOML"),
        ("a.toml", b'a = "\xe4"', "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=f"{name} .*{cause}"):
        files.read_document(str(tmp_path / name))


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("pipe", "not a file"), ("", "not a file"), ("absent", "cannot be read")):
        with pytest.raises(ConfigError, match=cause):
            files.read_document(str(tmp_path / name))


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("a, b ,,c,", ["a", "b", "c"]),
        (r"fc\d{1,2},[,;]x,(a,b),c\(,d", [r"fc\d{1,2}", "[,;]x", "(a,b)", r"c\(", "d"]),
        ("['a', 'b']", ["a", "b"]),
        ("[Ll]oss[12]", ["[Ll]oss[12]"]),
        (3, [3]),
    ],
)
def test_lists(text, items):
    assert values.as_list("key", text) == items


def test_sizes():
    sizes = [values.as_size("key", text) for text in ("12", "1.5 kB", "2GiB", 1e3)]
    assert sizes == [12, 1500, 2 << 30, 1000]
