"""A plain torch-xla loop over a DataLoader of sentences."""

import argparse

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from common import VOCABULARY, report, sentences
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="masked", choices=["masked", "unmasked", "batchnorm", "tagger"])
parser.add_argument("--batch", type=int, default=8, help="over all replicas")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--launch", default="launch", choices=["launch", "spawn"])
options = parser.parse_args()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 16, padding_idx=0)
        self.mix = nn.Linear(16, 16)
        self.norm = nn.BatchNorm1d(16) if options.model == "batchnorm" else nn.Identity()
        self.head = nn.Linear(16, 2)

    def forward(self, tokens):
        hidden = self.norm(self.mix(self.words(tokens)).transpose(1, 2)).transpose(1, 2).tanh()
        if options.model == "tagger":
            return self.head(hidden)
        if options.model == "unmasked":
            return self.head(hidden.mean(1))
        mask = (tokens != 0).unsqueeze(-1)
        return self.head((hidden * mask).sum(1) / mask.sum(1))


def collate(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.stack([row[0] % 2 for row in rows])


def main(index):
    torch.manual_seed(0)
    device = torch_xla.device()
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = sentences(96, longest=60)
    sampler = torch.utils.data.DistributedSampler(data, xr.world_size(), xr.global_ordinal(), shuffle=False)
    size = options.batch // xr.world_size()
    loader = torch.utils.data.DataLoader(data, size, sampler=sampler, collate_fn=collate)
    losses = []
    for number, (tokens, labels) in enumerate(pl.MpDeviceLoader(loader, device), start=1):
        logits = model(tokens)
        loss = nn.functional.cross_entropy(logits.mean(1) if logits.dim() == 3 else logits, labels)
        loss = loss / options.accumulate
        loss.backward()
        xm.add_step_closure(lambda value: losses.append(value.item()), (loss,))
        if number % options.accumulate == 0:
            xm.optimizer_step(optimizer)
            optimizer.zero_grad()
    report(model, losses=losses, index=index)


if __name__ == "__main__":
    print("before the launch")
    if options.launch == "launch":
        torch_xla.launch(main, debug_single_process=True)
    else:
        xmp.spawn(main, nprocs=1)
    print("after the launch")
