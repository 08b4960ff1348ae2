"""Tables, graphs, recommendation and a differential equation in PyTorch."""

import copy
import tempfile

import torch
import torch.nn.functional as F
from sklearn import datasets, metrics, model_selection
from torch import nn, optim

from benchmarks.sound.data import learnt, split
from benchmarks.sound.nets import batches, error_rate, mlp, predict, tensors, update


def linear_regression_by_hand():
    """Full-batch gradient descent on a linear model, written without an optimizer."""
    x, y, x_val, y_val = tensors(split(*datasets.load_diabetes(return_X_y=True), standardize=True))
    model = nn.Linear(10, 1)
    for _ in range(400):
        model.zero_grad()
        F.mse_loss(model(x).squeeze(1), y).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
    assert learnt(F.mse_loss(predict(model, x_val).squeeze(1), y_val), y_val.var())


def mlp_with_early_stopping():
    """A diagnosis from measurements; stops on patience and loads the best checkpoint."""
    x, y, x_val, y_val = tensors(split(*datasets.load_breast_cancer(return_X_y=True), True))
    model = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Dropout(0.3), mlp(32, 16, 2))
    optimizer, history = optim.Adam(model.parameters(), weight_decay=1e-4), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(50):
            for rows, labels in batches(x, y, size=16):
                update(optimizer, F.cross_entropy(model(rows), labels))
            history.append(F.cross_entropy(predict(model, x_val), y_val).item())
            if history[-1] == min(history):
                torch.save(model.state_dict(), f"{folder}/best.pt")
            elif min(history) not in history[-5:]:
                break
        model.load_state_dict(torch.load(f"{folder}/best.pt"))
    assert learnt(error_rate(predict(model, x_val), y_val), 0.15)


def entity_embeddings():
    """Sales from a shop's embedding and numbers; the rate falls when validation levels off."""

    def loss_on(shops, numbers, sales):
        features = torch.cat([model.shop(shops), model.norm(numbers)], 1)
        return F.huber_loss(model.head(features).squeeze(1), sales)

    x, y = (torch.tensor(a).float() for a in datasets.make_friedman1(4000, noise=1))
    shops = torch.randint(40, (4000,))
    columns = shops, x, (y - 14) / 5 + torch.randn(40)[shops] / 2
    parts = {"shop": nn.Embedding(40, 6), "norm": nn.BatchNorm1d(10), "head": mlp(16, 64, 32, 1)}
    model = nn.ModuleDict(parts)
    optimizer = optim.AdamW(model.parameters(), 5e-3)
    schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
    for _ in range(30):
        model.train()
        for batch in batches(*(column[800:] for column in columns), size=128):
            update(optimizer, loss_on(*batch))
        model.eval()
        with torch.no_grad():
            schedule.step(error := loss_on(*(column[:800] for column in columns)))
    assert learnt(error, 0.15)


def rare_class_in_folds():
    """A new model for each of three folds, with a weighted loss; keeps each fold's best AUC."""
    table = datasets.make_classification(4000, n_informative=8, weights=[0.9])
    x, y, x_test, y_test = tensors(split(*table, standardize=True))
    scores = 0
    for train, val in model_selection.StratifiedKFold(3, shuffle=True).split(x, y):
        hidden = [nn.Linear(20, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2)]
        model = nn.Sequential(*hidden, nn.Linear(64, 1), nn.Flatten(0))
        criterion = nn.BCEWithLogitsLoss(pos_weight=1 / y[train].float().mean() - 1)
        optimizer, best_auc = optim.Adam(model.parameters(), 3e-3), 0
        for _ in range(10):
            for rows, labels in batches(x[train], y[train].float(), drop_last=True):
                update(optimizer, criterion(model(rows), labels))
            if (auc := metrics.roc_auc_score(y[val], predict(model, x[val]))) > best_auc:
                best_auc, best = auc, copy.deepcopy(model)
        scores += predict(best, x_test).sigmoid() / 3
    assert learnt(1 - metrics.roc_auc_score(y_test, scores), 0.25)


