"""Jobs that keep their own record, whichever framework runs them."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path


def now() -> int:
    return round(time.time() * 1000)


def run(number: int, due: int, seconds: float) -> None:
    started = now()
    Path(f"{os.environ['RECORD_FILE']}.started-{number}").touch()
    time.sleep(seconds)
    times = {"sent": due, "started": started, "finished": now()}
    record = {"id": number, **times, "redelivered": False, "host": socket.gethostname()}
    with open(os.environ["RECORD_FILE"], "a") as file:
        file.write(json.dumps(record) + "\n")


def send(one: Callable[[tuple[int, int, float], int], object]) -> None:
    """Takes FIRST COUNT SECONDS DELAY from the command line."""
    first, count, seconds, delay = map(int, sys.argv[1:])
    for number in range(first, first + count):
        one((number, now() + delay * 1000, seconds), delay)
