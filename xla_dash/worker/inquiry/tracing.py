"""Lists a step's tensor operations, each with its line and with what it made the device do.

It keeps shapes and words, never a tensor: a live tensor would be an output of the step's graph.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from xla_dash import places
from xla_dash.places import Site
from xla_dash.record.schema import ClueKind
from xla_dash.units import format_shape
from xla_dash.worker import xla

_MOST_OPERATIONS = 50_000
_MOST_ITEMS = 8
_READS = {
    "tolist",
    "numpy",
    "__array__",
    "__repr__",
    "__format__",
    "item",
    "__bool__",
    "__float__",
    "__int__",
}
_COPIES = {"cpu", "to", "copy_", "__setitem__", "type", "type_as"}
# Our frames that only pass the target's own call on.
_WRAPPERS = ("/worker/patching.py", "/frameworks/plain.py", "/worker/inquiry/tracing.py")

Shape = tuple[int, ...]


class Operation(NamedTuple):
    name: str
    site: Site
    # Of its device arguments. An upload has none.
    inputs: tuple[Shape, ...]
    # Its other arguments, as they would be typed.
    values: tuple[str, ...]
    output: Shape


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)
    # Seconds for each (kind, site, function or operator). None where a compile spoilt the timing.
    trips: dict[tuple[ClueKind, Site, str], float | None] = field(default_factory=dict)


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and xla.on_device(value)


def _spell(value: Any, inputs: list[Shape]) -> str:
    if _is_on_device(value):
        inputs.append(tuple(value.shape))
    if isinstance(value, slice):
        ends = (value.start, value.stop, *([] if value.step is None else [value.step]))
        return ":".join("" if end is None else _spell(end, inputs) for end in ends)
    if isinstance(value, list | tuple):
        return ", ".join(_spell(item, inputs) for item in value[:_MOST_ITEMS])
    if value is Ellipsis:
        return "..."
    return repr(value) if isinstance(value, int | float | torch.dtype | None) else "_"


def describe_call(operation: Operation) -> str:
    given = ", ".join(value for value in operation.values if value != "_")
    if operation.name.endswith("etitem__"):
        return f"[{given}]"
    return f"{operation.name.strip('_')}({given})" if given else describe_shapes(operation)


def describe_shapes(operation: Operation) -> str:
    return format_shape(list(operation.output)) or "a scalar"


def _is_ours(frame: FrameType) -> bool:
    for file, _ in places.outwards(frame):
        if (owner := places.owner_of(file)) != "machinery" and not file.endswith(_WRAPPERS):
            return owner == "xla_dash"
    return False


def _in_step_closure(frame: FrameType | None) -> bool:
    """torch-xla's own way to read a value."""
    while frame is not None and frame.f_code.co_name != "_run_step_closures":
        frame = frame.f_back
    return frame is not None


class Tracer(TorchFunctionMode):
    def __init__(self, is_training: Callable[[], bool], on_fault: Callable[[Exception], None]) -> None:
        super().__init__()
        self.trace: Trace | None = None
        self.on_tensor: Callable[[torch.Tensor, Site], None] | None = None
        self._is_training = is_training
        self._on_fault = on_fault
        self._is_pushed = False

    def start(self) -> bool:
        """Refuses where it would disturb another mode's place on the stack, or make dynamo compile again."""
        dynamo = sys.modules.get("torch._dynamo.utils")
        others = [mode for mode in _get_current_function_mode_stack() if mode is not self]
        if (dynamo and dynamo.counters.get("frames")) or not all(
            isinstance(m, DeviceContext) for m in others
        ):
            return False
        if not self._is_pushed:
            self.__enter__()
        self._is_pushed, self.trace = True, Trace()
        return True

    def stop(self) -> None:
        """From within an operation the mode cannot be taken off. It then idles until the next call."""
        self.trace = self.on_tensor = None
        if self._is_pushed and _get_current_function_mode_stack()[-1:] == [self]:
            self.__exit__(None, None, None)
            self._is_pushed = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, trace, name = kwargs or {}, self.trace, getattr(function, "__name__", "")
        if trace is None or name in ("__get__", "__set__") or len(trace.operations) >= _MOST_OPERATIONS:
            return function(*args, **kwargs)
        before = xla.graphs_launched(), xla.fallbacks(), time.perf_counter()
        result = function(*args, **kwargs)
        try:
            # Not our own frame: holding that would be a cycle, which keeps `args` and `result` alive.
            frame = sys._getframe(1)
            if not _is_ours(frame):
                with torch._C.DisableTorchFunction():
                    self._note(trace, frame, name, args, kwargs, result, *before)
        except Exception as error:
            self.trace = None
            self._on_fault(error)
        return result

    def _note(
        self,
        trace: Trace,
        frame: FrameType,
        name: str,
        args: Any,
        kwargs: dict[str, Any],
        result: Any,
        launched: tuple[int, int],
        fallbacks: dict[str, int],
        began: float,
    ) -> None:
        seconds, now_launched = time.perf_counter() - began, xla.graphs_launched()
        site = places.site_of(places.outwards(frame))
        inputs: list[Shape] = []
        values = [_spell(value, inputs) for value in args]
        values += [f"{key}={text}" for key, value in kwargs.items() if (text := _spell(value, inputs)) != "_"]
        output = (
            args[0]
            if name == "__setitem__"
            else result[0]
            if isinstance(result, tuple) and result
            else result
        )
        if _is_on_device(output) and self._is_training():
            trace.operations.append(Operation(name, site, tuple(inputs), tuple(values), tuple(output.shape)))
        if self.on_tensor and isinstance(output, torch.Tensor):
            self.on_tensor(output, site)

        fell = [operator for operator, count in xla.fallbacks().items() if count != fallbacks.get(operator)]
        copied = name in _COPIES and isinstance(output, torch.Tensor) and output.is_cpu
        trip: tuple[ClueKind, Site, str]
        if operators := [operator for operator in fell if operator != xla.SCALAR_READ]:
            trip = ("fallback", site, operators[0])
        elif inputs and (fell or name in _READS or copied) and not _in_step_closure(frame):
            trip = ("cut" if now_launched != launched else "stall", site, name)
        else:
            return
        so_far = trace.trips.get(trip, 0.0)
        trace.trips[trip] = None if so_far is None or now_launched[0] != launched[0] else so_far + seconds
