"""A stock Trainer script: a small XLM-R classifier on made-up tokens of real lengths."""

import argparse

import torch
import transformers as hf
from lengths import draw

parser = argparse.ArgumentParser()
parser.add_argument("histogram")
parser.add_argument("steps", type=int)
parser.add_argument("--pad", default="1", help="a multiple, or 'max' for the data's longest")
parser.add_argument("--model", default="xlm-r", choices=["xlm-r", "gpt-2"])
options = parser.parse_args()

VOCABULARY, BATCH, PAD = 1000, 4, 1
hf.set_seed(0)
# Not a whole number of batches, as real data is not.
lengths = draw(options.histogram, options.steps * BATCH - 3)
data = [{"input_ids": torch.randint(3, VOCABULARY, (length,)).tolist()} for length in lengths]
multiple = max(lengths) if options.pad == "max" else int(options.pad)


def collate(rows):
    width = -(-max(len(row["input_ids"]) for row in rows) // multiple) * multiple
    tokens = torch.tensor([row["input_ids"] + [PAD] * (width - len(row["input_ids"])) for row in rows])
    labels = tokens[:, 0] % 2 if options.model == "xlm-r" else tokens.masked_fill(tokens == PAD, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != PAD).long(), "labels": labels}


if options.model == "xlm-r":
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.XLMRobertaConfig(vocab_size=VOCABULARY, max_position_embeddings=514, **sizes, **no_dropout)
    model = hf.XLMRobertaForSequenceClassification(config)
else:
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_embd=96, n_layer=3, n_head=3, **no_dropout)
    model = hf.GPT2LMHeadModel(config)

arguments = hf.TrainingArguments(
    "out",
    per_device_train_batch_size=BATCH,
    num_train_epochs=1,
    learning_rate=1e-4,
    logging_steps=50,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
hf.Trainer(model, arguments, collate, data).train()
