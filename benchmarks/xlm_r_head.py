"""Loads XLM-R, moves it to the device and trains its head, so the device holds little but its weights."""

import argparse
import multiprocessing

import torch
import torch_xla.core.xla_model as xm
import transformers as hf


def train(path: str, barrier=None) -> None:
    model = hf.AutoModelForSequenceClassification.from_pretrained(path)
    model.roberta.requires_grad_(False)
    model.to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        tokens = torch.randint(3, 1000, (2, 16))
        model(input_ids=tokens.to("xla"), labels=(tokens[:, 0] % 2).to("xla")).loss.backward()
        xm.optimizer_step(optimizer, barrier=True)
        optimizer.zero_grad()
        if barrier:  # Stands for the all-reduce, which plain CPU processes do not have.
            barrier.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--spawn", type=int, help="start this many processes, as torch_xla.launch does")
    options = parser.parse_args()
    if options.spawn is None or options.spawn == 1:
        train(options.model)
    else:
        context = multiprocessing.get_context("spawn")
        together = context.Barrier(options.spawn)
        processes = [
            context.Process(target=train, args=(options.model, together)) for _ in range(options.spawn)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0
