"""The inventory file, the platforms and the placement table of a dry run."""

import io

import pytest
from rich.console import Console

from everstep.configs.derived import get_controller_config
from everstep.configs.loader import load_settings, to_yaml
from everstep.launch.inventory import Location, get_location, print_placement, read_inventory
from everstep.recovery.errors import InputError


@pytest.mark.parametrize(
    ("overrides", "ranks", "spares", "hosts", "spec"),
    [
        ("platform=gb200 replicas=512", 64, 11, 9414, (16, 1, 1)),
        ("platform=gb300 replicas=1", 64, 0, 18, (16, 1, 1)),
        ("platform=catalina replicas=50", 64, 1, 51 * 36, (32, 1, 1)),
        ("platform=clemente replicas=16 ranks_per_replica=8", 8, 8, 54, (2, 1, 8)),
        ("platform=vera_rubin replicas=3 ranks_per_replica=2", 2, 0, 18, (1, 2, 32)),
        ("platform=gb200 replicas=2 hosts=36", 64, 0, 36, (16, 1, 1)),
        ("platform=h100 replicas=100", 8, 2, 102, (1, 1, 1)),
        ("platform=laptop replicas=3", 1, 0, 1, (1, 3, 3)),
    ],
)
def test_a_platform_determines_ranks_spares_and_hosts(tmp_path, overrides, ranks, spares, hosts, spec):
    settings = load_settings([*overrides.split(), "dry_run=true"])
    config = get_controller_config(settings)
    assert (config.rank_count, config.spare_count, config.host_count) == (ranks, spares, hosts)
    assert (
        config.placement_spec.host_count,
        config.placement_spec.host_capacity,
        config.placement_spec.replicas_per_rack,
    ) == spec
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert load_settings([], tmp_path / "config.yaml") == settings


def render_dry_run(*overrides):
    output = io.StringIO()
    print_placement(load_settings([*overrides, "dry_run=true"]), Console(file=output, width=200))
    return output.getvalue()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("platform=gb200 ranks_per_replica=72", "8 more than the 64 GPUs of a slice"),
        ("platform=h100 ranks_per_replica=16", "can't straddle"),
        ("platform=gb200 ranks_per_replica=6", "whole hosts of 4"),
        ("platform=gb200 replicas=3 hosts=50", "capacity for 2 of 3 replicas.*rack-2 lacks 2"),
        ("platform=gb200 replicas=9000", "at most 20000"),
        ("platform=gb900", "gb200"),
        ("lanes=3 lane_groups=[1,1]", "must add up"),
    ],
)
def test_a_job_that_does_not_fit_reports_the_shortage(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        render_dry_run(*overrides.split())


def test_a_dry_run_prints_the_placement_and_writes_nothing(everstep):
    assert "in 523 rack(s), of 9414 host(s) with 37656 GPUs. 32768 GPUs work" in render_dry_run(
        "platform=gb200", "replicas=512"
    )
    lines = [
        f"n{rack}{host:02},r{rack},[{'east' if rack < 2 else 'west'}]"
        for rack in range(3)
        for host in range(18)
    ]
    (everstep.directory / "my hosts.csv").write_text("\n".join(["host,rack,building", *lines]))
    run = everstep.start("platform=gb200", "inventory=my hosts.csv", "dry_run=true").succeeded()
    rows = [line.split() for line in run.stdout.splitlines()]
    assert rows[2] == ["[west]", "r2", "1", "n200", "...", "n215", "(16)", "n216,", "n217"]
    assert "lane_groups=[1, 1]" in run.stdout and not run.dir.exists()
    everstep.start("platform=gb200", "replicas=9", "train.global_batch_size=2304").failed(
        2, "everstep submit"
    )


def test_inventory_racks_count_only_as_nvlink_domains(tmp_path):
    (tmp_path / "a.csv").write_text("host,rack\n" + "".join(f"n{n},r{n // 4}\n" for n in range(16)))
    assert "8 working and 1 reserve" in render_dry_run(
        "platform=h100", "replicas=8", f"inventory={tmp_path}/a.csv"
    )
    (tmp_path / "a.csv").write_text("host,building\n" + "".join(f"n{n},b{n // 36}\n" for n in range(72)))
    output = render_dry_run("platform=gb200", "replicas=4", f"inventory={tmp_path}/a.csv")
    assert "lane_groups=[2, 2]" in output and "assumed" in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_inventory_accepts_common_csv_variants(tmp_path, encoding, newline):
    text = 'Building , Host,Rack,Notes\n\n# the east\n"Halle, Süd", n1.dc.example ,r1,new\n東,N2,,\n,,,\n'
    (tmp_path / "a.csv").write_text(text, encoding=encoding, newline=newline)
    inventory = read_inventory(str(tmp_path / "a.csv"))
    assert [get_location(inventory, name) for name in ("n1", "n2.dc.example", "n1.elsewhere", "n3")] == [
        ("r1", "Halle, Süd"),
        ("", "東"),
        Location(),
        Location(),
    ]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"host;rack\na;r", "with commas"),
        (b"a,r1\nb,r1", "first line"),
        (b"", "first line"),
        ("host,rack\na,r".encode("utf-16"), "not UTF-8"),
        (b"host,rack\na,r1\na,r2", "line 3 puts a in a second location"),
        (b"host,rack,building\na,r1,x\nb,r1,y", "second building"),
        (b"host,rack\n../a,r1", "host's name"),
        (b"host,rack\na,r1,east", "line 2 has more cells"),
        (b'host,rack\na,"r1\nb,r1', "unexpected end"),
    ],
)
def test_an_invalid_inventory_is_rejected_with_its_error(tmp_path, content, expected_message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=expected_message):
        read_inventory(str(tmp_path / "a.csv"))
