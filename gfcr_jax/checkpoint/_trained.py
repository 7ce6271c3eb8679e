"""Opens the model that a run has trained, with no need of its config file."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding
from jax.typing import DTypeLike

from gfcr_jax import data, models
from gfcr_jax.checkpoint import _arrays
from gfcr_jax.checkpoint._checkpoints import Checkpoint, Checkpoints, Which
from gfcr_jax.checkpoint._model_traits import changes, traits_of
from gfcr_jax.checkpoint._restore import restore_params
from gfcr_jax.checkpoint._run_folder import Identity, RunFolder
from gfcr_jax.errors import UserError, require
from gfcr_jax.models import ONE_DEVICE, Layout
from gfcr_jax.step import Params, Policy, load_policy
from gfcr_jax.storage import locate

_log = logging.getLogger("gfcr_jax")


def checkpoint_path(workdir: str | os.PathLike[str], step: int | str | None) -> str | os.PathLike[str]:
    """What `open_run` takes for one checkpoint of a run."""
    require(
        step in (None, "best") or str(step).isdecimal(), f"The step must be a number or 'best', not {step!r}."
    )
    return workdir if step is None else locate(workdir) / "checkpoints" / str(step)


def run_of(source: str | os.PathLike[str]) -> tuple[RunFolder, Which]:
    """`source` is `DIR` for the newest checkpoint, `DIR/checkpoints/STEP` or `DIR/checkpoints/best`."""
    path = locate(source)
    names_one = path.parent.name == "checkpoints" and (path.name == "best" or path.name.isdecimal())
    if names_one and not (path / "run.json").exists():  # a workdir may have such a name too
        return RunFolder(path.parent.parent), "best" if path.name == "best" else int(path.name)
    return RunFolder(path), None


def is_run(source: str | os.PathLike[str]) -> bool:
    """Whether it names a run or a checkpoint, and not a Hugging Face model."""
    folder, _ = run_of(source)
    return (folder.path / "run.json").exists() and (
        folder.checkpoints.exists() or folder.metrics.path.exists()
    )


def open_run(source: str | os.PathLike[str], item: str) -> tuple[RunFolder, Identity, Checkpoint]:
    """A run, and a checkpoint of it whose `item` is whole. `source` is as for `run_of`."""
    folder, which = run_of(source)
    identity = folder.read_identity()
    require(identity, f"{folder.path} holds no run (it has no run.json). Give the --workdir of `gfcr train`.")
    assert identity is not None
    return folder, identity, Checkpoints(folder.checkpoints).open(which, item=item)


def open_model(
    source: str | os.PathLike[str],
    earlier: str | None = None,
    otherwise: Callable[[str], models.StoredModel] = models.StoredModel,
) -> models.StoredModel:
    """A run's model, or `otherwise` a Hugging Face one.

    Args:
        earlier: The checkpoint that `source` stood for when it was first read. It still does, though that run
            may have gone on since.
    """
    if not is_run(source):
        folder = Path(source).expanduser()
        return otherwise(str(folder.resolve() if folder.is_dir() else source))
    run, which = run_of(source)
    is_same = earlier and not isinstance(which, int) and run_of(earlier)[0].path == run.path
    return TrainedModel(earlier if earlier and is_same else source)


class TrainedModel(models.StoredModel):
    """The model in a run's checkpoint, with any adapters merged in: what `gfcr export` would write."""

    def __init__(self, source: str | os.PathLike[str]):
        self.folder, self.identity, self._saved = open_run(source, "params")
        self._base = _base_model(self.identity, None)
        super().__init__(self._base.name, self._base.config)
        self.checkpoint = str(self._saved.path)

    def read(self, place: models.Place) -> models.Decoder:
        paths, lora = models.paths_by_name(self.config), self.identity.lora

        def trained(name: str, tensor: np.ndarray) -> jax.Array:
            if name not in paths:  # the vision tower is frozen
                return place(name, tensor)
            *module, _ = path = paths[name]
            if lora is None:
                (stored,) = self._tensors(path)
                require(stored.shape == tensor.shape, f"{self.checkpoint} is not the size of {self.name}.")
                return place(name, stored)
            adapter = (
                self._tensors(*((*module, "adapter", part) for part in "ab")) if path[-1] == "kernel" else []
            )
            return place(
                name, models.merged_kernel(tensor, adapter[0], adapter[1], lora.alpha) if adapter else tensor
            )

        model = self._base.load(trained)
        _check_base(self._base, self.identity, self.folder)
        return model

    def _tensors(self, *paths: tuple[str | int, ...]) -> list[np.ndarray]:
        """Those of these weights that the checkpoint has, one at a time so that no device holds them all."""
        stored, here = self._saved.manifest.layout["params"], SingleDeviceSharding(jax.local_devices()[0])
        wanted = {
            name: jax.ShapeDtypeStruct(tuple(stored[name][1]), stored[name][0], sharding=here)
            for name in (_arrays.dotted(*path) for path in paths)
            if name in stored
        }
        found = _arrays.read(self._saved.path / "params", wanted)
        return [np.asarray(found[name]) for name in wanted]


def load_trained(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike,
    base_model: str | None = None,
    layout: Layout = ONE_DEVICE,
) -> tuple[Policy, Params, models.StoredModel]:
    """The policy and weights of a run or a checkpoint, and the model that they were loaded over."""
    folder, identity, checkpoint = open_run(source, "params")
    base = _base_model(identity, base_model)
    policy, params = load_policy(base, layout, dtype=dtype, lora=identity.lora)
    _check_base(base, identity, folder)
    return policy, restore_params(checkpoint, params), base


def _base_model(identity: Identity, given: str | None) -> models.StoredModel:
    parent = identity.checkpoints.get("model")
    if given:
        return open_model(given, parent)
    # A full fine-tune has every weight, so it opens without the run that it started from.
    if not (parent and identity.lora):
        return models.StoredModel(identity.model)
    require(
        locate(parent).exists(),
        f"This run's adapters were trained on {parent}, which is gone. Put it back, or name that "
        "checkpoint or its export as the base model.",
    )
    return TrainedModel(parent)


def _check_base(base: models.StoredModel, identity: Identity, folder: RunFolder) -> None:
    parent = identity.checkpoints.get("model")
    require(
        base.fingerprint == identity.model_fingerprint or (parent and not identity.lora),
        f"The run in {folder.path} started from {parent or identity.model}, and the weights of "
        f"{base.checkpoint or base.name} are not the ones that it had then. Name that model.",
    )
    _warn_if_edited(base.name, identity, folder)


def _warn_if_edited(base_model: str, identity: Identity, folder: RunFolder) -> None:
    """Never refuses, so that an edit on the Hub cannot lock trained weights away."""
    try:
        traits = traits_of(models.read_config(base_model), data.load_tokenizer(base_model))
    except UserError as error:
        _log.warning("Cannot tell whether %s has changed since the run began. %s", base_model, error)
        return
    if changed := changes(identity.model_traits, traits):
        _log.warning(
            "%s has changed since the run in %s began: %s. To get the model as it was trained, name a folder "
            "with the earlier files as the base model.",
            base_model,
            folder.path,
            changed,
        )
