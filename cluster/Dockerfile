# From the repository's root:  docker build -f cluster/Dockerfile -t REGISTRY/rayjobs:0.1.0 .
# PyPI's torch brings its own CUDA libraries, so one image serves the head, CPU workers and GPU workers.
FROM rayproject/ray:2.61.0-py311

ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY --chown=ray pyproject.toml constraints.txt README.md /opt/rayjobs/
COPY --chown=ray rayjobs /opt/rayjobs/rayjobs
COPY --chown=ray models /opt/rayjobs/models
COPY --chown=ray data /opt/rayjobs/data
RUN pip install --no-cache-dir --constraint /opt/rayjobs/constraints.txt "/opt/rayjobs[pretrained,bleu]"
