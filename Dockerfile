# One image for every command, on a CPU or an NVIDIA GPU. docs/deployment.md says how to run it.
# The CUDA libraries come with torch, and the driver from the host, so the base needs neither.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY constraints.txt ./
# torch is most of the image, so it is installed first and outlasts changes to the code.
# Name PyTorch's index of CPU builds here for an image without CUDA.
ARG TORCH_INDEX_URL=""
RUN python -m venv /opt/hivetrain \
    && /opt/hivetrain/bin/pip install --constraint constraints.txt ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} torch
COPY LICENSE README.md pyproject.toml setup.cfg ./
COPY hivetrain hivetrain
# A volunteer cannot know which of these a run will need.
ARG EXTRAS=data,lora,s3
RUN /opt/hivetrain/bin/pip install --constraint constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
# A new named volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /state --no-create-home hivetrain \
    && install --directory --owner hivetrain --group hivetrain /state /meeting
COPY --from=build /opt/hivetrain /opt/hivetrain
COPY deploy/supervise.py /opt/supervise.py
# No router can be asked for a port from inside a container's network.
ENV PATH=/opt/hivetrain/bin:$PATH \
    HOME=/state \
    XDG_STATE_HOME=/state \
    HIVETRAIN_PORT_MAPPING=false \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /state
VOLUME /state
EXPOSE 31337 8484
ENTRYPOINT ["hivetrain"]
CMD ["--help"]
