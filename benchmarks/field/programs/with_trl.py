"""trl's trainers, on small Llamas."""

import copy

import numpy as np
import transformers
import trl
from datasets import Dataset
from hugging_face import SETTINGS, small_llama, train, validated_every
from ledger import main, program
from texts import plain_passages, small_tokenizer

TOKENIZER = small_tokenizer()


def fit(kind, config, model, rows, **more):
    """Holds out 32 rows, which are one batch."""
    sets = {"train_dataset": rows[32:], "eval_dataset": rows[:32]}
    sets = {name: Dataset.from_list(each) for name, each in sets.items()}
    return train(kind(model=model, args=config, processing_class=TOKENIZER, **sets, **more))


def preferences():
    """How a passage goes on is preferred to some words that are rarely used."""
    rare = TOKENIZER.convert_ids_to_tokens(range(150, len(TOKENIZER)))
    return [
        {
            "prompt": " ".join(words[:4]),
            "chosen": " " + " ".join(words[4:]),
            "rejected": " " + " ".join(np.random.choice(rare, 4)),
        }
        for words in map(str.split, plain_passages(8, 1000))
    ]


def prompts():
    return [{"prompt": text} for text in plain_passages(4, 500)]


@program
def trl_sft():
    """Supervised fine-tuning on completions, with noisy embeddings."""
    rows = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in preferences()]
    config = trl.SFTConfig(
        max_steps=150, learning_rate=5e-3, neftune_noise_alpha=0.1, **validated_every(30)
    )
    fit(trl.SFTTrainer, config, small_llama(TOKENIZER), rows).training.assert_fell(to=0.8)


@program
def trl_dpo():
    """Preference tuning by DPO, beside a frozen reference."""
    model = small_llama(TOKENIZER)
    config = trl.DPOConfig(max_steps=100, learning_rate=2e-3, **validated_every(20))
    account = fit(trl.DPOTrainer, config, model, preferences(), ref_model=copy.deepcopy(model))
    account.training.assert_fell(to=0.7)


@program
def trl_kto():
    """Preference tuning by KTO, on unpaired examples."""
    model = small_llama(TOKENIZER)
    rows = [
        {"prompt": row["prompt"], "completion": row[key], "label": key == "chosen"}
        for row in preferences()[:500]
        for key in ("chosen", "rejected")
    ]
    settings = validated_every(20) | {"per_device_eval_batch_size": 8}
    config = trl.KTOConfig(max_steps=100, learning_rate=3e-3, **settings)
    account = fit(trl.KTOTrainer, config, model, rows, ref_model=copy.deepcopy(model))
    account.training.assert_fell(to=0.85)


@program
def trl_reward_model():
    """A reward model, learnt from pairs."""
    model = small_llama(TOKENIZER, transformers.AutoModelForSequenceClassification, num_labels=1)
    config = trl.RewardConfig(max_steps=100, learning_rate=1e-3, **validated_every(20))
    fit(trl.RewardTrainer, config, model, preferences()).training.assert_fell(to=0.5)


@program
def trl_grpo():
    """Reinforcement learning by GRPO, which rewards short words."""

    def brevity(completions, **_):
        return [sum(len(word) <= 3 for word in text.split()) / 4 for text in completions]

    sampling = {"max_completion_length": 4, "per_device_train_batch_size": 16}
    config = trl.GRPOConfig(max_steps=80, learning_rate=5e-3, **sampling, **SETTINGS)
    account = fit(trl.GRPOTrainer, config, small_llama(TOKENIZER), prompts(), reward_funcs=brevity)
    rewards = account.log["reward"]
    assert np.mean(rewards[-10:]) > np.mean(rewards[:10]) + 0.3, rewards


if __name__ == "__main__":
    main()
