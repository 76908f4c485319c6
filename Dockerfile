FROM python:3.11-slim

# torch first, in a layer of its own: it is large and seldom changes.
RUN pip install --no-cache-dir torch==2.13.0 numpy==2.4.6

WORKDIR /opt/healrun
COPY pyproject.toml README.md ./
COPY launcher launcher
COPY policies policies
COPY examples examples
RUN pip install --no-cache-dir .

WORKDIR /workspace
# healrun reaps orphans and handles signals, so it needs no init process in front of it.
ENTRYPOINT ["healrun"]
CMD ["--help"]
