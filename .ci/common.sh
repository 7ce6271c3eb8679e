# shellcheck shell=bash
# The settings and installs that .ci/run and .ci/full share. They source it from the repository's root.

export PYTHON=${PYTHON:-python3.11} JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 HF_HUB_DISABLE_TELEMETRY=1
# Compiling every installed module takes most of pip's time, so Python compiles those that get imported.
export PIP_FLAGS=--no-compile
unset PYTHONDONTWRITEBYTECODE
# A folder with GSM8K, MATH-500, MBPP and HumanEval. The tests that need them skip without it.
if [ -z "${GFCR_TEST_DATA:-}" ] && [ -d ../shared/data ]; then
  GFCR_TEST_DATA=$(cd ../shared/data && pwd)
  export GFCR_TEST_DATA
fi

pip_install() {
  .venv/bin/python -m pip install --quiet "$PIP_FLAGS" "$@"
}

# install_program COMMAND DEBIAN_PACKAGE
install_program() {
  if ! command -v "$1" >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$2" >/dev/null
  fi
}

# What models, data sets and SFT are compared with, and what runs a notebook.
install_peers() {
  pip_install -c constraints.txt torch==2.13.0 peft datasets trl nbclient ipykernel
}

# The newest version of every dependency, in .venv-newest. The newest JAX needs Python 3.12.
install_newest() {
  local newer
  for newer in "${GFCR_TEST_NEWER_PYTHON:-python3.13}" python3.12 "$(pyenv root 2>/dev/null)"/versions/3.1[2-9]*/bin/python; do
    if "$newer" -c '' 2>/dev/null; then
      make install PYTHON="$newer" VENV=.venv-newest CONSTRAINTS=
      return
    fi
  done
  echo "There is no Python 3.12 or later. Install one, or name it in GFCR_TEST_NEWER_PYTHON." >&2
  return 1
}