def graph_convolution():
    """A two-layer GCN labels a graph's communities from a part of its nodes."""

    def logits():
        hidden = (graph @ layers[0](F.dropout(x, 0.5, layers.training))).relu()
        return graph @ layers[1](F.dropout(hidden, 0.5, layers.training))

    y = torch.randint(4, (800,))
    x = torch.randn(4, 32)[y] / 4 + torch.randn(800, 32)
    edges = (torch.rand(800, 800) < torch.where(y[:, None] == y, 0.02, 0.003)).triu(1)
    graph = (edges | edges.T) + torch.eye(800)
    graph = (graph / (graph.sum(0) * graph.sum(1, keepdim=True)).sqrt()).to_sparse()
    layers = nn.ModuleList([nn.Linear(32, 16), nn.Linear(16, 4)])
    optimizer = optim.Adam(layers.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(300):
        layers.train()
        update(optimizer, F.cross_entropy(logits()[:300], y[:300]))
        layers.eval()
        with torch.no_grad():
            error = error_rate(logits()[300:], y[300:])
    assert learnt(error, 0.3)


def matrix_factorization():
    """Ratings as the mean plus the product of a user's and an item's factors."""

    def loss_on(pairs, ratings):
        products = users(pairs // 150) * items(pairs % 150)
        return F.mse_loss(products.sum(1) + y.mean(), ratings)

    table = 3 + torch.randn(200, 3) @ torch.randn(3, 150) / 2 + 0.4 * torch.randn(200, 150)
    rated = torch.randperm(table.numel())[:15000]
    x, y, x_val, y_val = tensors(
        split(rated.numpy(), table.take(rated).round().clamp(1, 5).numpy())
    )
    users, items = (nn.Embedding.from_pretrained(torch.randn(n, 8) / 10, False) for n in (200, 150))
    optimizer = optim.Adam([users.weight, items.weight], 0.01, weight_decay=1e-4)
    for _ in range(10):
        for batch in batches(x, y, size=256):
            update(optimizer, loss_on(*batch))
        with torch.no_grad():
            error = loss_on(x_val, y_val).item()
    assert learnt(error, 0.7 * y_val.var())


def two_tower_retrieval():
    """User and item towers with in-batch negatives and a temperature."""

    def similarities(users, items):
        return F.normalize(towers[0](users)) @ F.normalize(towers[1](items)).T / 0.1

    tastes = torch.randn(6100, 8)
    users, items = (tastes @ torch.randn(8, n) / 3 + torch.randn(6100, n) / 2 for n in (24, 16))
    towers = nn.ModuleList([mlp(24, 64, 16), mlp(16, 64, 16)])
    optimizer = optim.Adagrad(towers.parameters(), 0.02)
    for _ in range(8):
        for batch in batches(users[100:], items[100:], size=100):
            update(optimizer, F.cross_entropy(similarities(*batch), torch.arange(100)))
    towers.eval()
    with torch.no_grad():
        assert learnt(error_rate(similarities(users[:100], items[:100]), torch.arange(100)), 0.7)


def physics_informed_net():
    """Solves u'' = -pi^2 sin(pi t), with u = 0 at both ends, from the equation's residual."""
    model, ends = mlp(1, 32, 32, 1, act=nn.Tanh), torch.tensor([[-1.0], [1.0]])
    optimizer = optim.Adam(model.parameters(), 2e-3)
    for _ in range(1200):
        t = (2 * torch.rand(64, 1) - 1).requires_grad_()
        (slope,) = torch.autograd.grad(model(t).sum(), t, create_graph=True)
        (curve,) = torch.autograd.grad(slope.sum(), t, create_graph=True)
        residual = curve + torch.pi**2 * torch.sin(torch.pi * t)
        update(optimizer, residual.square().mean() + 10 * model(ends).square().mean())
    t = torch.linspace(-1, 1, 100)[:, None]
    assert learnt(F.mse_loss(predict(model, t), torch.sin(torch.pi * t)), 0.05)
