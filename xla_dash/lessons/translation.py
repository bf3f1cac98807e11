"""fairseq learns to translate a made-up language, whose sentences are English ones backwards."""

from __future__ import annotations

import random
import sys
import tempfile
from pathlib import Path

_WORDS = (
    "the",
    "a",
    "dog",
    "cat",
    "bird",
    "child",
    "sees",
    "hears",
    "follows",
    "red",
    "small",
    "old",
    "near",
)
_LAYER = "--{0}-layers 1 --{0}-embed-dim 32 --{0}-ffn-embed-dim 64 --{0}-attention-heads 2"
TRANSFORMER = (
    f"--arch transformer {_LAYER.format('encoder')} {_LAYER.format('decoder')} --share-all-embeddings"
)
ROBERTA = f"--task masked_lm --criterion masked_lm --arch roberta {_LAYER.format('encoder')}"
TRAINING = "--optimizer adam --lr 3e-3 --dropout 0 --max-tokens 256 --no-save --disable-validation"


def write_text(folder: str | Path) -> None:
    """train.xx, train.en, valid.xx and valid.en."""
    rng = random.Random(0)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 1000), ("valid", 20)):
        lengths = (min(40, max(3, round(rng.lognormvariate(2.4, 0.4)))) for _ in range(count))
        english = [" ".join(rng.choices(_WORDS, k=length)) for length in lengths]
        Path(folder, f"{split}.en").write_text("".join(f"{line}\n" for line in english))
        Path(folder, f"{split}.xx").write_text("".join(f"{line[::-1]}\n" for line in english))


def main() -> None:
    from fairseq_cli import preprocess, train

    more = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        write_text(folder)
        paths = ["--trainpref", f"{folder}/train", "--validpref", f"{folder}/valid", "--destdir", folder]
        sys.argv[1:] = ["-s", "xx", "-t", "en", "--joined-dictionary", *paths]
        preprocess.cli_main()
        sys.argv[1:] = [folder, *f"{TRANSFORMER} {TRAINING} --max-update 12".split(), *more]
        train.cli_main()


if __name__ == "__main__":
    main()
