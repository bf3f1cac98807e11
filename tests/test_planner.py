"""The planner, on a made-up clock, and the forecasts that feed it."""

import itertools
import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xla_dash.devices.cpu import Cpu
from xla_dash.settings import Settings
from xla_dash.worker.bucketing.costs import Clocks
from xla_dash.worker.bucketing.plan import MOST_GROWTH, cheapest, covers, next_edge
from xla_dash.worker.bucketing.planner import InSession, Planner


class Device:
    """A step takes 5 ms and 20 µs a position; a new shape takes `compile_seconds`."""

    given_edges = ()
    least_compile_seconds = 0
    visits_all = False

    def __init__(self, compile_seconds, total=None):
        self.compile_seconds, self.total = compile_seconds, total
        self.now, self.shapes, self.plans = Clocks(0, 0, 0), set(), []

    def clocks(self):
        return self.now

    def calls_left(self, calls):
        return self.total and self.total - calls

    def agree(self, buckets):
        return buckets

    def publish(self, plan):
        self.plans.append(plan)

    def train(self, batches, foreseen=(), free=None):
        planner = Planner(self)
        planner.expect(foreseen, 0)
        for sizes in batches:
            edges = planner.propose(sizes, free or (True,) * len(sizes))
            planner.accept(sizes, edges)
            compiling = 0 if edges in self.shapes else self.compile_seconds
            self.shapes.add(edges)
            spent = (0.005 + 2e-5 * math.prod(edges) + compiling, 0.005, compiling)
            self.now = Clocks(*map(sum, zip(self.now, spent, strict=True)))
            yield sizes, edges
        planner.publish()


def documents(count):
    rng = random.Random(0)
    return [(8, min(512, round(rng.lognormvariate(5, 0.7)))) for _ in range(count)]


@settings(deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(1, 64), st.integers(1, 600), st.integers(1, 600)), min_size=1, max_size=60
    ),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([0.01, 100]),
    st.booleans(),
)
def test_nothing_is_truncated_and_a_fixed_axis_is_never_padded(batches, free, compile_seconds, foreseen):
    for sizes, edges in Device(compile_seconds, 1000).train(batches, batches[::2] * foreseen, free):
        for size, edge, may_pad in zip(sizes, edges, free, strict=True):
            assert edge >= size if may_pad else edge == size


@given(st.lists(st.integers(1, 120), min_size=1, max_size=7), st.floats(1, 1e5))
def test_the_plan_is_the_cheapest_of_all(lengths, price):
    mix = Counter((8, length) for length in lengths)

    def cost(buckets):
        work = sum(min(math.prod(b) for b in buckets if covers(b, sizes)) * n for sizes, n in mix.items())
        return price * len(buckets) + 50 * work / len(lengths)

    *smaller, widest = sorted({(8, next_edge(length)) for length in lengths})
    choices = [
        [*some, widest] for n in range(len(smaller) + 1) for some in itertools.combinations(smaller, n)
    ]
    if math.prod(widest) <= MOST_GROWTH * 8 * max(lengths):
        assert cost(cheapest(mix, 50, (), price, math.prod)) == pytest.approx(min(map(cost, choices)))


@pytest.mark.parametrize("foreseen", [True, False])
def test_dearer_compiles_and_shorter_runs_get_fewer_buckets(foreseen):
    def buckets(compile_seconds, steps):
        device, batches = Device(compile_seconds, steps), documents(steps)
        list(device.train(batches, documents(1000) if foreseen else ()))
        assert device.plans[-1].seconds_saved > 0
        return len(device.shapes)

    assert buckets(300, 2000) < buckets(3, 2000) < buckets(3, 50_000) <= 24
    assert buckets(3, 100) < buckets(3, 2000)


def test_batching_by_tokens_stays_within_the_memory_bound():
    batches = [(4096 // length, length) for length in range(8, 257)]
    for _, edges in Device(300, 40).train(batches, batches):
        assert math.prod(edges) <= MOST_GROWTH * 4096


def test_a_forecast_never_runs_the_users_code():
    import datasets
    import torch

    from xla_dash.worker.bucketing.forecast import batch_sizes

    class Augmenting(torch.utils.data.Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            raise AssertionError

    rows = [{"input_ids": [0] * length} for length in range(1, 30)]
    loader = torch.utils.data.DataLoader
    assert max(batch_sizes(loader(rows, collate_fn=Augmenting()), (4, 20))) == (4, 29)
    table = datasets.Dataset.from_list([{**row, "labels": 1} for row in rows]).select(range(25))
    assert max(batch_sizes(loader(table), (4, 20))) == (4, 25)
    assert batch_sizes(loader(table.with_transform(Augmenting().__getitem__)), (4, 20)) == []
    assert max(batch_sizes(loader(torch.utils.data.Subset(rows, [0, 19])), (4, 20))) == (4, 20)
    assert batch_sizes(loader(rows), (4, 128)) == batch_sizes(loader(Augmenting()), (4, 20)) == []


def test_a_hosts_ranks_follow_the_first_ones_plan(tmp_path, monkeypatch):
    def agree(rank, buckets):
        monkeypatch.setattr("torch_xla.runtime.local_ordinal", lambda: rank)
        job = SimpleNamespace(nprocs=2, scratch=tmp_path, device=Cpu({}))
        return InSession(SimpleNamespace(job=job, settings=Settings()), training=True).agree(buckets)

    assert agree(1, [(8, 16)]) == []
    assert agree(0, [(8, 32), (8, 64)]) == agree(1, [(8, 16)]) == [(8, 32), (8, 64)]
