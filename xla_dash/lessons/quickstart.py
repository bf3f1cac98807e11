"""A small transformer learns the topics of made-up sentences of realistic lengths.

Each batch is padded to its longest sentence, as is usual on a GPU. XLA compiles each new length.
"""

from __future__ import annotations

import argparse

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import nn

import xla_dash

VOCABULARY, TOPICS, WIDTH, LONGEST = 400, 4, 64, 64
PAD = 0


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH, padding_idx=PAD)
        self.positions = nn.Embedding(LONGEST, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, TOPICS)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        hidden = self.words(input_ids) + 0.1 * self.positions(places)
        hidden = self.encoder(hidden, src_key_padding_mask=attention_mask == 0)
        weights = attention_mask.unsqueeze(-1)
        logits: torch.Tensor = self.head((hidden * weights).sum(1) / weights.sum(1))
        return logits


def make_sentences(count: int) -> list[tuple[torch.Tensor, int]]:
    """Lengths are log-normal, like those of web sentences. Each topic favours words of its own."""
    lengths = torch.empty(count).log_normal_(2.55, 0.55).clamp(3, LONGEST).long()
    own_words = (VOCABULARY - 1) // TOPICS
    sentences = []
    for length in lengths.tolist():
        topic = int(torch.randint(TOPICS, ()))
        on_topic = 1 + topic * own_words + torch.randint(own_words // 4, (length,))
        sentences.append(
            (torch.where(torch.rand(length) < 0.4, on_topic, torch.randint(1, VOCABULARY, (length,))), topic)
        )
    return sentences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=60, help="how many steps to train")
    parser.add_argument("--batch-size", type=int, default=16, help="sentences a step, over all replicas")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = torch_xla.device()
    model = Classifier().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    sentences = make_sentences(options.updates * options.batch_size)
    xla_dash.log(total_steps=options.updates)

    for step in range(options.updates):
        batch = sentences[step * options.batch_size : (step + 1) * options.batch_size]
        tokens, topics = zip(*batch[xr.global_ordinal() :: xr.world_size()], strict=True)
        input_ids = nn.utils.rnn.pad_sequence(list(tokens), batch_first=True, padding_value=PAD)
        mask = (input_ids != PAD).long()
        logits = model(input_ids=input_ids.to(device), attention_mask=mask.to(device))
        loss = nn.functional.cross_entropy(logits, torch.tensor(topics).to(device))
        loss.backward()
        xm.optimizer_step(optimizer)
        optimizer.zero_grad()
        torch_xla.sync()
        if (step + 1) % 10 == 0:
            xm.master_print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
