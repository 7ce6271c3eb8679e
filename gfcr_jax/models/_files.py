"""Finding a model's files, in a folder, in a bucket or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_utils

from gfcr_jax.errors import UserError, require
from gfcr_jax.mirror import mirrored

NameOrFolder = str | os.PathLike[str]

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class _LateProgress(hub_utils.tqdm):
    """A progress bar that shows only for a real download, not for files that are already cached."""

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options | {"delay": 1.0, "leave": False})


def fetch(name_or_folder: NameOrFolder, patterns: list[str]) -> Path:
    """A local folder that holds those of the model's files that match the glob `patterns`."""
    name = os.fspath(name_or_folder)
    require(name, "No model was given. Pass a Hugging Face name or a folder.")
    if name.startswith("gs://"):
        return mirrored(name, patterns)
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    require(not folder.exists(), f"{name} is a file. Pass the folder that holds config.json and the weights.")
    if not isinstance(name_or_folder, str) or not HUB_NAME.fullmatch(name):
        raise UserError(f"The model folder {name} does not exist. Check the path.")
    try:
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=_LateProgress)
        )
    except hub_errors.GatedRepoError as error:
        raise UserError(
            f"{name} is a gated model. Accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise UserError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP client's errors share no narrower base with the Hub's
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{name} is not a folder, and could not be downloaded from the Hugging Face Hub. "
            f"Check the name and the connection, or pass a local folder. ({reason})"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} cannot be read as JSON ({error}). Repair it or download it again."
        ) from error
    require(isinstance(content, dict), f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def read_settings(name_or_folder: NameOrFolder) -> dict[str, Any]:
    """The content of the model's `config.json`."""
    folder = fetch(name_or_folder, ["config.json", "adapter_config.json"])
    has_config, has_adapter = ((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    if has_config and has_adapter:
        # Nothing says whether the weights already include the adapter, so either guess could be wrong.
        download = "" if Path(name_or_folder).expanduser().is_dir() else "download it to a folder and "
        raise UserError(
            f"{name_or_folder} holds a PEFT adapter beside a model's own files, and the adapter would be "
            "ignored. To use it, merge it with PEFT's `merge_and_unload()` and `save_pretrained` to a new "
            f"folder. To use the weights as they are, {download}move adapter_config.json out."
        )
    if has_adapter:
        raise UserError(
            f"{name_or_folder} is a PEFT adapter, not a model. Merge it into its base model first."
        )
    require(has_config, f"{name_or_folder} has no config.json. Pass a model in the Hugging Face format.")
    return read_json(folder / "config.json")
