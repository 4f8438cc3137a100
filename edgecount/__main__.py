"""`python -m edgecount`, which is also how `torchrun` starts it."""

from edgecount.cli import start

start()
