"""Training on a framework that has lost one of its private names."""

import smhook
from tests.helpers import notices


def train_without(private, name, driver, out_dir, monkeypatch, **arguments):
    """Checks that the weights are those of a plain run, and that a name in use gets its notice."""
    plain, names = driver(), private.NAMES
    plain.train(3)
    path, *stand_in = [x] if isinstance(x := names.spellings[name], str) else x
    renamed = "._renamed" if path.startswith(".") else "smhook:_renamed"
    monkeypatch.setitem(names.spellings, name, (renamed, *stand_in) if stand_in else renamed)
    monkeypatch.setattr(names, "_missing", {})
    vars(private).pop(name, None)
    job = driver()
    try:
        with job.make_hook(out_dir, **arguments) as hook:
            job.train(3, hook)
    finally:
        vars(private).pop(name, None)
    assert [x.tobytes() for x in job.state()] == [x.tobytes() for x in plain.state()]
    said = [x for x in notices(smhook.create_trial(out_dir)) if "_renamed" in x]
    assert said == list(names._missing.values())
