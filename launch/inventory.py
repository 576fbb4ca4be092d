"""Reads the inventory, and checks or prints how a job's replicas fit on its hosts.

The inventory is a CSV file with the rack and building of each host. `print_placement` implements
`dry_run=true` with the controller's own placement code.
"""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from rich.console import Console
from rich.table import Table
from rich.text import Text

from everstep.configs.derived import get_controller_config
from everstep.configs.schema import Settings
from everstep.recovery.controller.placement import Racks
from everstep.recovery.errors import InputError

MAX_BYTES = 64 << 20
_COLUMNS = ("host", "rack", "building")


class Location(NamedTuple):
    rack: str = ""
    building: str = ""


Inventory = dict[str, Location]


def check_host_name(name: str) -> None:
    """Raise `InputError` unless `name` is safe to use in file names."""
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > 200:
        raise InputError(
            f"a host's name may hold up to 200 letters, digits, dots and dashes, but is {name!r}"
        )


def read_inventory(file: str | None) -> Inventory:
    """Return the location of each host in `file`, or an empty inventory if `file` is `None`."""
    if file is None:
        return {}
    path = Path(file).expanduser()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB")
        with path.open(encoding="utf-8-sig", newline="") as text:
            reader = csv.reader(text, skipinitialspace=True, strict=True)
            rows = [(reader.line_num, [normalize("NFC", cell.strip()) for cell in row]) for row in reader]
        return _parse_rows([(line, row) for line, row in rows if any(row) and not row[0].startswith("#")])
    except UnicodeDecodeError:
        raise InputError(f"the inventory {path} is not UTF-8. Save it as CSV in that encoding.") from None
    except (OSError, csv.Error, InputError) as error:
        raise InputError(f"can't use the inventory {path}: {error}") from None


def get_location(inventory: Inventory, host: str) -> Location:
    """Look up `host`, ignoring case. Return an empty `Location` if it is not listed.

    If the full name is not listed, the name without its domain is tried. A `host` without a domain also
    matches a listed name with a domain, if there is exactly one.
    """
    full_name = host.casefold()
    short_name = full_name.partition(".")[0]
    locations = {name.casefold(): location for name, location in inventory.items()}
    for name in (full_name, short_name):
        if name in locations:
            return locations[name]
    matches = [location for name, location in locations.items() if name.partition(".")[0] == full_name]
    return matches[0] if len(matches) == 1 else Location()


def _parse_rows(rows: list[tuple[int, list[str]]]) -> Inventory:
    """Build the inventory from `(line_number, cells)` pairs, the first of which is the header."""
    header = [cell.casefold() for cell in rows[0][1]] if rows else []
    if "host" not in header or not {"rack", "building"} & set(header) or len(rows) < 2:
        raise InputError(
            "it needs a first line such as `host,rack,building`, with commas, and a line for each host"
        )
    inventory: Inventory = {}
    building_by_rack: dict[str, str] = {}
    for line_number, row in rows[1:]:
        if any(row[len(header) :]):
            raise InputError(f"line {line_number} has more cells than the first")
        cells = dict(zip(header, row, strict=False))
        host, rack, building = (cells.get(column, "") for column in _COLUMNS)
        try:
            check_host_name(host)
        except InputError as error:
            raise InputError(f"line {line_number}: {error}") from None
        if inventory.setdefault(host, Location(rack, building)) != (rack, building):
            raise InputError(f"line {line_number} puts {host} in a second location")
        if rack and building and building_by_rack.setdefault(rack, building) != building:
            raise InputError(
                f"line {line_number} puts the rack {rack} in a second building. Rack names must be unique."
            )
    return {
        host: Location(rack, building_by_rack.get(rack, building))
        for host, (rack, building) in inventory.items()
    }


def get_emulated_hosts(settings: Settings) -> Inventory:
    """Return the hosts of a job without `address`. They are all emulated on this machine."""
    hosts_per_rack = settings.platform.hosts_per_rack
    return {
        f"host-{index}": Location(f"rack-{index // hosts_per_rack}" if hosts_per_rack > 1 else "")
        for index in range(settings.hosts)
    }


