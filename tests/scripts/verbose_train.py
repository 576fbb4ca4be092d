"""`train.py` that prints a long line in each step, and records its progress in the current directory."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import train


class VerboseAverage(train.Average):
    def update(self, weight):
        super().update(weight)
        print(f"update {self.updates} {'.' * 1000}")
        with Path("progress").open("a") as file:
            file.write(f"{os.getpid()} {self.updates}\n")


mock.patch.object(train, "Average", VerboseAverage).start()
train.main(**json.loads(sys.argv[1]))
