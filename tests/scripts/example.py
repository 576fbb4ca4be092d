"""Runs an example as it is, and saves its trained state. The arguments are the example's path and its own.

Under `everstep run` it waits for a killed replica after step 3. Alone, plain PyTorch replaces `Job`.
"""

import os
import runpy
import sys
from pathlib import Path

import torch
from quorums import wait_for_replicas
from reference import ReferenceJob, collect_state

import everstep.trainer

IS_LAUNCHED = "EVERSTEP_RUN_DIR" in os.environ
OUTPUT_DIRECTORY = Path(os.environ.get("EVERSTEP_RUN_DIR", "."))


class RecordingJob(everstep.trainer.Job if IS_LAUNCHED else ReferenceJob):
    def __init__(self, model, optimizer, *arguments, **options):
        super().__init__(model, optimizer, *arguments, **options)
        self._recorded = model, [optimizer]

    def steps(self, total):
        if not IS_LAUNCHED:
            self._save("initial.pt")
        for step in super().steps(total):
            yield step
            if IS_LAUNCHED and step.number == 3:
                wait_for_replicas(self, 2)
        self._save("final.pt")

    def _save(self, file_name):
        state = collect_state(*self._recorded)
        if self.is_leader:
            torch.save(state, OUTPUT_DIRECTORY / file_name)


everstep.trainer.Job = RecordingJob
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
