"""Opens the model that a run has trained, with no need of its config file."""

import logging
import os

from jax.typing import DTypeLike

from gfcr_jax import data, models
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


def open_run(source: str | os.PathLike[str], item: str) -> tuple[RunFolder, Identity, Checkpoint]:
    """A run, and a checkpoint of it whose `item` is whole.

    `source` is `DIR` for the newest, `DIR/checkpoints/STEP` or `DIR/checkpoints/best`.
    """
    path = locate(source)
    which: Which = None
    names_one = path.parent.name == "checkpoints" and (path.name == "best" or path.name.isdecimal())
    if names_one and not (path / "run.json").exists():  # a workdir may have such a name too
        path, which = path.parent.parent, "best" if path.name == "best" else int(path.name)
    folder = RunFolder(path)
    identity = folder.read_identity()
    require(identity, f"{folder.path} holds no run (it has no run.json). Give the --workdir of `gfcr train`.")
    assert identity is not None
    return folder, identity, Checkpoints(folder.checkpoints).open(which, item=item)


def load_trained(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike,
    base_model: str | None = None,
    layout: Layout = ONE_DEVICE,
) -> tuple[Policy, Params, str]:
    """The policy and weights of a run or a checkpoint, and the base model's name."""
    folder, identity, checkpoint = open_run(source, "params")
    base_model = base_model or identity.model
    base = models.StoredModel(base_model)
    policy, params = load_policy(base, layout, dtype=dtype, lora=identity.lora)
    require(
        base.fingerprint == identity.model_fingerprint,
        f"The run in {folder.path} started from {identity.model}, and the weights of {base_model} are "
        "not the ones that it had then. Name the model that it started from.",
    )
    _warn_if_edited(base_model, identity, folder)
    return policy, restore_params(checkpoint, params), base_model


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
