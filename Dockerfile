# Build an image of the daemon alone: docker build -t ngramd:local .
# Run it with --stop-timeout 300. Docker's default of 10 s is too short to save a large corpus.
FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE /source/
COPY cli /source/cli
COPY daemon /source/daemon
COPY integration /source/integration
COPY shm /source/shm
RUN pip install --no-cache-dir '/source[redis]' && rm -r /source \
    && install -d -o 9400 -g 9400 -m 700 /var/lib/ngramd
USER 9400:9400
# The daemon compiles for the CPU that it runs on, so the cache is filled at the first start.
ENV NGRAMD_STATE_DIR=/var/lib/ngramd NUMBA_CACHE_DIR=/var/lib/ngramd/cache
VOLUME /var/lib/ngramd
# Only a hang fails this check. Swarm replaces an unhealthy container, and on a full disk that would
# lose the unsaved responses.
HEALTHCHECK --start-period=15m CMD ngramd status --json | python -c "import json, sys; \
    status = json.load(sys.stdin); \
    sys.exit(not status['ready'] or 'the supervisor has stalled' in status['problems'])"
ENTRYPOINT ["ngramd"]
CMD ["start"]
