"""The console that all commands print to."""

import os
import sys

from rich.console import Console


class Terminal(Console):
    def __init__(self) -> None:
        super().__init__(highlight=False)

    def on_broken_pipe(self) -> None:
        """Discard further output, so that training continues after the reader of stdout (`| head`) exits."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
