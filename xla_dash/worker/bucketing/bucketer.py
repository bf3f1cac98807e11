"""Pads a model's inputs as it is called, and trims its outputs, so that the loop never sees padding."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from xla_dash.worker import xla
from xla_dash.worker.bucketing import forecast, rehearsal, trimming
from xla_dash.worker.bucketing.inputs import Axis, Fills, Inputs, pad, size_of
from xla_dash.worker.bucketing.plan import Sizes, power_of_two, round_up
from xla_dash.worker.bucketing.planner import InSession, Planner

if TYPE_CHECKING:
    from xla_dash.worker.session import Session


@dataclass(frozen=True)
class _Recipe:
    fills: Fills
    growth: rehearsal.Growth


class _NotInert(Exception):
    """Padding this axis would change the result, or gain nothing. The message says which."""


class _Inconclusive(Exception):
    """This batch cannot show whether padding is inert. Another may."""


@dataclass
class _Site:
    """What is known about one way of calling one model."""

    extremes: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)
    planners: dict[tuple[Axis, ...], Planner] = field(default_factory=dict)
    # None marks an edge that the model cannot take, such as one past its last position.
    recipes: dict[tuple[Axis, int], _Recipe | None] = field(default_factory=dict)
    refused: set[Axis] = field(default_factory=set)
    expected_to_vary: bool | None = None
    # Two rows of an early batch, on the host.
    witness: list[torch.Tensor] | None = None

    def varying(self, tensors: list[torch.Tensor]) -> list[Axis]:
        """Lengths that have changed between calls, grouped where they have always changed alike."""
        groups: dict[tuple[int, int, int], list[tuple[int, int]]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            for dimension, size in enumerate(tensor.shape[1:], start=1):
                least, most = self.extremes.get((index, dimension), (size, size))
                least, most = self.extremes[index, dimension] = min(least, size), max(most, size)
                if least != most:
                    groups[size, least, most].append((index, dimension))
        return [tuple(group) for group in groups.values()]


class _Call:
    """One call of a model, with its inputs on the host."""

    def __init__(
        self,
        function: Callable[..., Any],
        model: torch.nn.Module,
        inputs: Inputs,
        hosted: list[torch.Tensor] | None = None,
    ) -> None:
        self._function, self._model, self._inputs, self._hosted = function, model, inputs, hosted
        self._reference: tuple[list[torch.Tensor], list[Any]] | None = None

    @property
    def hosted(self) -> list[torch.Tensor]:
        if self._hosted is None:
            xla.compute(self._inputs.tensors)
            self._hosted = list(map(xla.host_copy, self._inputs.tensors))
        return self._hosted

    @property
    def lengths(self) -> torch.Tensor | None:
        if "attention_mask" not in self._inputs.names:
            return None
        return self.hosted[self._inputs.names.index("attention_mask")].flatten(1).sum(1)

    def _rehearse(self, tensors: list[torch.Tensor]) -> list[Any]:
        return rehearsal.rehearse(self._function, self._model, *self._inputs.rebuild(tensors))

    def sample(self) -> list[torch.Tensor]:
        """The shortest row and the longest."""
        lengths, count = self.lengths, len(self.hosted[0])
        order = list(range(count)) if lengths is None else lengths.argsort(stable=True).tolist()
        rows = [order[0], order[-1]][:count]
        return [tensor[rows] for tensor in self.hosted]

    def _plain(self) -> tuple[list[torch.Tensor], list[Any]]:
        """A sample and its outputs; all the rows, if the sample gives no usable loss."""
        if self._reference is None:
            try:
                sample = self.sample()
                self._reference = sample, self._rehearse(sample)
            except Exception:
                self._reference = None
            if self._reference is None or not _has_usable_losses(self._reference[1]):
                self._reference = self.hosted, self._rehearse([tensor.clone() for tensor in self.hosted])
        return self._reference

    def find_recipe(self, axis: Axis, edge: int, witness: list[torch.Tensor] | None = None) -> _Recipe | None:
        is_rows = axis == self._inputs.rows()
        if rehearsal.has_batch_norm(self._model):
            raise _NotInert("BatchNorm would count the padding")
        try:
            sample, plain = self._plain()
        except Exception as error:
            raise _NotInert(f"the model could not be tried out on the host ({str(error)[:120]})") from error
        if any(map(trimming.is_opaque, plain)):
            raise _NotInert("the model returns an object from which xla_dash cannot remove the padding")
        if not _has_usable_losses(plain):
            raise _Inconclusive
        if is_rows and all(torch.equal(tensor[0], tensor[-1]) for tensor in sample):
            # A mean over equal rows, or one row, is the same with one more. Rows that differ must agree too.
            if witness is None:
                raise _Inconclusive
            if not _Call(self._function, self._model, self._inputs, witness).find_recipe(axis, edge):
                return None
        size = size_of(axis, sample)
        tried = size + 1 if is_rows else edge
        ran = False
        for fills in self._inputs.fill_candidates(axis, self._model):
            try:
                padded = self._rehearse(pad(sample, axis, tried, fills))
            except Exception:
                continue
            ran = True
            growth = rehearsal.compare(plain, padded, size, tried)
            if growth is None:
                continue
            first = next((i for i, leaf in enumerate(plain) if isinstance(leaf, torch.Tensor)), None)
            if torch.is_grad_enabled() and first in dict(growth) and not any(map(rehearsal.is_loss, plain)):
                raise _NotInert("the loss is computed outside the model, from an output of that size")
            return _Recipe(fills, growth)
        if ran:
            raise _NotInert(
                "padding changes the model's output, as when there is no mask or the loss counts it"
            )
        return None


def _has_usable_losses(outputs: list[Any]) -> bool:
    return all(bool(leaf.isfinite()) for leaf in outputs if rehearsal.is_loss(leaf))


class Bucketer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sites: weakref.WeakKeyDictionary[torch.nn.Module, dict[Any, _Site]] = (
            weakref.WeakKeyDictionary()
        )
        self._loader: Callable[[], Any] = lambda: None

    def follow_loaders(self) -> None:
        """The loader that was opened last is the one whose batches come next."""
        xla.remember_uploads(self._session.patcher)

        @self._session.patcher.wrap(torch.utils.data.DataLoader, "__iter__")
        def iterate(original: Callable[[Any], Any], loader: Any) -> Any:
            self._loader = weakref.ref(loader)
            return original(loader)

    def new_planner(self, training: bool) -> Planner:
        planner = Planner(InSession(self._session, training))
        self._session.patcher.callback(planner.publish)
        return planner

    def _forecast(self, first: Sizes) -> tuple[list[Sizes], int]:
        loader = self._loader()
        batches = forecast.batch_sizes(loader, first) if loader is not None else []
        return batches, len(loader) if batches else 0

    def call(self, function: Callable[..., Any], model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        try:
            padded = self._pad(function, model, args, kwargs)
        except Exception as error:
            self._session.note(
                f"Bucketing left a batch alone. Please report this fault of xla_dash: {error!r}"
            )
            padded = None
        if padded is None:
            return function(*args, **kwargs)
        (args, kwargs), true_sizes = padded
        self._session.probe.batch_padded(args, kwargs)
        return trimming.trim(function(*args, **kwargs), true_sizes)

    def _pad(
        self, function: Callable[..., Any], model: torch.nn.Module, args: Any, kwargs: Any
    ) -> tuple[Any, dict[int, dict[int, int]]] | None:
        if xla.is_spmd():
            self._session.note("Bucketing does not pad under SPMD: a padded batch would lose its sharding.")
            return None
        inputs = Inputs.of(args, kwargs)
        tensors = inputs.tensors
        # An input that carries a gradient is another model's output, and a wanted cache must stay true.
        if (
            not tensors
            or kwargs.get("use_cache")
            or any(t.requires_grad or not xla.on_device(t) for t in tensors)
        ):
            return None
        key = (inputs.signature, model.training, torch.is_grad_enabled())
        site = self._sites.setdefault(model, {}).setdefault(key, _Site())
        varying = site.varying(tensors)
        if obstacle := inputs.obstacle():
            if torch.is_grad_enabled():
                self._session.note(f"Bucketing cannot pad what {type(model).__name__} is given: {obstacle}.")
            return None

        call = _Call(function, model, inputs)
        if site.witness is None and len(tensors[0]) > 1 and not any(xla.pending(tensors)):
            site.witness = call.sample()
        axes = (inputs.rows(), *self._length_axes(site, call, inputs.text_axes(model), varying))
        sizes = tuple(size_of(axis, tensors) for axis in axes)
        if axes not in site.planners:
            site.planners[axes] = self.new_planner(torch.is_grad_enabled())
            site.planners[axes].expect(*self._forecast(sizes))
        planner = site.planners[axes]
        refusals = -1
        while refusals != len(site.refused):  # A refusal changes which buckets fit.
            refusals = len(site.refused)
            proposed = planner.propose(sizes, tuple(axis not in site.refused for axis in axes))
            edges = tuple(
                self._verified_edge(site, call, inputs, *axis_size_edge)
                for axis_size_edge in zip(axes, sizes, proposed, strict=True)
            )
        planner.accept(sizes, edges)
        if edges == sizes:
            return None

        hosted = call.hosted
        true_sizes: dict[int, dict[int, int]] = defaultdict(dict)
        for axis, size, edge in zip(axes, sizes, edges, strict=True):
            if edge > size and (recipe := site.recipes[axis, edge]):
                hosted = pad(hosted, axis, edge, recipe.fills)
                for leaf, dimension in recipe.growth:
                    true_sizes[leaf][dimension] = size
        return inputs.rebuild([tensor.to(tensors[0].device) for tensor in hosted]), true_sizes

    def _length_axes(self, site: _Site, call: _Call, text: list[Axis], varying: list[Axis]) -> list[Axis]:
        changed = {place for axis in varying for place in axis}
        if not text or changed - {place for axis in text for place in axis}:
            return varying
        if site.expected_to_vary is None:
            # Padding to a batch's longest row gives itself away, which spares the first batch a compile.
            lengths, width = call.lengths, size_of(text[0], call.hosted)
            assert lengths is not None
            ragged = int(lengths.min()) < int(lengths.max()) == width
            site.expected_to_vary = ragged and (
                width % 16 != 0 or len({sizes[1] for sizes in self._forecast((len(lengths), width))[0]}) > 1
            )
        return [axis for axis in text if site.expected_to_vary or changed & set(axis)]

    def _verified_edge(
        self, site: _Site, call: _Call, inputs: Inputs, axis: Axis, size: int, wanted: int
    ) -> int:
        """`wanted`, or a smaller edge if the model cannot take it, or `size` if padding is not inert."""
        fallbacks = {wanted, power_of_two(size), round_up(size, 64), round_up(size, 10), round_up(size, 8)}
        for edge in sorted((edge for edge in fallbacks if size < edge <= wanted), reverse=True):
            if (axis, edge) not in site.recipes:
                self._session.rehearsing = True
                try:
                    site.recipes[axis, edge] = call.find_recipe(axis, edge, site.witness)
                except _Inconclusive:
                    return size
                except _NotInert as reason:
                    site.refused.add(axis)
                    index, dimension = axis[0]
                    what = (
                        f"dimension {dimension} of `{inputs.names[index]}`" if dimension else "short batches"
                    )
                    self._session.note(f"Bucketing leaves {what} alone: {reason}.")
                    return size
                finally:
                    self._session.rehearsing = False
            if site.recipes[axis, edge]:
                return edge
        return size
