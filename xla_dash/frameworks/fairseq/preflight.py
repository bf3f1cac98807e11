"""Mistakes in a training command that can be answered before any model is built."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xla_dash.errors import XlaDashError

_GENERATION_FLAGS = [
    f"pipeline_{side}_{what}" for side in ("encoder", "decoder") for what in ("balance", "devices")
]
_IGNORE_LENGTH_MULTIPLE = (
    "translation_multi_simple_epoch",
    "masked_lm",
    "language_modeling",
    "sentence_prediction",
)
_NO_PIPELINES = (
    "Pipeline parallelism needs fairscale and CUDA devices, so it cannot run on XLA."
    " Drop the --pipeline-* flags, and use --nprocs or --bf16-weights."
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(cfg: Any) -> Iterator[str]:
    """Raises on what cannot work, and yields remarks on what will have no effect."""
    _check_pipelines(cfg.distributed_training)
    task = getattr(cfg.task, "_name", None) or getattr(cfg.task, "task", None)
    _check_data(cfg.task, task, cfg.dataset.train_subset)
    if cfg.dataset.required_seq_len_multiple > 1 and task in _IGNORE_LENGTH_MULTIPLE:
        yield f"The task {task} ignores --required-seq-len-multiple. Turn on bucketing to bound its shapes."


def _check_pipelines(distributed: Any) -> None:
    if given := [flag(name) for name in _GENERATION_FLAGS if distributed.get(name)]:
        raise XlaDashError(
            f"{' and '.join(given)}: these flags are for generation. Training takes --pipeline-balance and"
            f" --pipeline-devices. {_NO_PIPELINES}"
        )
    if distributed.pipeline_model_parallel:
        raise XlaDashError(_NO_PIPELINES)


def _check_data(settings: Any, task: str | None, split: str) -> None:
    data = getattr(settings, "data", None)
    if not isinstance(data, str) or "://" in data:
        return
    folders = [Path(part) for part in data.split(os.pathsep)]
    translates = task in ("translation", "translation_multi_simple_epoch", "multilingual_translation")
    # Other tasks, such as a user's own, may take something that is not a path.
    for folder in folders if translates or task in _IGNORE_LENGTH_MULTIPLE else ():
        if not folder.is_dir():
            raise XlaDashError(
                f"The data folder {folder.absolute()} does not exist. Check the path, or create it with"
                " fairseq-preprocess."
            )
    if not translates:
        return
    pattern = re.compile(rf"{re.escape(split)}\.([^.]+-[^.]+)\.")
    present = sorted(
        {m[1] for folder in folders for file in folder.iterdir() if (m := pattern.match(file.name))}
    )
    for source, target in _wanted_pairs(settings):
        if f"{source}-{target}" not in present and f"{target}-{source}" not in present:
            raise XlaDashError(
                f"{data} has no {split} data for {source}-{target}. It has {', '.join(present) or 'none'}."
                " Correct the languages, or binarize that pair with fairseq-preprocess."
            )


def _wanted_pairs(settings: Any) -> list[tuple[str, str]]:
    pairs = getattr(settings, "lang_pairs", None) or []
    named = [
        pair.strip().partition("-")[::2] for pair in (pairs.split(",") if isinstance(pairs, str) else pairs)
    ]
    source, target = getattr(settings, "source_lang", None), getattr(settings, "target_lang", None)
    return named or ([(source, target)] if source and target else [])
