"""A Celery application with default settings: early acks, no events, and one periodic task.

Run as a program with FIRST SECONDS..., it sends one job of each length.
"""

import os
import sys
from pathlib import Path

import jobs
from celery import Celery

app = Celery("site", broker=os.environ["AMQP_URL"])
app.conf.beat_schedule = {"clean-up": {"task": "clean_up", "schedule": 15}}

job = app.task(name="job")(jobs.run)


@app.task(name="clean_up")
def clean_up() -> None:
    Path(f"{os.environ['RECORD_FILE']}.cleaned-up").touch()


if __name__ == "__main__":
    for number, seconds in enumerate(sys.argv[2:], start=int(sys.argv[1])):
        job.delay(number, jobs.now(), float(seconds))
