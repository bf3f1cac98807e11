"""The toggles, Run and Stop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import msgspec

from xla_dash.devices.base import Device
from xla_dash.devices.neuron import Neuron
from xla_dash.settings import Settings


class Controls:
    def __init__(self, settings: Settings, device: Device, why_fixed: str | None, lessons: list[str]) -> None:
        """`why_fixed` says why nothing can be run from here, if that is so."""
        self._settings = settings
        self._why_fixed = why_fixed
        snug = widgets.Layout(width="auto", margin="2px 14px 2px 0")
        self.bucketing = widgets.Checkbox(
            settings.bucketing, description="bucketing", indent=False, layout=snug
        )
        self.bf16 = widgets.Checkbox(bool(settings.bf16), description="bf16", indent=False, layout=snug)
        nprocs = settings.nprocs if isinstance(settings.nprocs, int) else 1
        counts = sorted({*device.replica_counts(), nprocs})
        self.nprocs = widgets.Dropdown(
            options=counts,
            value=nprocs,
            description="nprocs",
            layout=snug,
            style={"description_width": "initial"},
        )
        self.lesson = widgets.Dropdown(
            options=lessons, description="lesson", layout=snug, style={"description_width": "initial"}
        )
        self._neuron = {
            name: widgets.Checkbox(getattr(settings, name), description=flag, indent=False, layout=snug)
            for name, flag in (("neuron_transformer", "--model-type=transformer"), ("neuron_o1", "-O1"))
            if isinstance(device, Neuron)
        }
        self.precompile = widgets.Button(
            description="Precompile",
            layout=widgets.Layout(width="110px"),
            tooltip="Compile all graphs in parallel",
        )
        self._forecast = widgets.Label()
        narrow = widgets.Layout(width="84px")
        self.run = widgets.Button(description="Run", button_style="primary", layout=narrow)
        self.stop = widgets.Button(description="Stop", layout=narrow, disabled=True)
        self.tune = widgets.Button(description="Tune", layout=narrow, tooltip="Find the fastest toggles")

        for control in (*self._toggles, self.run, self.tune, self.precompile):
            control.disabled = why_fixed is not None
        self.nprocs.disabled |= len(counts) == 1
        reason = why_fixed or (f"nprocs is fixed: {device.explain_counts()}." if len(counts) == 1 else "")
        self.bf16.observe(self._choose_precision, "value")
        buttons = [self.run, self.stop, self.tune, *([self.precompile] if self._neuron else [])]
        self.box = widgets.HBox(
            [
                *([self.lesson] if lessons else []),
                *self._toggles,
                *buttons,
                self._forecast,
                widgets.Label(reason),
            ],
            layout=widgets.Layout(flex_flow="row wrap", align_items="center"),
        )
        self.box.add_class("xd-controls")

    @property
    def _toggles(self) -> list[Any]:
        return [self.bucketing, self.bf16, self.nprocs, *self._neuron.values()]

    def on_change(self, callback: Callable[[], None]) -> None:
        for toggle in self._toggles:
            toggle.observe(lambda _: callback(), "value")

    def _choose_precision(self, _: object) -> None:
        # Until the box is touched, the precision stays as the target says.
        on = self.bf16.value
        self._settings = msgspec.structs.replace(
            self._settings, bf16=on, bf16_weights=self._settings.bf16_weights and on
        )

    @property
    def settings(self) -> Settings:
        boxes = {name: box.value for name, box in {"bucketing": self.bucketing, **self._neuron}.items()}
        # A precompile's steps are its own, not a trial's.
        steps = None if self._settings.precompile else self._settings.steps
        return msgspec.structs.replace(
            self._settings, nprocs=self.nprocs.value, out=None, precompile=False, steps=steps, **boxes
        )

    def choose(self, settings: Settings) -> None:
        self.bucketing.value, self.nprocs.value = settings.bucketing, settings.nprocs
        self.bf16.value = bool(settings.bf16)
        self._settings = settings

    def reflect(self, running: bool, stopping: bool, forecast: str) -> None:
        for button in (self.run, self.tune, self.precompile):
            button.disabled = running or self._why_fixed is not None
        self._forecast.value = forecast
        self.stop.disabled = not running
        self.stop.description = "Kill" if running and stopping else "Stop"
