"""Sends each line of metrics to TensorBoard, Weights & Biases, or a function."""

import contextlib
import importlib.util
import logging
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etils import epath

from gfcr_jax.errors import require
from gfcr_jax.storage import Row, bucket_of, write_whole

_log = logging.getLogger("gfcr_jax")
Write = Callable[[Row], object]


@contextlib.contextmanager
def _tensorboard(workdir: epath.Path, config: Mapping[str, Any], first_step: int) -> Iterator[Write]:
    from tensorboardX import SummaryWriter

    # `purge_step` hides what a killed run logged after its last checkpoint.
    with SummaryWriter(str(workdir / "tensorboard"), purge_step=first_step, flush_secs=10) as writer:

        def write(row: Row) -> None:
            for name, value in row.items():
                if name not in ("step", "time"):
                    writer.add_scalar(name, value, row["step"])

        yield write


@contextlib.contextmanager
def _wandb(workdir: epath.Path, config: Mapping[str, Any], first_step: int) -> Iterator[Write]:
    import wandb

    remembered = workdir / "wandb_id"
    if not first_step or not remembered.exists():
        write_whole(remembered, secrets.token_hex(8))
    local = tempfile.gettempdir() if bucket_of(workdir) else str(workdir)
    settings = {"id": remembered.read_text(), "name": workdir.name, "config": _plain(config)}
    with wandb.init(resume="allow", dir=local, **settings) as run:
        # W&B's own step cannot go back, as a run does when it resumes from a checkpoint.
        run.define_metric("*", step_metric="step")
        yield run.log


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps only numbers and strings, so that data given as a list is not uploaded."""
    return {
        key: _plain(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if isinstance(value, Mapping | bool | int | float | str)
    }


_NAMED = {"tensorboard": (_tensorboard, "tensorboardX"), "wandb": (_wandb, "wandb")}


class Sinks:
    """`config.log.sinks`. A sink that fails is switched off with a warning, and the run goes on."""

    def __init__(self, wanted: Any):
        wanted = [name.strip() for name in wanted.split(",")] if isinstance(wanted, str) else wanted or []
        self._wanted = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
        self._open: list[tuple[Any, Write]] = []
        for sink in self._wanted:
            if not callable(sink):
                require(
                    isinstance(sink, str) and sink in _NAMED,
                    f"config.log.sinks has {sink!r}. A sink is 'tensorboard', 'wandb' or a function.",
                )
                package = _NAMED[sink][1]
                require(importlib.util.find_spec(package), f"The {sink} sink needs: pip install {package}")

    @contextlib.contextmanager
    def opened(self, workdir: epath.Path, config: Mapping[str, Any], first_step: int) -> Iterator[None]:
        with contextlib.ExitStack() as cleanup:
            for sink in self._wanted:
                try:
                    named = None if callable(sink) else _NAMED[sink][0](workdir, config, first_step)
                    self._open.append((sink, cleanup.enter_context(named) if named else sink))
                except Exception as error:
                    _warn(sink, error)
            yield

    def write(self, row: Row) -> None:
        for sink, write in list(self._open):
            try:
                write(dict(row))
            except Exception as error:
                self._open.remove((sink, write))
                _warn(sink, error)


def _warn(sink: Any, error: Exception) -> None:
    name = getattr(sink, "__name__", sink)
    _log.warning("The sink %s failed and is now off: %r. metrics.jsonl still gets every step.", name, error)
