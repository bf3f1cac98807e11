import json
import random
import shlex
from pathlib import Path

import numpy as np
from helpers import WORKLOADS

import xla_dash

PAIRS = 48
COMMON = (
    f"--user-dir {WORKLOADS / 'fairseq_plugin'} --optimizer adam --adam-betas '(0.9, 0.98)' --adam-eps 1e-6"
    " --lr 0.002 --clip-norm 1 --dropout 0 --attention-dropout 0 --num-workers 0 --log-format json"
)
ENCODER = "--encoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 32 --encoder-attention-heads 2"
DECODER = ENCODER.replace("encoder", "decoder")
TRANSFORMER = f"--arch transformer {ENCODER} {DECODER} --share-all-embeddings"
SENTENCES = "--sample-break-mode eos --tokens-per-sample 48"
TASKS = {
    "translation": f"pairs {TRANSFORMER} -s de -t en"
    " --criterion label_smoothed_cross_entropy --label-smoothing 0.1",
    "translation_multi_simple_epoch": f"pairs {TRANSFORMER}"
    " --lang-pairs de-en,en-de --encoder-langtok src --decoder-langtok",
    "masked_lm": f"text --arch roberta {ENCODER} --criterion masked_lm {SENTENCES}",
    "sentence_prediction": f"labelled --arch roberta {ENCODER}"
    " --criterion sentence_prediction --num-classes 2 --max-positions 48 --init-token 0",
    "language_modeling": f"text --arch transformer_lm {DECODER} {SENTENCES}",
}


def make_data(root):
    """Made-up sentences, binarized by fairseq-preprocess under xla_dash."""
    rng = random.Random(0)
    for split, count in (("train", PAIRS), ("valid", 10), ("big", 700)):
        lengths = [min(40, max(2, round(rng.lognormvariate(2.4, 0.45)))) for _ in range(count)]
        german = [[rng.randrange(30) for _ in range(length)] for length in lengths]
        english = [words[::-1][rng.randrange(2) :] + words[: rng.randrange(3)] for words in german]
        for suffix, rows in (("de", german), ("en", english), ("label", [[row[0] % 2] for row in german])):
            (root / f"{split}.{suffix}").write_text("".join(f"{' '.join(map(str, row))}\n" for row in rows))

    def preprocess(folder, options, train="train", suffix=""):
        splits = f"--trainpref {root}/{train}{suffix} --validpref {root}/valid{suffix}"
        xla_dash.run(
            f"fairseq-preprocess {splits} --destdir {root}/{folder} {options}", out=root / "runs" / folder
        )

    preprocess("pairs", "-s de -t en --joined-dictionary")
    preprocess("big-pairs", "-s de -t en --joined-dictionary", train="big")
    for folder, suffix in (("text", ".de"), ("labelled/input0", ".de"), ("labelled/label", ".label")):
        preprocess(folder, "--only-source", suffix=suffix)


def command(data, task, flags):
    return f"fairseq-train {data}/{TASKS[task]} --task {task} {COMMON} {flags}"


def logged(run, key):
    """From fairseq's own log lines."""
    lines = [json.loads(line[line.index("{") :]) for line in run.output.splitlines() if '| {"epoch"' in line]
    return np.array([float(line[key]) for line in lines if key in line])


def updates(run):
    """For each update: its batches' sentences, its graph executions, and its host reads."""
    return [json.loads(line[7:]) for line in run.output.splitlines() if line.startswith("UPDATE ")]


def batches(run):
    return [batch for update in updates(run) for batch in update[0]]


def checkpoint(folder):
    import torch

    return torch.load(Path(folder, "checkpoint_last.pt"), weights_only=False)


def quoted(value):
    return shlex.quote(json.dumps(value))
