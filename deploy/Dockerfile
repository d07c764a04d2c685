# From the repository's root: docker build -f deploy/Dockerfile .
FROM python:3.13-slim
RUN apt-get update && apt-get install -y --no-install-recommends libusb-1.0-0 && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source[edgetpu]" \
    && useradd --system atoll \
    && install -d -o atoll -m 700 /run/atoll /var/cache/atoll
USER atoll
ENV ATOLL_SERVICE=ipc:///run/atoll/service ATOLL_CACHE_DIR=/var/cache/atoll
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s CMD ["atoll", "status"]
ENTRYPOINT ["atoll"]
CMD ["serve"]
