"""Why two steps did not share a graph: the first operation in which their traces differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from xla_dash.places import Site
from xla_dash.record.schema import ClueKind
from xla_dash.units import counted
from xla_dash.worker.inquiry.tracing import Operation, Shape, Trace, describe_call, describe_shapes

# Their scalars, a learning rate among them, become inputs of the graph and are never to blame.
_ARITHMETIC = frozenset(
    "add radd iadd sub rsub isub mul rmul imul div rdiv idiv truediv rtruediv itruediv lerp addcmul addcdiv"  # noqa: SIM905
    " lt le gt ge eq ne where fill full full_like masked_fill clamp tensor as_tensor new_tensor".split()
)


class Difference(NamedTuple):
    kind: ClueKind
    site: Site
    subject: str
    before: str = ""
    after: str = ""


def _by_line(trace: Trace) -> dict[tuple[str, Site], list[Operation]]:
    grouped = defaultdict(list)
    for operation in trace.operations:
        grouped[operation.name, operation.site].append(operation)
    return grouped


def _spoken(name: str) -> str:
    return "indexing" if name.endswith("etitem__") else name.strip("_")


def _paired(old: Trace, new: Trace) -> Iterator[tuple[Operation | None, Operation, tuple[int, int]]]:
    """Each operation with its earlier self, and how often its line ran it then and now."""
    before, after = _by_line(old), _by_line(new)
    remaining = {key: iter(operations) for key, operations in before.items()}
    for operation in new.operations:
        key = (operation.name, operation.site)
        counts = (len(before.get(key, ())), len(after[key]))
        yield next(remaining[key]) if counts[0] == counts[1] else None, operation, counts
    for key in (key for key in before if key not in after):
        yield None, before[key][0], (len(before[key]), 0)


def source_of_batch(old: Trace, new: Trace, changed: set[Shape]) -> Difference | None:
    """The first operation to make or take a tensor of one of the batch's `changed` shapes."""
    for earlier, operation, _ in _paired(old, new):
        touches = changed & {operation.output, *operation.inputs}
        if earlier and touches and (earlier.output, earlier.inputs) != (operation.output, operation.inputs):
            return Difference("batch-shape", operation.site, "")
    return None


def first_difference(old: Trace, new: Trace) -> Difference | None:
    """For two steps whose batches had the same shapes."""
    doubtful = None
    for earlier, operation, counts in _paired(old, new):
        site, name = operation.site, _spoken(operation.name)
        if earlier is None:
            return Difference("branch", site, name, *(counted(count, "time") for count in counts))
        # An upload's shape matters only once it is used: bucketing may pad it first.
        if operation.inputs and earlier.output != operation.output:
            return Difference("inner-shape", site, name, describe_shapes(earlier), describe_shapes(operation))
        if (
            earlier.values != operation.values
            and earlier.output == operation.output
            and name not in _ARITHMETIC
        ):
            found = Difference("argument", site, name, describe_call(earlier), describe_call(operation))
            changed = [
                now for then, now in zip(earlier.values, operation.values, strict=False) if then != now
            ]
            # Whole numbers are always compiled in. Only some operators do that with a fraction.
            if any("." not in value.replace("...", "") and "e-" not in value for value in changed):
                return found
            doubtful = doubtful or found
    return doubtful
