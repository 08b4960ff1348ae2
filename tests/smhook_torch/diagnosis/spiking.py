"""A small language model, some of whose examples are noise."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import smhook
from tests.smhook_torch.diagnosis.trainings import hooked

TOKENS, LENGTH, ROWS = 32, 16, 16
AT, STEPS, BAD_ROWS = 57, 66, (3, 7, 11, 12)


class Speller(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, 24)
        self.mix = nn.Linear(24, 24)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(24, TOKENS)

    def forward(self, ids):
        return self.head(self.drop(F.gelu(self.mix(self.embed(ids)))))


def text(bad=(), examples=STEPS * ROWS, seed=0):
    """Each token is one to four more than the last, but for those of the `bad` examples."""
    random = torch.Generator().manual_seed(seed)
    steps = torch.randint(1, 5, (examples, LENGTH + 1), generator=random)
    steps[:, 0] = torch.randint(TOKENS, (examples,), generator=random)
    steps[list(bad)] = torch.randint(TOKENS, (len(bad), LENGTH + 1), generator=random)
    return steps.cumsum(1) % TOKENS


def corrupt(rows=BAD_ROWS, **options):
    return text([AT * ROWS + row for row in rows], **options)


def of_tokens(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def spell(out_dir, data, model=None, *, loss_of=of_tokens, parts=1, tamper=None, **arguments):
    """`data` is examples, or batches. Without `out_dir` there is no hook. Returns the model."""
    model = Speller() if model is None else model
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    batches = DataLoader(data, ROWS // parts) if isinstance(data, torch.Tensor) else data
    with hooked(out_dir, model, **arguments) if out_dir else contextlib.nullcontext():
        for number, batch in enumerate(batches):
            if tamper:
                with torch.no_grad():
                    tamper(number, model, optimizer)
            (loss_of(model(batch[:, :-1]), batch[:, 1:]) / parts).backward()
            if number % parts == parts - 1:
                optimizer.step()
                optimizer.zero_grad()
    return model


def the_spike(out_dir):
    """The run's one finding, and what was noted of it."""
    (finding,) = smhook.check(out_dir).findings
    assert finding.rule == "loss_spike", finding
    notes = smhook.create_trial(out_dir).notes("spike")
    own = [x for x in notes if (x.data["of"], x.worker) == (finding.global_step, finding.worker)]
    return finding, {key: value for note in own for key, value in note.data.items()}


def carriers(facts, key="row"):
    rows = facts["rows"]
    return sorted(each[key] for each in rows["worst"][: rows["carriers"]] if key in each)
