"""Text and time series in PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import nn, optim

from benchmarks.sound import data, nets
from benchmarks.sound.data import learnt
from benchmarks.sound.nets import batches, error_rate, predict, tensors, update


def gpt_with_accumulation():
    """A character GPT on random windows: accumulation, clipping, warm-up and cosine decay."""

    def loss_on(text, rows):
        x = text[torch.randint(len(text) - 24, (rows, 1)) + torch.arange(25)]
        return F.cross_entropy(model(x[:, :-1], mask).flatten(0, 1), x[:, 1:].flatten())

    val, train = torch.tensor(data.prose()).tensor_split([20000])
    model = nets.Transformer(nn.Embedding(27, 32), 24, 27)
    nn.init.normal_(model.embed.weight, std=0.02)
    mask = nn.Transformer.generate_square_subsequent_mask(24)
    optimizer = optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(1, 401):
        decay = 0.55 + 0.45 * math.cos(math.pi * step / 400)
        optimizer.param_groups[0]["lr"] = 5e-3 * min(step / 40, decay)
        for _ in range(2):
            (loss_on(train, 8) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        if step % 50 == 0:
            model.eval()
            with torch.no_grad():
                error = sum(loss_on(val, 16).item() for _ in range(10)) / 10
            model.train()
    assert learnt(error, 2.6)


def lstm_language_model():
    """Truncated backpropagation through time, with a carried state and clipped plain SGD."""
    val, train = torch.tensor(data.prose()[:110000]).tensor_split([10000])
    val, train = val.view(20, -1).T, train.view(20, -1).T
    model = nets.Recurrent(nn.Embedding(27, 24), nn.LSTM(24, 48, 2, dropout=0.1), 27)
    optimizer = optim.SGD(model.parameters(), 5.0)
    for _ in range(3):
        state = None
        for start in range(0, len(train) - 1, 25):
            chunk = train[start : start + 26]
            logits, state = model(chunk[:-1], state)
            state = tuple(part.detach() for part in state)
            model.zero_grad()
            F.cross_entropy(logits.flatten(0, 1), chunk[1:].flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
        error = F.cross_entropy(predict(model, val[:-1])[0].flatten(0, 1), val[1:].flatten())
    assert learnt(error, 2.5)


def bag_of_embeddings():
    """Averaged word vectors with sparse gradients tell which module a line comes from."""
    x, y, x_val, y_val = tensors(data.source_lines())
    bag = nn.EmbeddingBag(int(max(x.max(), x_val.max())) + 1, 32, sparse=True, padding_idx=0)
    nn.init.uniform_(bag.weight[1:], -0.1, 0.1)
    model = nn.Sequential(bag, nn.Linear(32, 4))
    optimizer = optim.SGD(model.parameters(), 2.0)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for _ in range(5):
        for lines, labels in batches(x, y, size=32):
            update(optimizer, F.cross_entropy(model(lines), labels))
        schedule.step()
        error = error_rate(predict(model, x_val), y_val)
    assert learnt(error, 0.35)


def bilstm_tagger():
    """A bidirectional LSTM tags the letters that begin a word in text without spaces."""
    text = torch.tensor(data.prose())
    letters, tags = text[1:][text[1:] > 0], (text[:-1] == 0)[text[1:] > 0].long()
    (x_val, x), (y_val, y) = (a.unfold(0, 24, 24).tensor_split([500]) for a in (letters, tags))
    core = nn.LSTM(24, 32, batch_first=True, bidirectional=True)
    model = nets.Recurrent(nn.Sequential(nn.Embedding(27, 24), nn.Dropout(0.1)), core, 2)
    optimizer, criterion = optim.Adam(model.parameters(), 5e-3), nn.CrossEntropyLoss()
    for _ in range(3):
        for lines, labels in batches(x, y, size=32):
            update(optimizer, criterion(model(lines)[0].mT, labels))
        logits = predict(model, x_val)[0]
        print("validation loss", criterion(logits.mT, y_val).item())
    assert learnt(error_rate(logits, y_val), 0.7 * y_val.float().mean())


def encoder_decoder_sorts():
    """Two GRUs with teacher forcing sort padded sequences; 1 starts and 0 pads."""

    def logits_of(source, target):
        packed = nn.utils.rnn.pack_padded_sequence(embed(source), (source > 0).sum(1), True, False)
        return decoder(F.pad(target[:, :-1], [1, 0], value=1), encoder(packed)[1])[0]

    x = torch.randint(2, 22, (6500, 8)) * (torch.arange(8) < torch.randint(4, 9, (6500, 1)))
    y = x.sort(descending=True).values
    embed, encoder = nn.Embedding(22, 24, padding_idx=0), nn.GRU(24, 48)
    decoder = nets.Recurrent(nn.Embedding(22, 24), nn.GRU(24, 48, batch_first=True), 22)
    optimizers = [optim.Adam(part.parameters(), 3e-3) for part in (embed, encoder, decoder)]
    for _ in range(5):
        for source, target in batches(x[500:], y[500:]):
            F.cross_entropy(logits_of(source, target).mT, target, ignore_index=0).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    nn.ModuleList([embed, encoder, decoder]).eval()
    with torch.no_grad():
        logits, is_real = logits_of(x[:500], y[:500]), y[:500] > 0
    assert learnt(error_rate(logits[is_real], y[:500][is_real]), 0.4)


def masked_language_model():
    """An encoder restores masked letters, with linear warm-up and decay; 27 is the mask."""

    def corrupt(x):
        hidden = torch.rand(x.shape) < 0.15
        return x.masked_fill(hidden, 27), x.masked_fill(~hidden, -100)

    val, train = torch.tensor(data.prose()).unfold(0, 12, 12).tensor_split([2000])
    model, (x_val, y_val) = nets.Transformer(nn.Embedding(28, 32), 12, 27), corrupt(val)
    nn.init.normal_(model.embed.weight, std=0.02)
    optimizer = optim.AdamW(model.parameters(), 3e-3)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(i / 80, (800 - i) / 720))
    for step in range(1, 801):
        x, y = corrupt(train[torch.randint(len(train), (32,))])
        update(optimizer, F.cross_entropy(model(x).mT, y))
        schedule.step()
        if step % 200 == 0:
            error = F.cross_entropy(predict(model, x_val).mT, y_val)
    assert learnt(error, torch.special.entr(val.flatten().bincount() / val.numel()).sum())


def lstm_forecaster():
    """An LSTM forecasts the next hour, and is validated in batches after each epoch."""
    x, y, x_val, y_val = tensors(data.seasonal_windows())
    model = nets.Recurrent(nn.Identity(), nn.LSTM(1, 32, batch_first=True), 1)
    optimizer, criterion = optim.Adam(model.parameters(), 3e-3), nn.MSELoss()
    for _ in range(12):
        model.train()
        for past, future in batches(x, y, size=32):
            update(optimizer, criterion(model(past)[0][:, -1], future))
        model.eval()
        error = 0
        with torch.inference_mode():
            for past, future in batches(x_val, y_val, shuffle=False):
                error += criterion(model(past)[0][:, -1], future).item() * len(past) / len(x_val)
    assert learnt(error, criterion(x_val[:, -1], y_val))


def signal_cnn_in_bfloat16():
    """A one-dimensional convolutional net tells four frequencies apart under autocast."""
    y = torch.randint(4, (4000,))
    x = torch.sin((y[:, None, None] + 2) * torch.arange(32) / 5 + 6.3 * torch.rand(4000, 1, 1))
    x += torch.randn_like(x)
    first = [nn.Conv1d(1, 8, 7, 2, bias=False), nn.BatchNorm1d(8), nn.SiLU()]
    model = nn.Sequential(*first, nn.Conv1d(8, 16, 5, 2), nn.SiLU(), nn.Flatten(), nn.Linear(80, 4))
    optimizer = optim.AdamW(model.parameters(), 3e-3)
    for _ in range(6):
        for signals, labels in batches(x[800:], y[800:], size=32):
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(signals), labels)
            update(optimizer, loss)
        print("validation loss", F.cross_entropy(predict(model, x[:800]), y[:800]).item())
    assert learnt(error_rate(predict(model, x[:800]), y[:800]), 0.3)
