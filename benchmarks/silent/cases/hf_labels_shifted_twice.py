"""Fault: the data set shifts the labels, and the model shifts them again.

Should say: the loss's target at each place is the token after next, from step 0.
Report: https://github.com/huggingface/transformers/pull/44642
"""

import tempfile

import torch
from _data import FIXED, sentences
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
tokens = torch.tensor(sentences(3328, 17, 32))
rows = [{"input_ids": row[:-1], "labels": row[:-1] if FIXED else row[1:]} for row in tokens[:3200]]
config = LlamaConfig(
    vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
)
model = LlamaForCausalLM(config)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=16,
        learning_rate=5e-3,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, arguments, train_dataset=rows).train()
with torch.no_grad():
    guesses = model.eval()(input_ids=tokens[3200:, :-1]).logits.argmax(-1)
print(f"RESULT held-out next-token accuracy {(guesses == tokens[3200:, 1:]).float().mean():.3f}")
