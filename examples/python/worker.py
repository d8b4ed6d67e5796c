"""A worker that is safe to scale: on SIGTERM it finishes its message, then exits."""

import json
import os
import signal
import threading
import time

import pika
from pika.adapters.thread_safe_connection import Channel
from pika.spec import Basic, BasicProperties


def handle(channel: Channel, delivery: Basic.Deliver, _: BasicProperties, body: bytes) -> None:
    time.sleep(json.loads(body)["work_ms"] / 1000)
    # Acknowledge after the work: if this worker dies first, another one gets the message.
    channel.basic_ack(delivery.delivery_tag or 0)


stop = threading.Event()
# As PID 1 in a container, a program that has no handler never sees the signal.
signal.signal(signal.SIGTERM, lambda *_: stop.set())

broker = pika.URLParameters(os.environ.get("AMQP_URL", "amqp://localhost"))
queue = os.environ.get("QUEUE", "orders")
connection = pika.Connection(broker, on_close_callback=lambda *_: stop.set())
channel = connection.channel()
channel.queue_declare(queue, durable=True)
# One at a time: a new worker cannot help with messages that this one holds.
channel.basic_qos(prefetch_count=1)
channel.basic_consume(queue, handle)

stop.wait()
# Takes no more messages, and waits for the one in hand however long it takes.
connection.close(timeout=None)
