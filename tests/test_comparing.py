"""Comparisons and exports, on made-up records, so that no test depends on a clock."""

import csv
import io
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import script, train
from made_up import record_run

import xla_dash
from xla_dash.cli import main
from xla_dash.record import schema
from xla_dash.settings import Settings


def noisy(name, pace, seed, steps=200, **more):
    rng = np.random.default_rng(seed)
    seconds = pace * rng.lognormal(0, 0.2, steps)
    seconds[rng.integers(steps, size=3)] *= 30  # Checkpoints.
    return record_run(name, seconds, **more)


@pytest.mark.parametrize("seed", range(5))
def test_a_slowdown_is_told_from_noise(seed, capsys):
    for name, pace in (("a", 0.1), ("same", 0.1), ("slow", 0.125)):
        noisy(name, pace, seed=[seed, len(name)])
    assert main(["compare", "a", "same", "--fail-slower", "1"]) == 0
    assert "Between compiles: no clear difference (±" in capsys.readouterr().out
    assert main(["compare", "a", "slow", "--fail-slower", "10%"]) == 1
    assert "× slower (±" in capsys.readouterr().out
    assert main(["compare", "a", "slow", "--fail-slower", "50"]) == 0
    assert main(["compare", "slow", "a", "--fail-slower", "10"]) == 0


def test_a_busy_machine_neither_fakes_nor_hides_a_slowdown():
    busy = np.repeat([1.2, 1.0, 1.2], [90, 50, 60])
    for seed, (name, pace) in enumerate({"calm": 0.1, "busy": 0.1 * busy, "slow": 0.125}.items()):
        record_run(name, pace * np.random.default_rng(seed).lognormal(0, 0.05, 200))
    assert main(["compare", "calm", "busy", "--fail-slower", "1"]) == 0
    assert main(["compare", "busy", "slow", "--fail-slower", "10"]) == 1


def test_compiles_are_kept_apart_from_the_steady_speed_and_still_count():
    quick = noisy("quick", 0.1, 0, compiles=[1])
    recompiling = noisy("recompiling", 0.1, 1, compiles=range(1, 100))
    [contrast] = xla_dash.compare(quick, recompiling).contrasts
    assert not contrast.steady.is_clear
    assert contrast.overall.value > 3
    assert main(["compare", "quick", "recompiling", "--fail-slower", "10"]) == 1


def test_a_larger_batch_is_not_a_slowdown():
    small, large = noisy("small", 0.1, 0), noisy("large", 0.2, 1, samples=16)
    assert not xla_dash.compare(small, large).contrasts[0].steady.is_clear


def test_what_cannot_be_judged_makes_bisect_skip_the_commit():
    noisy("a", 0.1, 0), noisy("short", 0.5, 0, steps=4), noisy("broken", 0.5, 0, status="failed")
    assert main(["compare", "a", "short", "--fail-slower", "10"]) == 125
    assert main(["compare", "a", "broken", "--fail-slower", "10"]) == 125


def test_a_warm_cache_is_not_taken_for_a_better_setting():
    cold, warm = noisy("cold", 0.1, 0, compiles=range(1, 30)), noisy("warm", 0.1, 1, cache_hits=29)
    comparison = xla_dash.compare(cold, warm)
    assert comparison.contrasts[0].overall is None
    assert "0 (+29 cached)" in str(comparison)
    assert "graphs from the cache 0 → 29" in str(comparison)


def test_it_says_what_differed(monkeypatch):
    def commit(message):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        subprocess.run(["git", *identity, "commit", "-q", "--allow-empty", "-m", message], check=True)

    subprocess.run(["git", "init", "-q"], check=True)
    path = script("for _ in range(3): step()")
    Path("library/toy-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend("library")
    commit("first")
    before = xla_dash.run(path)
    commit("second")
    os.rename("library/toy-1.0.dist-info", "library/toy-2.0.dist-info")  # noqa: PTH104
    after = xla_dash.run(f"XLA_TOY=1 {path} --fast", bf16=True)
    [contrast] = xla_dash.compare(before, after).contrasts
    assert contrast.differences == [
        "bf16 unset → True",
        f"commit {before.summary['commit']} → {after.summary['commit']}",
        "XLA_TOY unset → 1",
        "command `train.py` → `train.py --fast`",
        "toy 1.0 → 2.0",
    ]
    gaps = np.abs(np.subtract(before.summary["loss"], after.summary["loss"]))
    assert contrast.loss_gap == (gaps.max(), gaps.argmax() + 1)
    assert gaps.max() > 0


def test_tokens_are_counted_without_their_padding():
    from workloads.common import sentences

    frame = train("trainer", "classify", bucketing=True).to_pandas()
    assert frame.real_tokens.sum() == sum(map(len, sentences(44))) < frame.tokens.sum()


HOSTILE = "=1+1 | <script>alert(1)</script> `@you`"


def test_exports_keep_text_as_text(capsys):
    events = [schema.Values("-metric</script>", [2], [-0.5]), schema.Note("```\n# heading")]
    run = record_run("a", [0.1] * 3, settings=Settings(nprocs=1), events=events)
    run.rename(HOSTILE)
    assert main(["report", "a", "--csv", "a.csv", "--html", "a.html", "--markdown"]) == 0
    rows = list(csv.DictReader(io.StringIO(Path("a.csv").read_text())))
    assert [(row["run"], row["step"], row["'-metric</script>"]) for row in rows] == [
        (f"'{HOSTILE}", "1", ""),
        (f"'{HOSTILE}", "2", "-0.5"),
        (f"'{HOSTILE}", "3", ""),
    ]
    assert "<script>alert" not in Path("a.html").read_text()
    assert "metric</script>" not in Path("a.html").read_text()
    markdown = capsys.readouterr().out
    assert not {"<", "@", "`"} & set(markdown.partition("````")[0])
    assert markdown.splitlines()[0].count("|") == 3
    with pytest.raises(xla_dash.XlaDashError, match=r"End it in \.html"):
        run.export("a.pdf")
    assert main(["report", "a", "--html", "nowhere/a.html"]) == 2


def test_deleting_a_run_spares_the_targets_own_files():
    saving = script(
        "import os; step(); os.mkdir('out/checkpoints'); torch.save(1, 'out/checkpoints/mine.pt')"
    )
    xla_dash.run(saving, out="out").delete()
    assert [path.name for path in Path("out").rglob("*")] == ["checkpoints", "mine.pt"]
    trial = xla_dash.run(script("step(); torch.save(1, 'mine.pt')"), steps=5)
    trial.delete()
    assert not trial.path.exists()
