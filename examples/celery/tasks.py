"""A Celery application with default settings, but for the two that switch its events on.

Run as a program, it sends a burst of tasks.
"""

import os
import time

from celery import Celery

app = Celery("tasks", broker=os.environ.get("AMQP_URL", "amqp://localhost"))
app.conf.task_send_sent_event = True
app.conf.worker_send_task_events = True


@app.task(name="work")
def work(seconds: float) -> None:
    time.sleep(seconds)


if __name__ == "__main__":
    for _ in range(100):
        work.delay(1)
