"""A --user-dir that prints the sentences of each update, and how often the host has read the device."""

import os

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from fairseq.trainer import Trainer

train_step = Trainer.train_step


def counts():
    xm.wait_device_ops()
    return met.counter_value("ExecuteComputation") or 0, met.counter_value("aten::_local_scalar_dense") or 0


def reporting(trainer, samples, *args, **kwargs):
    sentences = [sample["id"].tolist() for sample in samples if sample]
    before = counts()
    result = train_step(trainer, samples, *args, **kwargs)
    executions, reads = (now - then for now, then in zip(counts(), before, strict=True))
    os.write(1, f"\nUPDATE {[sentences, executions, reads]}\n".encode())
    return result


Trainer.train_step = reporting
