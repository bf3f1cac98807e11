"""Maps the toggles onto a training command's settings, after fairseq's own parser has read them."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch_xla.runtime as xr

from xla_dash.errors import XlaDashError
from xla_dash.frameworks.fairseq import preflight
from xla_dash.frameworks.fairseq.compatibility import VERSIONS
from xla_dash.worker import checkpoints
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

_SELECTORS = ("--arch", "--task", "--criterion", "--optimizer", "--lr-scheduler", "--user-dir")
_FP16_BECAME_BF16 = "--fp16 became --bf16: XLA devices compute in bf16, which needs no loss scaling."


def _assign(cfg: Any, **values: Any) -> None:
    """In every section that has the key, since the parser has already copied it around."""
    for section in (cfg[name] for name in cfg):
        for key, value in values.items():
            if isinstance(section, argparse.Namespace):
                vars(section).update({key: value} if key in section else {})
            elif hasattr(section, "keys") and key in section:
                section[key] = value


def _set_precision(session: Session, cfg: Any) -> None:
    common, wanted = cfg.common, session.settings.bf16
    asked_for_fp16 = common.fp16 or common.memory_efficient_fp16 or common.amp
    had = bool(common.bf16 or common.memory_efficient_bf16 or asked_for_fp16)
    narrow = session.settings.bf16_weights
    if wanted is None:
        wanted, narrow = had, bool(common.memory_efficient_bf16 or common.memory_efficient_fp16)
    if asked_for_fp16 and wanted:
        session.note(_FP16_BECAME_BF16)
    elif wanted != had or narrow != common.memory_efficient_bf16:
        name = "--memory-efficient-bf16" if narrow else "--bf16"
        session.note(f"{name} was added." if wanted else "Half precision was switched off, as bf16 is off.")
    _assign(
        cfg, fp16=False, memory_efficient_fp16=False, amp=False, bf16=wanted, memory_efficient_bf16=narrow
    )


def _configure(session: Session, cfg: Any) -> None:
    if not cfg.common.tpu:
        session.note("--tpu was added, which is fairseq's name for any XLA device.")
    _assign(cfg, tpu=True, cpu=False)
    _set_precision(session, cfg)
    replicas = xr.world_size() if session.job.is_replicated else 1
    if cfg.distributed_training.distributed_world_size != replicas:
        session.note(f"--distributed-world-size was set to {replicas}, to follow nprocs.")
    _assign(cfg, distributed_world_size=replicas, distributed_init_method=None)
    if session.job.own_checkpoints:
        # Empty, so that fairseq neither resumes from the earlier run nor writes over it.
        _assign(cfg, save_dir=checkpoints.divert(session, cfg.checkpoint.save_dir))


@patch("fairseq-flags", "fairseq", VERSIONS)
def apply_toggles(session: Session, fairseq: Any) -> None:
    """A training command is checked, then given --tpu, the precision and the world size of the toggles."""
    from fairseq import options

    @session.patcher.wrap(fairseq.distributed_utils, "call_main")
    def call_main(original: Callable[..., Any], cfg: Any, main: Any, **kwargs: Any) -> Any:
        # By what it defines, because `python -m fairseq_cli.train` is called __main__.
        if "validate_and_save" in getattr(main, "__globals__", ()):
            for remark in preflight.check(cfg):
                session.note(remark)
            _configure(session, cfg)
        return original(cfg, main, **kwargs)

    @session.patcher.wrap(options, "parse_args_and_arch")
    def parse_command(
        original: Callable[..., Any], parser: Any, input_args: Any = None, **kwargs: Any
    ) -> Any:
        parser.error = _explain

        @session.patcher.wrap(parser, "parse_known_args")
        def parse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            parsed, rest = original(*args, **kwargs)
            if getattr(parsed, "task", "") is None:
                raise XlaDashError(
                    "This command needs the checkpoint's task. Add one, as in --task translation."
                )
            # fairseq refuses this pair before we would see its settings.
            if (parsed.fp16 or parsed.memory_efficient_fp16) and (parsed.tpu or parsed.bf16):
                session.note(_FP16_BECAME_BF16)
                parsed.bf16, parsed.memory_efficient_bf16 = True, parsed.memory_efficient_fp16
                parsed.fp16 = parsed.memory_efficient_fp16 = False
            return parsed, rest

        @session.patcher.wrap(parser, "parse_args")
        def parse_finally(original: Callable[..., Any], *args: Any) -> Any:
            parser.allow_abbrev = True  # Safe only now, when the task and the model have added their flags.
            return original(*args)

        words = sys.argv[1:] if input_args is None else input_args
        return original(parser, [_spell_out(word, parser) for word in words], **kwargs)

    if not os.environ.get("HYDRA_FULL_ERROR"):  # Or Hydra prints the error and hides it from us.
        os.environ["HYDRA_FULL_ERROR"] = "1"
        session.patcher.callback(os.environ.pop, "HYDRA_FULL_ERROR", None)


def _spell_out(word: str, parser: argparse.ArgumentParser) -> str:
    """Abbreviations of the flags that decide which other flags there are."""
    flag, equals, value = word.partition("=")
    matches = [known for known in parser._option_string_actions if known.startswith(flag)]
    return (
        matches[0] + equals + value
        if len(flag) > 3 and len(matches) == 1 and matches[0] in _SELECTORS
        else word
    )


def _explain(message: str) -> NoReturn:
    """In place of argparse's usage text, which runs to hundreds of lines."""
    if "unrecognized" in message and "--num-batch-buckets" in message:
        raise XlaDashError("This task has no --num-batch-buckets. Drop it, and turn on bucketing.")
    raise XlaDashError(f"fairseq: {message}. Add --help to the command for the flags of its task and model.")


PATCHES = [apply_toggles]
