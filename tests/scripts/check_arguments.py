"""Trains only if its command-line arguments equal the list in `expected_arguments.json`."""

import json
import sys
from pathlib import Path

from launch_cases import train

assert sys.argv[1:] == json.loads(Path("expected_arguments.json").read_text())
train()
