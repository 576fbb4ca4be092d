"""The planner's model of the exchange, compared with the real placement, grid and routes."""

from collections import Counter
from pathlib import Path

import pytest
from strategies import create_layout

from everstep.configs.plan import Network
from everstep.launch.planner import measured_costs
from everstep.launch.planner.exchange import Exchange
from everstep.recovery.controller.placement import PlacementSpec, Racks
from everstep.recovery.replica.plan import BUCKET_BYTES, get_lane_groups, plan_step, split_aligned
from everstep.recovery.replica.routes import plan_buckets, plan_routes

BENCHMARKS_PAGE = Path(__file__).parents[3] / "docs" / "benchmarks.md"
ITEM_SIZE = 4
MEASUREMENTS = [
    value for value in vars(measured_costs).values() if isinstance(value, measured_costs.Measurement)
]


def place_replicas(lane_count, spare_count, building_count):
    """Return the controller's lane groups, and each replica's building and group. The spares come last."""
    racks = Racks(PlacementSpec(1, 1, 1))
    for host in range(building_count * (lane_count + spare_count)):
        racks.set_host(str(host), str(host), str(host % building_count), usable=True)
    racks.assign_lane_groups(lane_count)
    buildings, groups = [], []
    for lane in range(lane_count + spare_count):
        hosts = racks.find_free_hosts()
        racks.update_load(hosts, 1)
        buildings.append(int(hosts[0]) % building_count)
        groups.append(racks.choose_lane_group(hosts[0], lane, Counter(groups)))
    return racks.lane_groups, buildings, groups


def list_messages(group_sizes, groups, gradient_bytes):
    """Return the layout, and (phase, sender, receiver, bytes) for each message of a step."""
    layout = create_layout(group_sizes, groups)
    free_lanes = {group: [] for group in range(len(group_sizes))}
    for lane, group in enumerate(get_lane_groups(group_sizes)):
        free_lanes[group].append(lane)
    lanes = [free_lanes[group].pop() if free_lanes[group] else None for group in groups]
    plan = plan_step(sum(group_sizes), group_sizes, lanes, range(len(groups)), layout)
    parts = split_aligned(gradient_bytes // ITEM_SIZE, -(-gradient_bytes // BUCKET_BYTES))[::-1]
    messages = []
    for rank in range(len(groups)):
        row_index, column_index = layout.find_position(rank)
        row = layout.rows[row_index]
        (route,), chunk_count = plan_routes(plan, rank)
        (senders,) = route.scatters
        own_index = row.index(rank)
        for bucket in plan_buckets(parts, ITEM_SIZE, layout, rank, chunk_count):
            if own_index in bucket.ranges:
                for ranges in bucket.slices:
                    messages += [("scatter", row[sender], rank, ranges[own_index]) for sender in senders]
                messages += [("gather", rank, peer, bucket.ranges[own_index]) for peer in row]
            if row_index in bucket.pieces:
                for peer in layout.columns[column_index]:
                    messages.append(("column scatter", peer, rank, bucket.pieces[row_index]))
                    messages.append(("column gather", rank, peer, bucket.pieces[row_index]))
    return layout, [
        (phase, sender, receiver, len(elements) * ITEM_SIZE)
        for phase, sender, receiver, elements in messages
        if sender != receiver
    ]


@pytest.mark.parametrize(
    ("lane_count", "spare_count", "building_count", "gradient_mib"),
    [
        (3, 1, 1, 100),
        (8, 0, 1, 700),
        (36, 1, 1, 300),
        (36, 7, 1, 20),
        (50, 2, 1, 3),
        (64, 0, 2, 200),
        (30, 0, 3, 90),
    ],
)
def test_the_model_matches_the_real_routes(lane_count, spare_count, building_count, gradient_mib):
    group_sizes, buildings, groups = place_replicas(lane_count, spare_count, building_count)
    layout, messages = list_messages(group_sizes, groups, gradient_mib << 20)
    exchange = Exchange.create(
        Network(buildings=building_count), lane_count, spare_count, 1, gradient_mib << 20
    )

    assert (exchange.row_count, exchange.column_count) == (len(layout.rows), len(layout.columns))
    assert exchange.peer_count == max(map(len, layout.rows)) + len(layout.columns[0]) - 2
    sent, received, message_counts, building_bytes = Counter(), Counter(), Counter(), Counter()
    for phase, sender, receiver, byte_count in messages:
        sent[phase, sender] += byte_count
        received[phase, receiver] += byte_count
        message_counts.update((sender, receiver))
        building_bytes[buildings[sender]] += byte_count * (buildings[sender] != buildings[receiver])

    def get_max_bytes(phase):
        return max(max(sent[phase, rank], received[phase, rank]) for rank in range(len(groups)))

    # The model assumes equal buckets, and that a replica which adds no range may own a lane.
    assert exchange.message_count == pytest.approx(max(message_counts.values()), rel=0.05)
    assert 0.999 < exchange.scatter_bytes / get_max_bytes("scatter") < 1.25
    assert exchange.gather_bytes == pytest.approx(get_max_bytes("gather"), rel=1e-3)
    column_bytes = get_max_bytes("column scatter") + get_max_bytes("column gather")
    assert exchange.column_bytes == pytest.approx(column_bytes, rel=0.15)
    assert exchange.building_bytes == pytest.approx(max(building_bytes.values()), rel=0.05)


def test_a_loss_costs_a_column_and_a_forwarded_lane():
    group_sizes, _, groups = place_replicas(36, 1, 1)
    groups.remove(len(group_sizes) - 1)  # the spare is in the first row
    layout = create_layout(group_sizes, groups)
    exchange = Exchange.create(Network(), 36, 1, 1, 1e9)
    degraded = exchange.lose_replica()
    assert degraded.column_count == len(layout.columns) == exchange.column_count - 1
    assert degraded.column_bytes - exchange.column_bytes > 1e9 / degraded.column_count
    assert degraded.duration_s > exchange.duration_s


def test_the_model_counts_the_messages_and_peers_of_the_benchmark():
    exchange = Exchange.create(Network(), 512, measured_costs.REPLICA_COUNT - 512, 64, 4.4e9)
    assert exchange.message_count == measured_costs.EXCHANGE_MESSAGE_COUNT.value
    assert exchange.peer_count == measured_costs.PEER_COUNT


@pytest.mark.parametrize("measurement", MEASUREMENTS, ids=lambda measurement: measurement.row)
def test_each_measured_cost_agrees_with_the_benchmark_results(measurement):
    prefix = f"| {measurement.row} | "
    lines = [line for line in BENCHMARKS_PAGE.read_text().splitlines() if line.startswith(prefix)]
    assert len(lines) == 1, f"docs/benchmarks.md has {len(lines)} rows named {measurement.row!r}"
    result = float(lines[0].removeprefix(prefix).split()[0].replace(",", ""))
    factor = measured_costs.MAX_DEVIATION_FACTOR
    assert result / factor <= measurement.value <= result * factor, (
        f"set this row's value in launch/planner/measured_costs.py to {result:g}"
    )
