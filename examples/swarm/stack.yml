# BROKER_URL=amqp://USER:PASSWORD@HOST docker stack deploy --compose-file stack.yml shop
# See docs/swarm.md.

version: "3.8"

services:
  queuepace:
    image: ${QUEUEPACE_IMAGE:-queuepace}
    environment:
      QUEUEPACE_BROKER: &broker ${BROKER_URL:?give the address of the broker}
    volumes:
      - /var/run/docker.sock:/var/run/docker.sock
      # The history and the token.
      - state:/var/lib/queuepace
    read_only: true
    cap_drop: [ALL]
    deploy:
      # One on each manager. One of them acts, and the others stand by.
      mode: global
      placement:
        constraints: [node.role == manager]

  worker:
    image: ${WORKER_IMAGE:-queuepace-examples}
    # Swarm kills a task this long after its stop signal. Keep it above your longest job, and the
    # same as drain_timeout below: then scale-in never has to wait.
    stop_grace_period: 30m
    environment:
      AMQP_URL: *broker
      QUEUE: orders
      RECORD_QUEUE: records
    deploy:
      labels:
        queuepace.queue: orders
        queuepace.sla: p95 < 1m
        queuepace.min: "0"
        queuepace.max: "10"
        queuepace.drain_timeout: 30m

volumes:
  state:
