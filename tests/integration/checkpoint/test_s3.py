"""Checkpoints in a real S3 server (SeaweedFS), on loopback. `make s3-server` installs it."""

import json
import os
import shutil
import socket
import subprocess
import uuid
from contextlib import ExitStack, suppress

import fsspec
import pytest
from harness import ROOT, kills, wait_until
from saving import Training, restored, saved_steps

from everstep.checkpoint import CheckpointError

WEED = shutil.which("weed", path=f"{ROOT / 'build/s3/bin'}:{os.environ['PATH']}")
KEY, SECRET = "dummy-key", "dummy-secret"

pytestmark = pytest.mark.skipif(not WEED, reason="SeaweedFS is not installed")


def find_free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s3")
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (directory / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3", "-s3.port.iceberg=0"]
    options += [
        "-s3.config=users.json",
        "-volume.max=100",
        "-master.volumeSizeLimitMB=64",
        "-master.raftHashicorp",
    ]
    command = [
        WEED,
        "server",
        f"-dir={directory}",
        *options,
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }

    def is_up():
        assert server.poll() is None, (directory / "log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
            return True

    with (
        (directory / "log").open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
        pytest.MonkeyPatch.context() as patches,
    ):
        try:
            for name, value in variables.items():
                patches.setenv(name, value)
            wait_until(is_up, "the S3 server")
            fsspec.filesystem("s3").mkdir("bucket")
            yield variables
        finally:
            server.kill()


@pytest.fixture
def url(environment, everstep):
    everstep.environment = environment
    return f"s3://bucket/{uuid.uuid4().hex}"


def test_a_killed_job_resumes_from_s3_in_a_new_run_directory(everstep, clean_run, url):
    settings = (
        f"checkpoint.dir={url}",
        "checkpoint.every_steps=4",
        "checkpoint.keep=1",
        "checkpoint.deltas=1",
    )
    (everstep.directory / "pause").touch()
    first = everstep.train(*settings, kills((None, 8, "publish")), saved=[4, 8], pause_after=10)
    first.wait_for_event("saved", 2)
    first.kill_everything()
    assert len(first.events("injected")) == 1
    run = everstep.train(*settings, "replicas=2", saved=[12])
    run.assert_same_as(clean_run("ranks_per_replica=1"))
    assert [(event["tier"], event["step"]) for event in run.events("restored")] == [("storage", 8)]
    assert saved_steps(url) == [4, 8, 12, 14]
    assert len(fsspec.filesystem("s3").find(url, refresh=True)) == 4 * 2 + 1  # with the origin of branch 1
    assert everstep.command("checkpoint", "verify", run.dir).succeeded().stdout.count("whole") == 2
    everstep.command("checkpoint", "export", url, "weights.safetensors").succeeded()
    assert not any(SECRET.encode() in path.read_bytes() for path in run.dir.rglob("*") if path.is_file())


def test_corrupt_objects_are_skipped(url):
    s3 = fsspec.filesystem("s3")
    digests = Training(width=1200).train_and_save(url, [1, 2, 3, 4, 5], keep=5)  # of several chunks
    s3.invalidate_cache()
    files = sorted(s3.glob(f"{url}/*/rank-0.data"))
    s3.pipe(files[4], s3.cat(files[4])[:1000])
    s3.rm(files[3])
    assert (saved_steps(url), restored(url, width=1200)) == ([1, 2, 3, 4, 5], (3, digests[3]))
    for file in files[:2]:
        s3.pipe(file, s3.cat(file)[:1000])
    with pytest.raises(CheckpointError, match="no checkpoint is valid"):
        restored(url, width=1200)


def test_wrong_credentials_are_an_error_not_an_empty_listing(everstep, environment, url):
    everstep.environment = environment | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert not everstep.train(f"checkpoint.dir={url}").failed(2, "can't write s3://").dir.exists()
    everstep.command("checkpoint", "list", url).failed(2, "can't list s3://")
