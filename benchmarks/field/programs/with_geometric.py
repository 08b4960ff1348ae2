"""PyTorch Geometric's models and losses, on networkx's graphs and a graph of digits."""

import networkx
import torch
from ledger import Training, main, program
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import kneighbors_graph
from tables import digits
from torch.nn import functional
from torch_geometric import nn, utils
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import RandomLinkSplit


def graph_of_digits():
    """500 images, each linked to the five most like it."""
    x, y = (each[:500] for each in digits().tensors()[:2])
    edges, _ = utils.from_scipy_sparse_matrix(kneighbors_graph(x, 5))
    return Data(x, utils.to_undirected(edges), y=y)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


class Variational(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.GCN(64, 32, 2, out_channels=16)

    def forward(self, x, edges):
        return self.network(x, edges).chunk(2, dim=1)


def assert_finds_links(model, held):
    with torch.no_grad():
        codes = model.eval().encode(held.x, held.edge_index)
    area, _ = model.test(codes, held.pos_edge_label_index, held.neg_edge_label_index)
    assert area > 0.9, area


@program
def geometric_gcn():
    """Node classification by a GCN on the whole graph, validated by `F.nll_loss`."""
    graph, training = graph_of_digits(), Training()
    model = nn.GCN(64, 16, 2, out_channels=10, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-3)

    def loss_of(nodes):
        scores = model(graph.x, graph.edge_index).log_softmax(1)
        return functional.nll_loss(scores[nodes], graph.y[nodes])

    for _ in range(100):
        model.train()
        training.step(descend(optimizer, loss_of(slice(350))))
        model.eval()
        with torch.no_grad():
            training.validated(loss_of(slice(350, None)))
    training.finish(model)
    training.assert_fell(to=0.3)


@program
def geometric_lazy_gin():
    """Graph classification by a GIN with lazy layers: which graphs of the atlas are planar."""
    graphs = []
    for each in networkx.graph_atlas_g()[53:]:
        degrees = functional.one_hot(torch.tensor([degree for _, degree in each.degree]), 7)
        edges = torch.tensor(list(each.to_directed().edges), dtype=torch.long).view(-1, 2).T
        graphs.append(Data(degrees.float(), edges, y=int(networkx.is_planar(each))))
    model = nn.Sequential(
        "x, edges, batch",
        [
            (nn.GIN(-1, 32, 2), "x, edges -> x"),
            (nn.global_mean_pool, "x, batch -> x"),
            nn.Linear(-1, 2),
        ],
    )
    optimizer, training = torch.optim.Adam(model.parameters(), 3e-3), Training()
    for _ in range(6):
        for batch in DataLoader(graphs, 32, shuffle=True, drop_last=True):
            loss = functional.cross_entropy(model(batch.x, batch.edge_index, batch.batch), batch.y)
            training.step(descend(optimizer, loss))
    training.finish(model)
    training.assert_fell(to=0.45)


@program
def geometric_vgae():
    """A variational graph autoencoder, called through `encode` and `recon_loss`."""
    graph, _, held = RandomLinkSplit(0, 0.1, True, split_labels=True)(graph_of_digits())
    model, training = nn.VGAE(Variational()), Training()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(120):
        codes = model.encode(graph.x, graph.edge_index)
        loss = model.recon_loss(codes, graph.pos_edge_label_index) + model.kl_loss() / len(codes)
        training.step(descend(optimizer, loss))
    training.finish(model)
    assert_finds_links(model, held)


@program
def geometric_argva():
    """An adversarially regularized autoencoder, whose critic goes first."""
    graph, _, held = RandomLinkSplit(0, 0.1, True, split_labels=True)(graph_of_digits())
    model, training = nn.ARGVA(Variational(), nn.MLP([8, 32, 1], norm=None)), Training()
    for_encoder = torch.optim.Adam(model.encoder.parameters(), 0.005)
    for_critic = torch.optim.Adam(model.discriminator.parameters(), 0.001)
    for _ in range(120):
        codes = model.encode(graph.x, graph.edge_index)
        critic = descend(for_critic, model.discriminator_loss(codes))
        loss = model.recon_loss(codes, graph.pos_edge_label_index) + model.reg_loss(codes)
        training.step(critic, descend(for_encoder, loss + model.kl_loss() / len(codes)))
    training.finish(model)
    assert_finds_links(model, held)


@program
def geometric_infomax():
    """Contrastive learning of nodes by Deep Graph Infomax."""
    graph, training = graph_of_digits(), Training()
    model = nn.DeepGraphInfomax(
        32,
        nn.GraphSAGE(64, 32, 2),
        summary=lambda codes, *_: codes.mean(0).sigmoid(),
        corruption=lambda x, edges: (x[torch.randperm(len(x))], edges),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(120):
        training.step(descend(optimizer, model.loss(*model(graph.x, graph.edge_index))))
    training.finish(model)
    training.assert_fell(to=0.5)
    with torch.no_grad():
        codes = model.encoder(graph.x, graph.edge_index)
    probe = LogisticRegression(max_iter=500).fit(codes[:350], graph.y[:350])
    assert probe.score(codes[350:], graph.y[350:]) > 0.7


@program
def geometric_transe():
    """TransE embeddings of who meets whom in Les Miserables, with a margin loss."""
    heads, tails = utils.from_networkx(networkx.les_miserables_graph()).edge_index
    model, training = nn.TransE(77, 1, 16), Training()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches = model.loader(heads, torch.zeros_like(heads), tails, batch_size=127, shuffle=True)
    for _ in range(60):
        for triples in batches:
            training.step(descend(optimizer, model.loss(*triples)))
    training.finish(model)
    training.assert_fell(to=0.5)


if __name__ == "__main__":
    main()