def get_expected_hosts(settings: Settings) -> tuple[Inventory, bool]:
    """Return the hosts that the job is expected to get, and whether all their racks are known.

    A running host reads its rack from NVML. Here, hosts without a rack in the inventory are assumed to
    fill racks in order. Without an inventory, the result is the emulated hosts.
    """
    hosts_per_rack = settings.platform.hosts_per_rack
    hosts = {}
    assumed_counts = Counter[str]()  # hosts with an assumed rack, by building
    for name, (rack, building) in read_inventory(settings.inventory).items():
        if hosts_per_rack == 1:
            hosts[name] = Location("", building)
        elif rack:
            hosts[name] = Location(rack, building)
        else:
            hosts[name] = Location(f"{building}-{assumed_counts[building] // hosts_per_rack}?", building)
            assumed_counts[building] += 1
    if not hosts:
        return get_emulated_hosts(settings), False
    return hosts, assumed_counts.total() == 0


def require_capacity(settings: Settings, hosts: Inventory) -> Racks:
    """Return `hosts` as empty racks. Raise `InputError` if the working replicas do not fit on them."""
    config = get_controller_config(settings)
    racks = Racks(config.placement_spec)
    for name, (rack, building) in hosts.items():
        racks.set_host(name, rack or name, building, usable=True)
    if shortage := racks.describe_shortage(config.working_count):
        raise InputError(f"the job does not fit: {shortage}")
    return racks


def print_placement(settings: Settings, console: Console) -> None:
    """Print which replicas each rack would run, without starting anything."""
    config = get_controller_config(settings)
    expected_hosts, are_racks_known = get_expected_hosts(settings)
    racks = require_capacity(settings, expected_hosts)
    racks.assign_lane_groups(config.lane_count, config.lane_groups)
    replicas_by_rack = defaultdict(list)
    for replica in range(config.replica_count):
        if hosts := racks.find_free_hosts():
            racks.update_load(hosts, 1)
            replicas_by_rack[racks.rack_by_host[hosts[0]]].append(replica)

    table = Table("Building", "Rack", "Working", "Reserve", "Hosts", "Spare hosts", box=None, pad_edge=False)
    # Sort the racks by their first replica. Empty racks go last.
    for name in sorted(racks.by_name, key=lambda name: replicas_by_rack.get(name, [config.replica_count])[0]):
        rack = racks.by_name[name]
        replicas = replicas_by_rack.get(name, [])
        cells = (
            rack.building,
            name,
            _format_list([replica for replica in replicas if replica < config.working_count]),
            _format_list([replica for replica in replicas if replica >= config.working_count]),
            _format_list([host for host, load in rack.loads.items() if load]),
            _format_list([host for host, load in rack.loads.items() if not load]),
        )
        table.add_row(*map(Text, cells))
    Console(file=console.file, width=console.width if console.is_terminal else 10_000).print(table)

    placed_count = sum(map(len, replicas_by_rack.values()))
    host_count = len(racks.rack_by_host)
    gpus_per_host = settings.platform.gpus_per_host
    totals = (
        f"{config.working_count} working and {placed_count - config.working_count} reserve replica(s) "
        f"of {config.rank_count} rank(s), in {len(replicas_by_rack)} rack(s), of {host_count} host(s)"
    )
    if gpus_per_host:
        totals += (
            f" with {gpus_per_host * host_count} GPUs. {config.working_count * config.rank_count} GPUs work"
        )
    lines = [f"{totals}.", f"lane_groups={list(racks.lane_groups)}"]
    if shortage := racks.describe_shortage(config.replica_count):
        lines.append(f"The reserve does not fit: {shortage}")
    if not are_racks_known:
        lines.append("No inventory names these racks, so they are assumed.")
    if settings.power.budget_w and gpus_per_host:
        lines.append(
            f"The power budget is {settings.power.budget_w / gpus_per_host / host_count:.0f} W a GPU."
        )
    console.out("\n".join(lines))


def _format_list(items: Sequence[object]) -> str:
    return ", ".join(map(str, items)) if len(items) < 4 else f"{items[0]} ... {items[-1]} ({len(items)})"
