"""transformers' `Trainer` and models, and peft's adapters."""

import optuna
import peft
import transformers as hf
from hugging_face import SETTINGS, attach, small_llama, train, validated_every
from ledger import main, program
from tables import digits
from texts import MINILM, licences, passages, plain_passages, small_tokenizer, sources

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def fit(model, rows, collator=None, kind=hf.Trainer, **settings):
    """Holds out 64 rows, and validates on them five times."""
    arguments = hf.Seq2SeqTrainingArguments(
        **validated_every(settings["max_steps"] // 5) | settings
    )
    return train(kind(model, arguments, collator, rows[64:], rows[:64])).training


def next_words(tokenizer, texts, length):
    ids = tokenizer(texts, max_length=length, truncation=True).input_ids
    return [{"input_ids": each, "labels": each} for each in ids]


def classify_sources(adapt, **settings):
    tokenizer = hf.AutoTokenizer.from_pretrained(MINILM)
    rows = [{**tokenizer(row["text"]), "label": row["label"]} for row in sources(720)]
    model = hf.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=3)
    collator = hf.DataCollatorWithPadding(tokenizer)
    return fit(adapt(model), rows, collator, max_steps=60, warmup_steps=5, **settings)


def images():
    x, y, _, _ = digits(1, 8, 8).tensors()
    return [{"pixel_values": image, "label": label} for image, label in zip(x, y, strict=True)]


def small_vit(_trial=None):
    config = hf.ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **SMALL)
    return hf.ViTForImageClassification(config)


@program
def transformers_fine_tuning():
    """Pretrained MiniLM, fine-tuned to tell three texts apart."""
    classify_sources(lambda model: model, learning_rate=1e-4).assert_fell(to=0.7)


@program
def transformers_causal_lm():
    """GPT-2 from scratch, with gradient accumulation and checkpointing."""
    tokenizer = small_tokenizer()
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=len(tokenizer), n_positions=16, n_embd=32, n_layer=2, n_head=2)
    )
    rows = next_words(tokenizer, plain_passages(16, 1500), 16)
    settings = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    fit(model, rows, max_steps=150, learning_rate=5e-3, **settings).assert_fell(to=0.87)


@program
def transformers_masked_lm():
    """BERT from scratch, on masked words."""
    tokenizer = small_tokenizer()
    model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=len(tokenizer), **SMALL))
    rows = [tokenizer(text) for text in plain_passages(16, 1500)]
    collator = hf.DataCollatorForLanguageModeling(tokenizer)
    settings = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 64}
    fit(model, rows, collator, max_steps=150, learning_rate=3e-3, **settings).assert_fell(to=0.9)


@program
def transformers_seq2seq():
    """T5 learns to sort words, under `Seq2SeqTrainer` with Adafactor."""
    tokenizer = small_tokenizer()
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    ids = tokenizer(plain_passages(4, 4000)).input_ids
    rows = [{"input_ids": each, "labels": sorted(each)} for each in ids]
    settings = {"optim": "adafactor", "learning_rate": 1e-2, "per_device_train_batch_size": 32}
    model = hf.T5ForConditionalGeneration(config)
    fit(model, rows, kind=hf.Seq2SeqTrainer, max_steps=200, **settings).assert_fell(to=0.6)


@program
def transformers_experts():
    """Mixtral from scratch, with its routers' auxiliary loss."""
    tokenizer = small_tokenizer()
    experts = {"num_local_experts": 4, "num_key_value_heads": 2, "output_router_logits": True}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=len(tokenizer), **experts, **SMALL))
    rows = next_words(tokenizer, plain_passages(16, 1500), 16)
    fit(model, rows, max_steps=150, learning_rate=5e-3).assert_fell(to=0.87)


@program
def transformers_vit():
    """A ViT on digits, with label smoothing; the best checkpoint is loaded at the end."""
    best = {"save_strategy": "steps", "save_steps": 50, "load_best_model_at_end": True}
    settings = {"label_smoothing_factor": 0.1, "per_device_train_batch_size": 32, **best}
    fit(small_vit(), images(), max_steps=250, learning_rate=5e-3, **settings).assert_fell(to=0.5)


@program
def transformers_sweep():
    """Three trials of `hyperparameter_search`, with Optuna."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    rows = images()
    arguments = hf.TrainingArguments(
        max_steps=80, per_device_train_batch_size=32, **validated_every(20)
    )
    trainer = hf.Trainer(None, arguments, None, rows[64:], rows[:64], model_init=small_vit)
    attach(trainer)
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 3e-3, 6e-3)},
        n_trials=3,
        backend="optuna",
        sampler=optuna.samplers.RandomSampler(0),
        pruner=optuna.pruners.NopPruner(),
    )
    assert best.objective < 1.5, best


@program
def peft_lora_classifier():
    """LoRA on pretrained MiniLM, with a new head."""
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=16, lora_dropout=0.05)
    training = classify_sources(lambda x: peft.get_peft_model(x, config), learning_rate=2e-3)
    training.assert_fell(to=0.7)


@program
def peft_lora_gpt2():
    """LoRA on pretrained distilgpt2, which learns passages of licences in six epochs."""
    name = "distilbert/distilgpt2"
    rows = next_words(hf.AutoTokenizer.from_pretrained(name), passages(licences(), 8, 60), 8)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=32, fan_in_fan_out=True)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(name), config)
    settings = {"max_steps": 90, "per_device_train_batch_size": 4, "learning_rate": 2e-3}
    trainer = hf.Trainer(model, hf.TrainingArguments(**SETTINGS, **settings), None, rows)
    losses = train(trainer).training.losses
    assert sum(losses[-20:]) < 0.8 * sum(losses[:20]), losses


@program
def peft_after_pretraining():
    """A Llama is pretrained, then frozen and given DoRA adapters for words in order of rarity."""
    tokenizer = small_tokenizer()
    texts, model = plain_passages(16, 1500), small_llama(tokenizer)
    settings = {"max_steps": 300, "learning_rate": 1e-2, "per_device_train_batch_size": 16}
    training = fit(model, next_words(tokenizer, texts, 16), **settings)
    training.assert_fell(to=0.85)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", use_dora=True)
    rows = [{"input_ids": x, "labels": x} for x in map(sorted, tokenizer(texts).input_ids)]
    tuning = fit(peft.get_peft_model(model, config), rows, **settings)
    tuning.assert_fell(to=0.8)
    training.go_on_as(tuning)


if __name__ == "__main__":
    main()
