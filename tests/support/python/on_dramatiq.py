"""The jobs as a Dramatiq actor, with default settings."""

import os

import dramatiq
import jobs
from dramatiq.brokers.rabbitmq import RabbitmqBroker

dramatiq.set_broker(RabbitmqBroker(url=os.environ["AMQP_URL"]))
job = dramatiq.actor(jobs.run)

if __name__ == "__main__":
    jobs.send(lambda args, delay: job.send_with_options(args=args, delay=delay * 1000 or None))
