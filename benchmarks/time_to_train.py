"""Time to train with bucketing, against the stock script and the best hand-set padding.

    python benchmarks/time_to_train.py [--steps 200 2000] [--frameworks hf fairseq] [--histograms ...]

Every arm forks from the same warm parent, with the same compiler flags, and trains on the same data.
"""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from lengths import HISTOGRAMS, draw

import xla_dash
from xla_dash import figures

HERE = Path(__file__).parent.absolute()
MAX_TOKENS = 512
# The stock arm is cut off here, and reported as a lower bound.
STOCK_CUTOFF = 10.5
FAIRSEQ = (
    "--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 64 --decoder-embed-dim 64"
    " --encoder-ffn-embed-dim 256 --decoder-ffn-embed-dim 256 --encoder-attention-heads 2"
    " --decoder-attention-heads 2 --share-all-embeddings --dropout 0 --optimizer adam --lr 1e-4"
    f" --max-tokens {MAX_TOKENS} --max-epoch 1 --no-save --disable-validation --log-interval 50"
)


@dataclass
class Timing:
    seconds: float
    complete: bool
    run: xla_dash.Run


def timed(command: str, cutoff: float = float("inf"), project: bool = False, **options: bool) -> Timing:
    """Stops at `cutoff`; with `project`, as soon as its pace between compiles shows that it will pass it."""
    run = xla_dash.run(command, background=True, **options)
    while run.status == "running":
        time.sleep(0.5)
        now = figures.measure(run.record)
        least = now.seconds
        if project and now.total_steps and now.steady_step_seconds and now.steps - (now.compiles or 0) > 30:
            least += 0.9 * (now.total_steps - now.steps) * now.steady_step_seconds
        if least > cutoff:
            run.request_stop()
            run.stop()
            return Timing(least, False, run)
    if run.status == "killed":  # A few hundred graphs exhaust the RAM, or the kernel's memory mappings.
        print(f"({command} was killed at step {run.steps}: {run.record.end.reason})")
        return Timing(run.record.seconds, False, run)
    return Timing(run.wait().record.seconds, True, run)


def hugging_face(histogram: str, steps: int, model: str) -> tuple[str, list[str]]:
    longest = max(draw(histogram, 1000))
    # The likeliest winner first, so that the others can be cut off early.
    order = (
        ["max", "64", "8", "128"]
        if longest < 64
        else ["64", "max", "128", "8"]
        if longest < 128
        else ["128", "64", "max", "8"]
    )
    return f"{HERE / 'hf_classifier.py'} {histogram} {steps} --model {model}", [
        f"--pad {pad}" for pad in order
    ]


def fairseq(histogram: str, steps: int, model: str) -> tuple[str, list[str]]:
    """One epoch of about `steps` updates. Flags that make smaller batches take more updates over it."""
    rng, name, tokens = random.Random(0), f"{histogram}-{steps}", 0
    with Path(f"{name}.de").open("w") as source, Path(f"{name}.en").open("w") as target:
        for length in draw(histogram, steps * MAX_TOKENS // 8):
            for file, size in ((source, length), (target, round(length * rng.uniform(0.85, 1.15)))):
                print(*rng.choices(range(996), k=max(1, min(size, MAX_TOKENS) - 1)), file=file)
            tokens += length
            if tokens > 0.72 * steps * MAX_TOKENS:
                break
    for language in ("de", "en"):  # fairseq wants a validation set even when it does not validate.
        Path(f"valid.{language}").write_text("1 2 3\n")
    splits = f"--trainpref {name} --validpref valid"
    xla_dash.run(f"fairseq-preprocess -s de -t en --joined-dictionary {splits} --destdir {name}")
    flags = [f"--num-batch-buckets {n}" for n in ((8, 3, 1) if steps > 1000 else (1, 3, 8))] + [
        f"--required-seq-len-multiple {n}" for n in (64, 8, 128)
    ]
    return f"fairseq-train {name} {FAIRSEQ}", flags


def compare(command: str, hand_settings: list[str], with_stock: bool) -> tuple[float, str]:
    ours = timed(command, bucketing=True)
    best, best_setting = timed(f"{command} {hand_settings[0]}"), hand_settings[0]
    for setting in hand_settings[1:]:
        tried = timed(f"{command} {setting}", cutoff=best.seconds, project=True)
        if tried.complete and tried.seconds < best.seconds:
            best, best_setting = tried, setting
    ratio = best.seconds / ours.seconds
    cells = [f"{ours.run.steps}", f"{ours.seconds:.0f} s, {ours.run.summary['compiles']}"]
    cells += [f"`{best_setting}`: {best.seconds:.0f} s, {best.run.summary['compiles']}", f"{ratio:.1f}×"]
    if with_stock:
        stock = timed(command, cutoff=STOCK_CUTOFF * ours.seconds)
        pairs = zip(stock.run.summary["loss"], ours.run.summary["loss"], strict=False)
        deviation = max(abs(a - b) for a, b in pairs if a is not None)
        bound = "" if stock.complete else f" by step {stock.run.steps}"
        cells += [
            f"{'' if stock.complete else 'over '}{stock.seconds / ours.seconds:.1f}×{bound}",
            f"{deviation:.0e}",
        ]
    return ratio, " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--frameworks", nargs="+", default=["hf", "fairseq"], choices=["hf", "fairseq"])
    parser.add_argument(
        "--histograms", nargs="+", default=list(HISTOGRAMS), choices=[*HISTOGRAMS, "two-humps"]
    )
    parser.add_argument("--model", default="xlm-r", choices=["xlm-r", "gpt-2"], help="for hf")
    options = parser.parse_args()
    os.environ.pop("XLA_FLAGS", None)
    ratios = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("warm.py").write_text("import transformers")
        xla_dash.run("warm.py")
        print("| Workload | Steps | Ours, compiles | By hand, compiles | Sooner | Than stock | Loss gap |")
        for steps in options.steps:
            for framework in options.frameworks:
                for histogram in options.histograms:
                    workload = {"hf": hugging_face, "fairseq": fairseq}[framework](
                        histogram, steps, options.model
                    )
                    ratio, cells = compare(*workload, with_stock=steps <= 200)
                    ratios.append(ratio)
                    print(f"| {framework}, {histogram} | {cells} |", flush=True)
    print(f"Against the best hand setting: {statistics.geometric_mean(ratios):.2f}× in geometric mean")


if __name__ == "__main__":
    main()
