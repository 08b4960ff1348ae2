"""Fine-tunes distilgpt2 on the Python language reference, recording it with smhook.

    python examples/pytorch_distilgpt2.py runs/distilgpt2

The text comes with Python, in `pydoc_data`. The model is downloaded from Hugging Face.
"""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import smhook
import smhook_torch

MODEL = "distilbert/distilgpt2"
#: Stored whole. Every other tensor gets the statistics of the `health` collection.
WATCHED = "transformer.h.5.attn.c_proj.weight"


def load_model() -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(MODEL).train()


def load_text(length: int) -> torch.Tensor:
    """Rows of `length` tokens."""
    text = "\n\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    return torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)


def make_hook(out_dir: str, interval: int) -> smhook_torch.Hook:
    return smhook_torch.Hook(
        out_dir,
        include_regex=[WATCHED],
        save_config=smhook.SaveConfig(save_interval=interval),
    )


def fine_tune(model: torch.nn.Module, rows: torch.Tensor, steps: int) -> Iterator[float]:
    """An ordinary loop, which knows nothing of smhook. Yields each step's loss."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for _ in range(steps):
        batch = rows[torch.randint(len(rows), (2,))]
        optimizer.zero_grad()
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out_dir", nargs="?", default="runs/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    options = parser.parse_args()

    model = load_model()
    with make_hook(options.out_dir, interval=10) as hook:
        hook.register_module(model)
        for step, loss in enumerate(fine_tune(model, load_text(options.length), options.steps)):
            print(f"step {step}: loss {loss:.3f}")

    trial = smhook.create_trial(options.out_dir)
    gradient = trial.tensor(f"gradient/GPT2LMHeadModel_{WATCHED}")
    step = gradient.steps()[0]
    everything = trial.with_health()
    norm = everything.tensor("gradient_norm").value(step)
    print(f"{len(everything.tensor_names())} tensors were recorded")
    print(f"{gradient.name} at step {step} has shape {gradient.value(step).shape}")
    print(f"the gradient norm before clipping was {norm:.2f}")


if __name__ == "__main__":
    main()
