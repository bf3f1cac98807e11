"""Sentence lengths drawn from histograms of real text. docs/performance.md credits their sources."""

import json
import random
from pathlib import Path

HISTOGRAMS = json.loads(Path(__file__).with_name("lengths.json").read_text())


def draw(histogram: str, count: int) -> list[int]:
    rng = random.Random(0)
    if histogram == "two-humps":  # Unlike any of the real ones: short queries mixed with long passages.
        return [rng.randint(150, 200) if rng.random() < 0.04 else rng.randint(5, 25) for _ in range(count)]
    counts = HISTOGRAMS[histogram]
    return rng.choices(list(map(int, counts)), list(counts.values()), k=count)
