"""sentence-transformers' trainers and losses, on the first two layers of pretrained models."""

from datasets import Dataset
from hugging_face import train, validated_every
from ledger import main, program
from sentence_transformers import (
    CrossEncoder,
    CrossEncoderTrainer,
    CrossEncoderTrainingArguments,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses
from texts import MINILM, manual, passages, sources

SETTINGS = validated_every(15) | {"max_steps": 60, "learning_rate": 2e-4, "warmup_steps": 5}


def encoder(layers=2):
    model = SentenceTransformer(MINILM, config_kwargs={"num_hidden_layers": layers})
    model[0].auto_model.embeddings.requires_grad_(False)
    return model


def fit(model, columns, loss, **settings):
    sets = Dataset.from_dict(columns).train_test_split(32, seed=0)
    arguments = SentenceTransformerTrainingArguments(**SETTINGS | settings)
    trainer = SentenceTransformerTrainer(model, arguments, sets["train"], sets["test"], loss)
    return train(trainer).training


@program
def sentence_contrastive():
    """Contrastive learning with in-batch negatives and a gradient cache."""
    words = list(map(str.split, passages(manual(), 10, 1000)))
    halves = {
        "anchor": [" ".join(x[:6]) for x in words],
        "positive": [" ".join(x[4:]) for x in words],
    }
    model = encoder()
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=8)
    settings = {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 16}
    fit(model, halves, loss, **settings).assert_fell(to=0.9)


@program
def sentence_distillation():
    """One layer of MiniLM learns to give the embeddings of all six."""
    texts = passages(manual(), 8, 500)
    columns = {"text": texts, "label": encoder(6).encode(texts).tolist()}
    student = encoder(1)
    fit(student, columns, losses.MSELoss(student), learning_rate=5e-4).assert_fell(to=0.7)


@program
def sentence_cross_encoder():
    """A cross-encoder learns whether a passage is from the text that is named."""
    names = ["python", "license", "data"]
    rows = [
        {"name": name, "text": row["text"], "label": float(name == names[row["label"]])}
        for row in sources(300)
        for name in (names[row["label"]], names[row["label"] - 1 - len(row["text"]) % 2])
    ]
    sets = Dataset.from_list(rows).train_test_split(32, seed=0)
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    model.model.base_model.embeddings.requires_grad_(False)
    arguments = CrossEncoderTrainingArguments(**SETTINGS | {"learning_rate": 5e-5})
    trainer = CrossEncoderTrainer(model, arguments, sets["train"], sets["test"])
    train(trainer).training.assert_fell(to=0.4)


if __name__ == "__main__":
    main()
