"""Text that ships with Python and its packages."""

import random
import re
from collections import Counter
from importlib import metadata, resources
from pydoc_data.topics import topics

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def manual():
    """The words of Python's language reference."""
    return _words(" ".join(topics.values()))


def licences():
    files = [x for x in metadata.files("numpy") if x.name.startswith(("LICENSE", "COPYING"))]
    return _words(" ".join(each.read_text("utf-8") for each in sorted(files)))


def data_sheets():
    files = sorted(resources.files("sklearn.datasets.descr").iterdir(), key=str)
    return _words(" ".join(x.read_text("utf-8") for x in files if x.name.endswith(".rst")))


def passages(words, length, count):
    """Distinct ones, shuffled."""
    cut = (" ".join(words[i : i + length]) for i in range(0, len(words) - length, length))
    return random.Random(0).sample(sorted(set(cut)), count)


def sources(count):
    """Passages of eight words, labelled with which of three texts they are from."""
    rows = [
        {"text": text, "label": label}
        for label, words in enumerate([manual(), licences(), data_sheets()])
        for text in passages(words, 8, count // 3)
    ]
    return random.Random(0).sample(rows, len(rows))


def small_tokenizer():
    """For models that start from nothing: a token for each of the manual's 300 commonest words."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "unk", "mask")}
    tokens = [*special.values(), *_common(manual())]
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(tokens)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def plain_passages(length, count):
    """Of the manual, without the words that `small_tokenizer` lacks."""
    common = set(_common(words := manual()))
    return passages([word for word in words if word in common], length, count)


def _common(words):
    return [word for word, _ in Counter(words).most_common(300)]


def _words(text):
    return re.findall(r"[a-z]{2,}", text.lower())
