# docker build -t queuepace .
# docker build -t queuepace-examples --target examples .

FROM rust:1 AS build
WORKDIR /src
COPY . .
# Naming the target keeps the static flag away from procedural macros, which cannot be static.
RUN RUSTFLAGS="-C target-feature=+crt-static" cargo install --locked --path . --root /out \
    --target "$(rustc --print host-tuple)" --bin queuepace --example worker --example producer
# A new volume gets the mode of its folder, and any user must be able to write there.
RUN install -d -m 1777 /out/lib/queuepace

FROM scratch AS examples
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/worker /out/bin/producer /usr/local/bin/
CMD ["worker"]

FROM scratch AS queuepace
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/queuepace /usr/local/bin/
COPY --from=build /out/lib/ /var/lib/
ENV QUEUEPACE_STATE_DIR=/var/lib/queuepace SQLITE_TMPDIR=/var/lib/queuepace
VOLUME /var/lib/queuepace
ENTRYPOINT ["queuepace"]
CMD ["run"]
