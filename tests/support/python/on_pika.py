"""A worker that polls, as Symfony's do, or with the argument `auto-ack` one that never acks."""

import json
import os
import queue
import signal
import sys
import threading

import jobs
import pika


def run(body: bytes) -> None:
    job = json.loads(body)
    jobs.run(job["id"], job["sent"], job["work_ms"] / 1000)


stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())
connection = pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"]))
channel = connection.channel()

if "auto-ack" in sys.argv:
    taken: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    channel.basic_consume("orders", lambda _c, _m, _p, body: taken.put(body), auto_ack=True)
    while not stop.is_set():
        connection.process_data_events(time_limit=0.1)
        if not taken.empty():
            run(taken.get())
else:
    while not stop.is_set():
        method, _, body = channel.basic_get("orders")
        if method and body:
            run(body)
            channel.basic_ack(method.delivery_tag or 0)
        else:
            stop.wait(1)
connection.close()
