"""Two real Gloo processes on loopback. This file is also their program."""

import functools
import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import halfwatch
from modes import delayed


def fault_on_rank_1(rank):
    x = torch.full((4,), 300.0 if rank == 1 else 3.0).half()
    for _ in range(3 * rank):  # so that the receiver's op has the lower index
        x = x + 1
    square = x * x
    dist.all_reduce(square)
    return square / 2


def fault_in_the_reduction(_):
    x = torch.full((4,), 40000.0).half()
    dist.all_reduce(x)
    return x


def late_peer(rank, watch, store):
    """Rank 1 joins only once rank 0's watch has ended, so any wait for it would hang."""
    buffers = [torch.full((4,), math.nan).half() for _ in range(2)]
    if rank == 1:
        store.wait(["rank 0 is done"])
    with watch:
        work = dist.all_gather(buffers, torch.ones(4).half() * 2, async_op=True)
        torch.ones(4).exp()
        if rank == 1:
            work.wait()
    store.set("rank 0 is done", "yes")
    work.wait()


def reduced_between_planned_ops():
    x = torch.full((4,), 1.1).half()

    def run():
        y = x * 3.37
        dist.all_reduce(y)
        return y + 1

    with halfwatch.apply(halfwatch.Plan([halfwatch.Plan.Entry("*", "*")])):
        planned = run()
    return planned.tolist(), halfwatch.compare(run).ok


def functional(_, value):
    x = torch.full((4,), value).half()
    return functional_collectives.all_reduce(x * x, "sum", dist.group.WORLD) / 2


def waited_together(rank):
    """What rank 0 receives is read by no op."""
    x = torch.full((4,), math.nan if rank == 1 else 1.0)
    ops = torch.ops._c10d_functional
    with halfwatch.watch() as watch:
        sums = [ops.all_reduce(x * 2, "sum", dist.group.WORLD.group_name)]
        sums = ops.wait_tensors(sums) if hasattr(ops, "wait_tensors") else ops.wait_tensor(*sums)
    return watch.report


def tensor_parallel(mesh, value):
    """Only rank 1's columns are large."""
    weight = torch.ones(8, 8).half()
    weight[:, 4:] = value
    x = distribute_tensor(torch.full((2, 8), 30.0).half(), mesh, [Replicate()])
    up = distribute_tensor(weight, mesh, [Shard(1)])
    down = distribute_tensor(torch.full((8, 8), 0.01).half(), mesh, [Shard(0)])
    return ((x @ up).relu() @ down).full_tensor()


def fully_sharded(mesh, value):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3))).half()
    for layer, fill in zip(model, [3.75, value, 0.001], strict=True):
        torch.nn.init.constant_(layer.weight, fill)
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    result = model(torch.ones(2, 8).half())
    result.sum().backward()
    return result.detach()


WRAPPED = [functional, tensor_parallel, fully_sharded]


def watch_wrapped(rank, folder):
    mesh = dist.init_device_mesh("cpu", (2,))
    for scenario, value, batch in itertools.product(WRAPPED, (3.0, 300.0), (0, 32)):
        plain = scenario(mesh, value)
        with delayed(batch):
            result, report = halfwatch.run(functools.partial(scenario, mesh, value))
        torch.testing.assert_close(result, plain, rtol=0, atol=0, equal_nan=True)
        report.save(folder / f"{scenario.__name__}.{value}.{batch}.{rank}.json")


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    for scenario in (fault_on_rank_1, fault_in_the_reduction):
        with halfwatch.watch() as watch:
            kept = scenario(rank)
        watch.report.save(folder / f"{scenario.__name__}.{rank}.json")
    del kept
    waited_together(rank).save(folder / f"waited_together.{rank}.json")
    watch_wrapped(rank, folder)
    (folder / f"plan.{rank}.json").write_text(json.dumps(reduced_between_planned_ops()))
    watch = halfwatch.watch()
    late_peer(rank, watch, store)
    watch.report.save(folder / f"late_peer.{rank}.json")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), folder], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.fixture
def reports(folder):
    return lambda name: [halfwatch.Report.load(folder / f"{name}.{rank}.json") for rank in range(2)]


def test_the_merged_report_names_where_the_fault_began(reports):
    receiver, sender = reports("fault_on_rank_1")
    assert (receiver.rank, sender.rank) == (0, 1)
    assert receiver.first.received
    assert receiver.first.index < sender.first.index
    merged = halfwatch.merge([receiver, sender])
    assert [(f.rank, f.kind, f.op) for f in merged.findings] == [(1, "overflow", "aten::mul")]


def test_an_overflow_in_the_reduction_itself_is_found(reports):
    first = halfwatch.merge(reports("fault_in_the_reduction")).first
    assert first.op == "c10d::allreduce_"
    assert "reduce in fp32" in first.remedy


def test_a_nan_that_is_only_waited_for_is_found(reports):
    assert reports("waited_together")[0].first.received


def test_an_unfinished_collective_adds_no_wait_and_is_unobserved(reports):
    early, late = reports("late_peer")
    assert not early.first, early
    assert "had not finished" in early.unobserved[0].reason
    assert late.ok, late
    assert late.ops[-1].outputs[0].stats.max == 2


@pytest.mark.parametrize("batch", [0, 32])
@pytest.mark.parametrize(
    ("name", "op", "ranks"),
    [
        ("functional", "aten::mul", {0, 1}),
        ("tensor_parallel", "aten::mm", {1}),
        ("fully_sharded", "aten::linear", {0, 1}),
    ],
)
def test_distributed_tensors_are_watched_through_their_local_ones(name, op, ranks, batch, reports):
    healthy = halfwatch.merge(reports(f"{name}.3.0.{batch}"))
    assert healthy.ok and not healthy.warnings, healthy
    broken = halfwatch.merge(reports(f"{name}.300.0.{batch}"))
    assert not broken.unobserved, broken
    assert (broken.first.kind, broken.first.op) == ("overflow", op)
    assert broken.first.rank in ranks
    assert broken.first.source.startswith(__file__)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_plan_and_compare_take_the_reduced_values(folder, rank):
    planned, compare_is_ok = json.loads((folder / f"plan.{rank}.json").read_text())
    assert planned == pytest.approx([8.41] * 4, abs=0.01)
    assert compare_is_ok


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
