# `docker compose up -d` starts it, and `docker compose run --rm send` sends a burst of tasks.
# Look at it with `docker compose exec queuepace queuepace status`.

services:
  rabbitmq:
    image: rabbitmq:4-management
    environment:
      RABBITMQ_DEFAULT_USER: demo
      RABBITMQ_DEFAULT_PASS: demo-password
    healthcheck:
      test: ["CMD", "bash", "-c", "</dev/tcp/127.0.0.1/5672"]
      interval: 2s
      retries: 90

  queuepace:
    image: queuepace
    build: { context: ../.., target: queuepace }
    environment:
      QUEUEPACE_BROKER: &broker amqp://demo:demo-password@rabbitmq
    volumes:
      - /var/run/docker.sock:/var/run/docker.sock
    depends_on: &broker-is-up
      rabbitmq: { condition: service_healthy }

  worker:
    build: .
    labels:
      queuepace.queue: celery
      queuepace.sla: p95 < 20s
      queuepace.min: "0"
      queuepace.celery_events: "true"
    # Celery acks a task as it starts, so one that is killed in a redeploy is lost.
    stop_grace_period: 30m
    environment:
      AMQP_URL: *broker
    depends_on: *broker-is-up

  send:
    build: .
    command: ["python3", "tasks.py"]
    profiles: [send]
    environment:
      AMQP_URL: *broker
