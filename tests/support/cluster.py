"""A job on emulated hosts that each have their own agent, network namespace and fake NVML library."""

import json

from fake_nvml import FakeHost
from harness import SCRIPTS, wait_until

from everstep.configs.loader import load_settings, to_yaml
from everstep.launch.commands.status import read_status
from everstep.launch.run_state.run_dir import RunDir

SMALL_RACKS = [
    "platform=gb200",
    "platform.gpus_per_host=1",
    "platform.hosts_per_rack=3",
    "platform.spare_hosts=1",
]


class Cluster:
    """A host's name is its rack's letter and a number. With no `network`, all are on loopback."""

    def __init__(self, everstep, network, *settings, gpus=1, delay_s=0.15, **options):
        self.everstep = everstep
        self.network = network
        self.options = options
        self._gpu_count = gpus
        self.agents = {}
        self.gpus = {}
        self._host_indices = {}
        self.dir = everstep.directory / "job"
        self._config = everstep.directory / "job.yaml"
        # `delay_s` limits the step count, because the baseline must repeat every step.
        arguments = [json.dumps({"steps": 10**9, "delay_s": delay_s} | options)]
        base_settings = [f"script={SCRIPTS / 'train.py'}", f"power.state_dir={everstep.directory / 'power'}"]
        self._config.write_text(to_yaml(load_settings([*base_settings, *settings], None, arguments)))

    def boot(self, *names):
        for name in names:
            host_index = self._host_indices.setdefault(name, len(self._host_indices))
            if self._gpu_count and name not in self.gpus:
                self.gpus[name] = FakeHost(
                    self.everstep.directory / name, self._gpu_count, clique=ord(name[0])
                )
            self.everstep.environment = self.gpus[name].environment if self._gpu_count else {}
            self.everstep.namespace = self.network and self.network.hosts[host_index].path
            address = self.network.hosts[host_index].address if self.network else "lo"
            arguments = ["--address", address, "--name", name, "--config", self._config, "--launch", "test"]
            self.agents[name] = self.everstep.begin("agent", self.dir, *arguments)
            self.agents[name].dir = self.dir
            self._wait_for_launch(self.agents[name])
        self.everstep.environment, self.everstep.namespace = {}, None

    def _wait_for_launch(self, agent):
        """Wait for the launch, so that the first host to boot runs the controller."""
        wait_until(lambda: RunDir(self.dir).is_in_use() or agent.exit_code is not None, "the launch")
        assert agent.exit_code is None, agent.stderr

    def unplug(self, *names):
        if self.network:
            for name in names:
                self.network.unplug(self._host_indices[name])

    def plug_in(self, name):
        self.network.plug_in(self._host_indices[name])

    def power_off(self, *names):
        self.unplug(*names)
        for name in names:
            self.agents.pop(name).kill_everything()

    def events(self, kind=None, **fields):
        events = next(iter(self.agents.values())).events(kind)
        return [event for event in events if event.items() >= fields.items()]

    def get_status(self):
        return read_status(RunDir(self.dir))

    def _wait_while_running(self, condition, description):
        def check_condition():
            assert not self.events("ended"), self.events("ended")
            return condition()

        return wait_until(check_condition, description)

    def wait_for_event(self, kind, count=1, **fields):
        return self._wait_while_running(lambda: self.events(kind, **fields)[count - 1 :], f"{kind} {fields}")[
            0
        ]

    def wait_for_steps(self, count=3):
        self.wait_for_event("step", len(self.events("step")) + count)

    def stop_and_compare_with_baseline(self, *layout):
        """Stop the job, and assert that every loss and the final digest equal those of a fault-free run."""
        self.everstep.command("stop", self.dir).succeeded()
        for agent in self.agents.values():
            agent.succeeded()
        summary = json.loads((self.dir / "summary.json").read_text())
        clean = self.everstep.train(*layout, **self.options, steps=summary["steps"]).succeeded()
        assert (summary["status"], summary["digest"]) == ("stopped", clean.summary["digest"])
        assert {(e["step"], e["loss"]) for e in self.events("step")} == {
            (e["step"], e["loss"]) for e in clean.events("step")
        }
