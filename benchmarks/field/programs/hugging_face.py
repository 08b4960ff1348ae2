"""What the programs built on transformers' `Trainer` share."""

from collections import defaultdict

import transformers
from ledger import Training

SETTINGS = {
    "output_dir": "checkpoints",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "per_device_eval_batch_size": 32,
}


def validated_every(steps):
    return SETTINGS | {"eval_strategy": "steps", "eval_steps": steps}


class Account(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.training, self.log = Training(), defaultdict(list)

    def on_log(self, args, state, control, logs, **_):
        for key, value in logs.items():
            self.log[key].append(value)
        if "loss" in logs:
            self.training.step(logs["loss"])
        if "eval_loss" in logs:
            self.training.validated(logs["eval_loss"])

    def on_train_end(self, args, state, control, model, **_):
        self.training.finish(model)


def attach(trainer):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(account := Account())
    return account


def train(trainer):
    account = attach(trainer)
    trainer.train()
    return account


def small_llama(tokenizer, kind=transformers.AutoModelForCausalLM, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2} | changes
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_attention_heads=2, bos_token_id=None, **ids, **sizes
    )
    return kind.from_config(config)
