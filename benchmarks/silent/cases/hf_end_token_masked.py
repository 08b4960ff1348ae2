"""Fault: the pad token is the end token, so masking the padding hides every end from the loss.

Should say: the end token is in each input and is never a target, from step 0, so the model cannot
learn to stop.
Report: https://github.com/huggingface/blog/issues/1302
"""

import torch
from _data import FIXED, sentences
from _torch import loader
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
END, PERIOD = 0, 1
tokens = torch.tensor(sentences(3328, 16, 32, first=2))
places, lengths = torch.arange(16), torch.randint(9, 15, (len(tokens), 1))
tokens[places == lengths] = PERIOD
tokens[places > lengths] = END
attended = (places <= lengths + 1).long()
labels = tokens.masked_fill(attended == 0 if FIXED else tokens == END, -100)

config = GPT2Config(
    vocab_size=32,
    n_positions=16,
    n_embd=32,
    n_layer=1,
    n_head=2,
    bos_token_id=END,
    eos_token_id=END,
    pad_token_id=END,
)
model = GPT2LMHeadModel(config).train()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
train = loader(tokens[:3200], attended[:3200], labels[:3200], shuffle=True, batch_size=16)
for ids, mask, targets in train:
    model(input_ids=ids, attention_mask=mask, labels=targets).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    guesses = model.eval()(input_ids=tokens[3200:], attention_mask=attended[3200:]).logits.argmax(
        -1
    )
stops = (guesses[tokens[3200:] == PERIOD] == END).float().mean()
print(f"RESULT share of held-out sentences after which it stops {stops:.3f}")
