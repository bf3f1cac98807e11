"""A stock Accelerate loop."""

import argparse

import torch
import transformers as hf
from accelerate import Accelerator
from common import VOCABULARY, report, sentences

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--precision", default="no")
parser.add_argument("--save", action="store_true")
options = parser.parse_args()


def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = torch.stack([row[0] % 2 for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


accelerator = Accelerator(mixed_precision=options.precision)
hf.set_seed(0)
config = hf.DistilBertConfig(
    vocab_size=VOCABULARY,
    dim=16,
    n_layers=1,
    n_heads=2,
    hidden_dim=32,
    dropout=0,
    attention_dropout=0,
    seq_classif_dropout=0,
)
model = hf.DistilBertForSequenceClassification(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
loader = torch.utils.data.DataLoader(sentences(48), options.batch, collate_fn=collate)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
model.train()
for batch in loader:
    outputs = model(**batch)
    accelerator.backward(outputs.loss)
    optimizer.step()
    optimizer.zero_grad()
    if options.save:
        accelerator.save_state("state")
report(model)
