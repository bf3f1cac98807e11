"""A stock Trainer script with tiny models. Other arguments are TrainingArguments."""

import argparse

import numpy as np
import torch
import transformers as hf
from common import VOCABULARY, report, sentences

parser = argparse.ArgumentParser()
parser.add_argument("task")
parser.add_argument("--evaluate", action="store_true")
parser.add_argument("--unseeded", action="store_true")
parser.add_argument("--rows", type=int, default=44)
options, rest = parser.parse_known_args()
task = options.task
defaults = "--output_dir out --per_device_train_batch_size 8 --num_train_epochs 1 --learning_rate 0.003"
defaults += " --report_to none --disable_tqdm true --save_strategy no --dataloader_pin_memory false"
[args] = hf.HfArgumentParser(hf.Seq2SeqTrainingArguments).parse_args_into_dataclasses(defaults.split() + rest)

if not options.unseeded:
    hf.set_seed(0)
bert = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 40,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
if task in ("classify", "regress"):
    model = hf.BertForSequenceClassification(hf.BertConfig(num_labels=2 if task == "classify" else 1, **bert))
elif task == "tag":
    model = hf.RobertaForTokenClassification(hf.RobertaConfig(num_labels=3, pad_token_id=0, **bert))
elif task == "mask":
    model = hf.BertForMaskedLM(hf.BertConfig(**bert))
elif task in ("causal", "causal-left"):
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, **no_dropout)
    model = hf.GPT2LMHeadModel(config)
else:
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    )


def pad(rows, value):
    side = "left" if task == "causal-left" else "right"
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)


def collate(rows):
    rows = [row["input_ids"] for row in rows]
    batch = {"input_ids": pad(rows, 0), "attention_mask": pad([torch.ones_like(row) for row in rows], 0)}
    if task in ("classify", "regress"):
        labels = torch.stack([row[0] % 2 for row in rows])
        return {**batch, "labels": labels.float() if task == "regress" else labels}
    if task == "translate":
        labels = pad([row[: 1 + int(row[0]) % len(row)].flip(0) for row in rows], -100)
        return {**batch, "labels": labels, "decoder_input_ids": model._shift_right(labels)}
    label = {"tag": lambda row: row % 3, "mask": lambda row: torch.where(row % 3 == 0, row, -100)}
    return {**batch, "labels": pad([label.get(task, lambda row: row)(row) for row in rows], -100)}


seen = {}


def measure(result):
    logits = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions
    seen.update(shape=logits.shape, total=float(np.abs(logits).sum()), labels=int(result.label_ids.sum()))
    return {"spread": float(logits.std())}


trainer = (hf.Seq2SeqTrainer if task == "translate" else hf.Trainer)(
    model=model,
    args=args,
    data_collator=collate,
    train_dataset=[{"input_ids": row} for row in sentences(options.rows)],
    eval_dataset=[{"input_ids": row} for row in sentences(20, seed=1)],
    compute_metrics=measure,
)
result = trainer.train()
metrics = trainer.evaluate() if options.evaluate else {}
report(model, train_loss=result.training_loss, eval_loss=metrics.get("eval_loss"), predictions=seen)
