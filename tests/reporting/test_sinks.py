import json
import struct

import pytest
from etils import epath

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.reporting._sinks import Sinks
from tests.support import small_config


def send(sinks, folder, rows, config=None):
    sinks = Sinks(sinks)
    with sinks.opened(epath.Path(folder), config or {}, rows[0]["step"]):
        for row in rows:
            sinks.write(row)


@pytest.mark.full
def test_a_function_gets_every_line_and_one_step_is_traced(tmp_path):
    received = []
    config = small_config(data__eval=quickstart.problems("eval", 4), log__trace_step=2)
    config.log.sinks = [received.append]
    assert gfcr.train(config, tmp_path) == received
    assert len(list(tmp_path.glob("trace/**/*.xplane.pb"))) == 1


def test_a_failing_sink_is_switched_off_and_the_others_go_on(tmp_path, caplog):
    def broken(row):
        row.clear()
        raise OSError("no route")

    rows, received = [{"step": 0}, {"step": 1}], []
    send([broken, received.append], tmp_path, rows)
    assert received == rows == [{"step": 0}, {"step": 1}]
    assert caplog.text.count("The sink broken failed") == 1


@pytest.mark.parametrize("sinks", ["tensorbord", [3]])
def test_an_unknown_sink_is_refused_before_the_folder_is_made(sinks, tmp_path):
    with pytest.raises(gfcr.UserError, match="'tensorboard', 'wandb' or a function"):
        gfcr.train(small_config(log__sinks=sinks), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.full
def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    send("tensorboard", tmp_path, [{"step": 1, "reward": 0.25}, {"step": 2, "eval/accuracy": 0.5}])
    data, found = b"".join(file.read_bytes() for file in tmp_path.glob("tensorboard/*")), []
    while data:  # a record is a length, a checksum, an event and a checksum
        (size,) = struct.unpack_from("<Q", data)
        event, data = events.Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    assert found == [(1, "reward", 0.25), (2, "eval/accuracy", 0.5)]


@pytest.mark.full
def test_wandb_offline_keeps_its_id_on_resuming_and_gets_no_data(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    config = {"model": "my-model", "data": {"train": [{"prompt": "private words"}]}}
    for step in (0, 1):
        send("wandb", tmp_path, [{"step": step, "reward": 0.125 + step}], config)
    wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{(tmp_path / 'wandb_id').read_text()}"}
    stored = b"".join(file.read_bytes() for file in files)
    assert json.dumps(1.125).encode() in stored and b"my-model" in stored
    assert b"private words" not in stored
