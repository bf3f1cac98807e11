"""Starting and watching runs. The magic and the command both come through here."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from xla_dash import targets
from xla_dash.launch import here
from xla_dash.launch.job import Job
from xla_dash.launch.start import start
from xla_dash.settings import Settings, from_keywords
from xla_dash.stored import Run
from xla_dash.targets import Function, Program, Target
from xla_dash.views import Viewer, default_viewer

_IN_THE_KERNEL = "This run trains inside the kernel. Run its cell again, with options, to change a toggle."


def run(target: Any, args: Sequence[Any] = (), **options: Any) -> Run:
    """Train `target` in a fresh process and watch it. A notebook shows the dashboard.

    `target` is a script's path, a command line, a function or a Trainer, and `args` are its arguments.
    `options` are the magic's, such as `bucketing=True, bf16=True, nprocs=2, steps=20`.
    Unless `background=True`, this waits, and raises RunFailed if the run fails.
    """
    settings = from_keywords(options)
    if isinstance(args, str):
        args = targets.split_words(args)
    if not isinstance(target, str | os.PathLike):
        return launch(lambda: targets.from_object(target, args), settings, default_viewer())
    text = os.fspath(target)
    words = [text] if isinstance(target, os.PathLike) or os.path.isfile(text) else targets.split_words(text)  # noqa: PTH113
    return launch(lambda: targets.resolve([*words, *map(str, args)]), settings, default_viewer())


@contextlib.contextmanager
def watch(**options: Any) -> Iterator[Run]:
    """Watch the training in a `with` block, in this process. `options` are those of `run`."""
    settings = from_keywords({**options, "here": True})
    with _watch_here(here.prepare("watch", "watch()", settings), default_viewer()) as watched:
        yield watched


def launch(find_target: Callable[[], Target], settings: Settings, viewer: Viewer) -> Run:
    """`find_target` is called again for each rerun, which so picks up an edited function."""
    target = find_target()
    if settings.here or (isinstance(target, Function) and target.holds_device):
        settings = msgspec.structs.replace(settings, here=True)
        job = here.prepare(
            target.name, target.label, settings, target if isinstance(target, Program) else None
        )
        with _watch_here(job, viewer) as watched:
            watched.result = here.call(target, job)
        return watched

    started = Run(start(target, settings))
    viewer.show(started, rerun_with(find_target))
    if not settings.background:
        with viewer.attending() as tick:
            started.wait(tick)
    return started


def rerun_with(find_target: Callable[[], Target]) -> Callable[[Settings], Path]:
    return lambda settings: start(find_target(), settings, rerun=True)


@contextlib.contextmanager
def _watch_here(job: Job, viewer: Viewer) -> Iterator[Run]:
    watched = Run(job.folder)
    viewer.show(watched, _IN_THE_KERNEL)
    with viewer.attending() as tick, here.watching(job, tick):
        yield watched
