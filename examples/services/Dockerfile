# From the root of the repository: docker build --file examples/services/Dockerfile --tag page_store .
# docs/processes.md says how to run it.
FROM debian:12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ meson ninja-build pkgconf cmake python3 \
    libasio-dev libfabric-dev librdmacm-dev libibverbs-dev liburing-dev libfmt-dev libsodium-dev libcli11-dev \
    nlohmann-json3-dev prometheus-cpp-dev zlib1g-dev
COPY . /source
RUN meson setup /build /source --wrap-mode=nodownload -Dunity=on -Dunity_size=16 && \
    ninja -C /build examples/services/page_store tools/cofab

FROM debian:12-slim
RUN apt-get update && apt-get install --yes --no-install-recommends libfabric1 librdmacm1 ibverbs-providers liburing2 \
    libfmt9 libsodium23 libprometheus-cpp-pull1.0 && rm -rf /var/lib/apt/lists/*
COPY --from=build /build/examples/services/page_store /build/tools/cofab /usr/local/bin/
USER nobody
EXPOSE 7471 9471
HEALTHCHECK --timeout=5s CMD ["page_store", "check", "127.0.0.1:7471"]
# With no shell in between, SIGTERM reaches the store and drains it.
ENTRYPOINT ["page_store", "serve", "--listen", "0.0.0.0:7471"]
CMD ["--metrics", "0.0.0.0:9471"]
