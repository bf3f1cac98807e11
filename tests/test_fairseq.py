"""Real fairseq under xla_dash trains as plain CPU fairseq does."""

import os
from pathlib import Path

import numpy as np
import pytest
from fairseq_helpers import PAIRS, batches, checkpoint, command, logged, make_data, quoted, updates
from helpers import losses, script

import xla_dash
from xla_dash import fairseq_setup

# With these off, fairseq stays on the CPU and trains by its own code alone.
ON_XLA = (
    "fairseq-flags",
    "fairseq-loader",
    "fairseq-tied-weights",
    "fairseq-bleu-on-host",
    "unfused-optimizer",
)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("fairseq")
    make_data(root)
    return root


@pytest.fixture
def train(data):
    return lambda task, flags, **options: xla_dash.run(command(data, task, flags), **options)


@pytest.fixture
def on_plain_cpu(train, without_patch):
    def run(task, flags):
        without_patch(*ON_XLA)
        reference = train(task, f"{flags} --cpu --no-save --log-interval 1")
        without_patch()
        assert reference.summary["compiles"] == 0
        return reference

    return run


@pytest.mark.parametrize("bucketing", [False, True], ids=["stock", "bucketing"])
@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("translation", "--max-tokens 200 --update-freq 2 --sentence-avg"),
        ("translation_multi_simple_epoch", "--max-tokens 450"),
        ("masked_lm", "--batch-size 10"),
        ("sentence_prediction", "--max-tokens 300"),
        ("language_modeling", "--batch-size 14 --update-freq 2"),
    ],
    ids=lambda value: value if " " not in value else "",
)
def test_losses_and_batches_equal_plain_fairseqs_across_a_resume(task, flags, bucketing, train, on_plain_cpu):
    reference = on_plain_cpu(task, f"{flags} --max-epoch 2")
    first = train(task, f"{flags} --max-update 1", bucketing=bucketing)
    rest = train(task, f"{flags} --max-epoch 2", bucketing=bucketing)

    assert checkpoint("checkpoints")["extra_state"]["train_iterator"]["epoch"] == 3
    assert batches(first) + batches(rest) == batches(reference)
    sentences = PAIRS * (2 if "multi" in task else 1)
    assert sum(map(len, batches(reference))) == 2 * sentences
    np.testing.assert_allclose([*losses(first), *losses(rest)], logged(reference, "loss"), atol=1e-3, rtol=0)
    validated = rest.to_pandas().valid_loss.dropna()
    np.testing.assert_allclose(validated, logged(reference, "valid_loss"), atol=1.001e-3, rtol=0)
    assert [note for note in rest.notes if note.startswith("Resumed from") and "after update 1" in note]
    assert not [note for note in rest.notes if "Bucketing" in note or "fault" in note or "fit" in note]
    assert rest.summary["total_steps"] == rest.steps


def test_forty_multilingual_updates_take_six_compiles_and_no_host_read(data):
    line = command(
        data, "translation_multi_simple_epoch", "--max-tokens 512 --max-update 40 --log-interval 10"
    )
    run = xla_dash.run(line.replace("/pairs", "/big-pairs"), bucketing=True)
    assert len(run.summary["loss"]) == 40
    assert run.summary["compiles"] <= 6
    assert {(executions, reads) for _, executions, reads in updates(run)} == {(1, 0)}


@pytest.mark.parametrize(
    ("patch", "task"),
    [
        ("fairseq-no-mask-read", "translation"),
        ("fairseq-no-size-read", "masked_lm"),
        ("fairseq-log-on-host", "masked_lm"),
    ],
)
def test_each_host_read_returns_without_its_patch(patch, task, train, without_patch):
    flags = "--batch-size 8 --max-update 2 --log-interval 2 --no-save --disable-validation"
    assert updates(train(task, flags, bucketing=True))[-1][1:] == [1, 0]
    without_patch(patch)
    assert updates(train(task, flags, bucketing=True))[-1][1] > 1


@pytest.mark.parametrize("patch", ["fairseq-buckets", "lone-rendezvous", "fairseq-one-op-adam"])
def test_graphs_return_without_their_patch(patch, train, without_patch):
    flags = "--batch-size 8 --max-update 3 --no-save --disable-validation"
    flags += " --lr-scheduler inverse_sqrt --warmup-updates 2 --warmup-init-lr 0"
    patched = train("masked_lm", flags, bucketing=True)
    without_patch(patch)
    assert train("masked_lm", flags, bucketing=True).summary["compiles"] > patched.summary["compiles"]


