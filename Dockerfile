# docker build -t queuepace .
# docker build -t queuepace-examples --target examples .

FROM rust:1 AS build
WORKDIR /src
COPY . .
# Naming the target keeps the static flag away from procedural macros, which cannot be static.
RUN RUSTFLAGS="-C target-feature=+crt-static" cargo install --locked --path . --root /out \
    --target "$(rustc --print host-tuple)" --bin queuepace --example worker --example producer

FROM scratch AS examples
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/worker /out/bin/producer /usr/local/bin/
CMD ["worker"]

FROM scratch AS queuepace
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/queuepace /usr/local/bin/
ENV QUEUEPACE_STATE_DIR=/var/lib/queuepace
VOLUME /var/lib/queuepace
ENTRYPOINT ["queuepace"]
CMD ["run"]
