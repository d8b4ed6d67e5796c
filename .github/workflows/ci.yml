name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      # The tests reach their containers by address, so the engine runs beside them.
      image: rust:1-bookworm
      options: --privileged
      volumes:
        - /var/lib/docker
    steps:
      - uses: actions/checkout@v4
      - name: Start a Docker engine
        run: |
          apt-get update -qq && apt-get install -qq docker.io
          dockerd >/var/log/dockerd.log 2>&1 &
          timeout 60 sh -c 'until docker info >/dev/null 2>&1; do sleep 1; done'
      - run: .ci/run