def test_a_longer_bucket_recompiles_the_shorter_without_its_patch(data, without_patch):
    line = command(data, "translation", "--max-tokens 256 --max-update 12 --no-save --disable-validation")
    line = line.replace("/pairs", "/big-pairs")
    patched = xla_dash.run(line, buckets=[24, 48])
    without_patch("fairseq-future-mask")
    assert xla_dash.run(line, buckets=[24, 48]).summary["compiles"] > patched.summary["compiles"]


def test_padding_that_a_model_would_notice_is_left_alone(data, without_patch):
    line = f"fairseq-train {data}/labelled --task sentence_prediction --arch roberta --encoder-layers 1"
    line += (
        " --encoder-embed-dim 16 --encoder-attention-heads 2 --criterion sentence_prediction --num-classes 1"
    )
    for split, count in (("train", PAIRS), ("valid", 10)):
        (data / f"labelled/label/{split}.label").write_text("0.5\n" * count)
    flags = "--regression-target --optimizer sgd --batch-size 32 --max-update 2 --no-save"
    run = xla_dash.run(f"{line} {flags}", bucketing=True)
    assert "Bucketing leaves the batches' rows alone: padding would change loss." in run.notes


def test_two_replicas_end_at_the_weights_of_update_freq_2(train, without_patch):
    flags = "--max-tokens 200 --max-update 4 --disable-validation"
    one = train("translation", f"{flags} --update-freq 2 --save-dir one", bucketing=True)
    two = train("translation", f"{flags} --save-dir two", bucketing=True, nprocs=2)
    np.testing.assert_allclose(losses(two), losses(one), atol=1e-4)
    expected = checkpoint("one")["model"]
    for name, weight in checkpoint("two")["model"].items():
        if not name.endswith("_float_tensor"):  # Never initialised; it only marks the device.
            np.testing.assert_allclose(weight, expected[name], atol=2e-4, err_msg=name)

    without_patch("fairseq-tied-weights")
    train("translation", f"{flags} --save-dir untied", bucketing=True, nprocs=2)
    untied = checkpoint("untied")["model"]
    assert not untied["encoder.embed_tokens.weight"].equal(untied["decoder.output_projection.weight"])


def test_a_resume_skips_data_without_the_loader(train, without_patch):
    flags = "--batch-size 4 --max-update 2 --disable-validation --required-seq-len-multiple 64"
    without_patch("fairseq-loader")
    train("translation", flags)
    position = checkpoint("checkpoints")["extra_state"]["train_iterator"]
    assert (position["epoch"], position["iterations_in_epoch"]) != (1, 2)


def test_batches_are_dropped_without_the_loader(without_patch):
    """The race, made certain: the prefetching thread gets a head start before fairseq reads the position."""
    path = script("""
        import time, torch_xla.distributed.parallel_loader as pl
        import fairseq.trainer
        from fairseq import utils
        from fairseq.data.iterators import CountingIterator
        start = pl.ParallelLoader.per_device_loader
        pl.ParallelLoader.per_device_loader = lambda *args: (time.sleep(0.5), start(*args))[1]
        print(len(list(utils.tpu_data_loader(CountingIterator([torch.ones(1)] * 20)))))
        """)
    assert xla_dash.run(path).output.split()[-1] == "20"
    without_patch("fairseq-loader")
    assert int(xla_dash.run(path).output.split()[-1]) < 20


TINY = "--batch-size 24 --max-update 1 --disable-validation"


@pytest.mark.parametrize(
    ("patch", "flags", "nprocs", "error"),
    [
        ("fairseq-dataclasses", "", 1, "mutable default"),
        ("fairseq-numpy", "--num-batch-buckets 2 --max-tokens 300", 1, "compat|interpolation"),
        ("fairseq-ordinals", "", 2, "xrt_world_size"),
        ("fairseq-memory-keys", "--log-interval 1", 1, "UNIMPLEMENTED|not supported|kb_free"),
        ("fairseq-flags", "--fp16 --tpu", 1, "Cannot combine --fp16 and --tpu"),
    ],
)
def test_loud_breakages(patch, flags, nprocs, error, train, without_patch):
    assert train("translation", f"{TINY} --no-save {flags}", nprocs=nprocs, bucketing=True).steps == 1
    without_patch(patch)
    with pytest.raises(xla_dash.RunFailed, match=error):
        train("translation", f"{TINY} --no-save {flags}", nprocs=nprocs, bucketing=True)


def test_log_lines_vanish_without_their_patch(train, without_patch):
    without_patch("fairseq-logging")
    assert "done training" not in train("masked_lm", f"{TINY} --no-save", bucketing=True).output


def test_a_checkpoint_generates_validates_and_resumes(data, train, without_patch):
    bleu = f"--eval-bleu --eval-bleu-args {quoted({'beam': 2, 'max_len_b': 6})} --eval-tokenized-bleu"
    flags = f"--batch-size 24 --max-up 1 --lr-sched inverse_sqrt --warmup-up 4 {bleu}"
    flags += " --best-checkpoint-metric bleu --maximize-best-checkpoint-metric"
    run = train("translation", flags, bucketing=True)
    assert "done training" in run.output
    assert "valid_bleu" in run.to_pandas()
    assert run.summary["compiles"] <= 3

    loaded = f"{data}/pairs --path checkpoints/checkpoint_last.pt --batch-size 8"
    generate = f"fairseq-generate {loaded} --gen-subset valid --beam 2 --max-len-b 6"
    assert xla_dash.run(generate).output.count("\nH-") == 10
    validated = xla_dash.run(f"fairseq-validate {loaded} --task translation --log-format json")
    assert f'"valid_loss": "{run.to_pandas().valid_loss.iloc[-1]}"' in validated.output

    without_patch("fairseq-no-fast-path")
    with pytest.raises(xla_dash.RunFailed, match="Mask Type should be defined"):
        xla_dash.run(generate)
    without_patch("fairseq-safe-load")
    with pytest.raises(xla_dash.RunFailed, match="Weights only load failed"):
        train("translation", flags)
    without_patch("fairseq-bleu-on-host")
    tiny = f"--eval-bleu --eval-bleu-args {quoted({'beam': 1, 'max_len_b': 2})} --max-valid-steps 0"
    assert (
        train("translation", f"--batch-size 24 --max-update 1 --no-save {tiny}", bucketing=True).summary[
            "compiles"
        ]
        > 9
    )


def test_a_prerelease_torch_version_builds_layers(without_patch):
    path = script("""
        torch.__version__ = "2.9.0a0+git1234"
        from fairseq.models.transformer import TransformerConfig
        from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
        TransformerEncoderLayerBase(TransformerConfig())
        """)
    assert xla_dash.run(path).status == "finished"
    without_patch("fairseq-no-fast-path")
    with pytest.raises(xla_dash.RunFailed, match="invalid literal"):
        xla_dash.run(path)


@pytest.mark.parametrize(
    ("flags", "options", "note", "bf16"),
    [
        ("--fp16", {}, "--fp16 became --bf16", (True, False)),
        ("", {"bf16": True}, "--bf16 was added", (True, False)),
        ("", {"bf16_weights": True}, "--memory-efficient-bf16 was added", (True, True)),
        ("--bf16", {"bf16": False}, "switched off", (False, False)),
        ("--distributed-world-size 8", {}, "--distributed-world-size was set to 1", (False, False)),
    ],
)
def test_toggles_map_to_flags_and_say_so(flags, options, note, bf16, train):
    run = train("translation", f"{TINY} --max-update 3 {flags}", bucketing=True, **options)
    common = checkpoint("checkpoints")["cfg"]["common"]
    assert (common["tpu"], common["fp16"], common["bf16"], common["memory_efficient_bf16"]) == (
        True,
        False,
        *bf16,
    )
    assert note in " ".join(run.notes)
    assert losses(run)[-1] < losses(run)[0] < 9


def test_a_rerun_neither_resumes_nor_overwrites(data, train):
    from xla_dash import api, targets
    from xla_dash.settings import Settings

    train("masked_lm", TINY, bucketing=True)
    saved = Path("checkpoints/checkpoint_last.pt").read_bytes()
    rerun = api.rerun_with(lambda: targets.resolve(targets.split_words(command(data, "masked_lm", TINY))))
    run = xla_dash.load(rerun(Settings(bucketing=True))).wait()
    assert run.steps == 1
    assert not [note for note in run.notes if "Resumed" in note]
    assert Path("checkpoints/checkpoint_last.pt").read_bytes() == saved
    assert (run.path / "checkpoints/checkpoints/checkpoint_last.pt").exists()


@pytest.mark.parametrize("nprocs", [1, 2])
def test_hydra_train(data, nprocs):
    Path("tiny.yaml").write_text(f"""
        common: {{fp16: true, log_format: json}}
        task: {{_name: masked_lm, data: {data}/text, sample_break_mode: eos, tokens_per_sample: 48}}
        criterion: {{_name: masked_lm}}
        dataset: {{batch_size: 8, num_workers: 0}}
        optimizer: {{_name: adam}}
        lr_scheduler: {{_name: fixed}}
        optimization: {{max_update: 9, lr: [0.002]}}
        model: {{_name: roberta, encoder_layers: 1, encoder_embed_dim: 16, encoder_attention_heads: 2}}
        """)
    line = "fairseq-hydra-train --config-dir . --config-name tiny optimization.max_update=3"
    run = xla_dash.run(line, bucketing=True, nprocs=nprocs)
    assert run.steps == 3
    assert np.isfinite(losses(run)).all()
    assert run.summary["compiles"] > 0


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        (
            "translation",
            "--pipeline-encoder-balance [1]",
            "for generation. Training takes --pipeline-balance",
        ),
        ("translation", "--pipeline-model-parallel --pipeline-balance [1,1]", "cannot run on XLA"),
        ("translation", "-t fr", "no train data for de-fr. It has de-en"),
        ("translation_multi_simple_epoch", "--lang-pairs de-en,cs-en", "no train data for cs-en"),
        ("translation_multi_simple_epoch", "--num-batch-buckets 3", "Drop it, and turn on bucketing"),
        ("translation", "--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("masked_lm", "", "does not exist"),
    ],
)
def test_preflight(task, change, message, data):
    with pytest.raises(xla_dash.RunFailed, match=message) as caught:
        xla_dash.run(command(data if change else "nowhere", task, f"{TINY} {change}"))
    assert "Traceback" not in caught.value.run.error
    assert "model params" not in caught.value.run.output


def test_an_ignored_padding_flag_is_pointed_out(train):
    run = train("masked_lm", f"{TINY} --no-save --required-seq-len-multiple 64", bucketing=True)
    assert "ignores --required-seq-len-multiple" in run.notes[0]


def test_without_fairseq_the_setup_command_is_named(monkeypatch):
    monkeypatch.setattr(fairseq_setup, "is_installed", lambda: False)
    monkeypatch.setattr("importlib.metadata.entry_points", lambda **_: [])
    for line in ("fairseq-train data", "python -m fairseq_cli.train data"):
        with pytest.raises(xla_dash.XlaDashError, match="xla-dash setup fairseq"):
            xla_dash.run(line)
    assert not os.listdir()  # noqa: PTH208


def test_findings_inside_fairseq_name_its_lines_and_a_plugins(data):
    Path("faulty").mkdir()
    Path("faulty/__init__.py").write_text(FAULTY_PLUGIN)
    flags = "--user-dir faulty --batch-size 4 --max-update 10 --no-save --disable-validation"
    stock = xla_dash.run(command(data, "translation", flags))
    library = {finding.code: finding for finding in stock.findings if finding.toggles == {"bucketing": True}}
    assert "transformer_decoder.py" in library["host-read"].library
    assert library["shape-change"].line
    bucketed = xla_dash.run(command(data, "translation", flags), bucketing=True)
    assert sorted((f.code, Path(f.file).parent.name, f.line) for f in bucketed.findings) == [
        ("cpu-fallback", "faulty", 6),
        ("host-read", "faulty", 7),
        ("value-in-graph", "faulty", 8),
    ]


FAULTY_PLUGIN = """\
from fairseq.models.transformer import TransformerDecoderBase as Decoder
project = Decoder.output_layer
def output_layer(decoder, features):
    decoder.calls = getattr(decoder, "calls", 0) + 1
    weight = decoder.output_projection.weight.detach()
    centre = weight.median()
    scale = weight.max().item()
    tail = weight[decoder.calls :  decoder.calls + 2].sum()
    return project(decoder, features) + centre * scale * tail
Decoder.output_layer = output_layer
"""
