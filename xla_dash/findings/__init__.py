"""Pure functions from a run's record to what went wrong in it. All share one signature."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from xla_dash.findings import endings, growth, hangs, losses, recompiles, stalls, weights
from xla_dash.findings.finding import Finding
from xla_dash.record.reader import Record

Finder = Callable[[Record], Iterator[Finding]]

# These end a run or spoil its result, so they come first, in this order.
FAULTS: list[Finder] = [
    endings.find_cause_of_end,
    hangs.find_rank_hang,
    weights.find_off_device,
    weights.find_stale_optimizer,
    weights.find_untied_weights,
    losses.find_bad_loss,
    losses.find_lost_updates,
    losses.find_unsharded_data,
]
# These cost time or memory, and are ranked by how much.
COSTS: list[Finder] = [
    recompiles.find_missing_boundary,
    recompiles.find_shape_change,
    recompiles.find_value_in_graph,
    stalls.find_host_reads,
    stalls.find_cpu_fallback,
    stalls.find_input_bound,
    growth.find_host_ram_growth,
]


def find_all(record: Record) -> list[Finding]:
    def share_lost(finding: Finding) -> float:
        time = (finding.seconds or 0) / max(record.seconds, 1e-3)
        return max(time, (finding.bytes or 0) / record.manifest.host_limit_bytes)

    costs = sorted((finding for finder in COSTS for finding in finder(record)), key=share_lost, reverse=True)
    return [*(finding for finder in FAULTS for finding in finder(record)), *costs]
