# `docker compose up` sends a trickle with bursts, and queuepace scales the workers to keep the SLA.
# `docker compose exec queuepace queuepace dashboard` prints a link to watch it.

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
    build: { context: ., target: queuepace }
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    # To run as an ordinary user, add the group that `stat -c %g /var/run/docker.sock` prints:
    # user: "65532:GROUP"
    environment:
      QUEUEPACE_BROKER: &broker amqp://demo:demo-password@rabbitmq
      QUEUEPACE_LISTEN: 0.0.0.0:7467
    ports:
      - 127.0.0.1:${DASHBOARD_PORT-7467}:7467
    volumes:
      - /var/run/docker.sock:/var/run/docker.sock
      # The history, pauses and the token.
      - state:/var/lib/queuepace
    depends_on: &broker-is-up
      rabbitmq: { condition: service_healthy }

  worker:
    image: queuepace-examples
    build: { context: ., target: examples }
    labels:
      queuepace.queue: orders
      queuepace.sla: p95 < 5s
      queuepace.min: "0"
      queuepace.max: "20"
    # Time to finish a message when Compose itself stops a worker, as in a redeploy.
    stop_grace_period: 5m
    environment:
      AMQP_URL: *broker
      QUEUE: orders
      RECORD_QUEUE: records
      # Optional: exact critical times from the worker, in place of queuepace's estimate.
      REPORT: "1"
    depends_on: *broker-is-up

  producer:
    image: queuepace-examples
    command: producer bursts --rate 1 --peak 40 --burst 4s --period 30s --duration 1m
    init: true
    environment:
      AMQP_URL: *broker
      QUEUE: orders
      RECORD_QUEUE: records
    # The worker's build makes this image; the producer only runs it.
    pull_policy: never
    depends_on: *broker-is-up

volumes:
  state:
