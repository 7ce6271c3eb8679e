# From the root of a checkout:
#   docker build -f launch/Dockerfile --build-arg ACCELERATOR=tpu -t IMAGE .
# Outside `gfcr launch gke`, start it with `docker run --init`: signals do not end a container's process 1.
# To isolate the model's programs there, add `--security-opt apparmor=unconfined --security-opt seccomp=unconfined`.
# ROCm's libraries do not come from pip: for rocm, set BASE to a Debian or Ubuntu image with ROCm 7 and Python 3.11+.
ARG BASE=python:3.12-slim
FROM ${BASE}

# tpu, cuda12, cuda13, rocm or cpu
ARG ACCELERATOR=tpu

# GKE mounts the NVIDIA driver under /usr/local/nvidia.
ENV PATH=/opt/venv/bin:${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64 \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1

RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/*

# Dependencies come first, so that a change to the code does not download them again.
# JetStream's own requirements include TensorFlow, which nothing here uses.
COPY requirements.txt constraints.txt launch/constraints-cuda.txt /opt/gfcr/
RUN case "${ACCELERATOR}" in \
      cuda12 | cuda13) extra="${ACCELERATOR}" pins=constraints-cuda.txt ;; \
      tpu | cpu) extra="${ACCELERATOR}" pins=constraints.txt ;; \
      rocm) extra=rocm7-local pins=constraints.txt ;; \
      *) echo "ACCELERATOR must be tpu, cuda12, cuda13, rocm or cpu." >&2; exit 1 ;; \
    esac \
    && python3 -m venv /opt/venv \
    && pip install -r /opt/gfcr/requirements.txt -c "/opt/gfcr/${pins}" \
      "jax[${extra}]" gcsfs datasets tensorboardX wandb \
    && pip install --no-deps google-jetstream==0.2.2

COPY . /opt/gfcr/
RUN pip install --no-deps /opt/gfcr

WORKDIR /job
CMD ["gfcr", "--help"]
