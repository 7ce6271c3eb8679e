"""The real gcsfs and TensorStore, pointed at a stand-in and given no credentials."""

import asyncio
import threading
import types

import fsspec
import pytest

from tests.buckets.server import Server


@pytest.fixture(scope="session")
def _server():
    """One for all tests, because TensorStore reads its address only once."""
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cloud(_server, monkeypatch, tmp_path):
    variables = {
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), _server.address),
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{_server.address}"),
        **dict.fromkeys(("HOME", "CLOUDSDK_CONFIG", "XDG_CACHE_HOME"), str(tmp_path / "home")),
        **dict.fromkeys(("NO_GCE_CHECK", "GCSFS_NO_TELEMETRY"), "true"),
        "FSSPEC_GCS_TOKEN": "anon",
        "TENSORSTORE_GCS_BACKEND": "gcs",  # or Orbax would ask Google what kind of bucket it is
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_AUTH_TOKEN_FOR_TESTING"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
    # No client pauses between its tries.
    monkeypatch.setattr("gcsfs.retry.asyncio", types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0)))
    monkeypatch.setattr("gfcr_jax.cloud_storage._PAUSE_SECONDS", 0)
    monkeypatch.setattr("gfcr_jax.cloud_storage.PatientBuckets._has_answered", False)
    _server.reset()
    return _server
