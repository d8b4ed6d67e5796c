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
      # The tests need Debian's packages, and reach their containers by address.
      image: rust:1-bookworm
      options: --privileged
      volumes:
        - /var/lib/docker
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Start a Docker engine
        run: |
          rustup component add clippy rustfmt
          apt-get update -qq && apt-get install -qq docker.io
          dockerd >/var/log/dockerd.log 2>&1 &
          timeout 60 sh -c 'until docker info >/dev/null 2>&1; do sleep 1; done'
      - run: .ci/run
