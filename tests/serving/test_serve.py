import argparse
import concurrent.futures
import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
import threading
import types
from unittest import mock

import grpc
import jax
import numpy as np
import psutil
import pytest
from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc

import gfcr_jax as gfcr
from gfcr_jax import data, models, quickstart
from gfcr_jax.cli import _serve, main
from gfcr_jax.errors import UserError
from gfcr_jax.serving._server import serving
from gfcr_jax.serving._servicer import text_pieces
from tests.support import small_config

PROMPTS = [row["prompt"] for row in quickstart.problems("eval", 6)]
SERVE_WITHOUT_TENSORFLOW = """
import sys
from gfcr_jax.cli import main
status = main(sys.argv[1:])
import threading
assert not {"tensorflow", "seqio"} & set(sys.modules)
assert threading.active_count() == 1, threading.enumerate()
sys.exit(status)
"""


@contextlib.contextmanager
def connect(address):
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        yield jetstream_pb2_grpc.OrchestratorStub(channel)


@contextlib.contextmanager
def serve_command(model, stop_with):
    flags = "--port", "0", "--slots", "2", "--temperature", "0", "--max-new-tokens", "16"
    with subprocess.Popen(
        [sys.executable, "-c", SERVE_WITHOUT_TENSORFLOW, "serve", str(model), *flags],
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            address = process.stdout.readline().split()[-1]
            with connect(address) as stub:
                yield types.SimpleNamespace(stub=stub, address=address, pid=process.pid)
            process.send_signal(stop_with)
            assert process.wait(timeout=30) == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server():
    with serve_command(quickstart.MODEL, stop_with=signal.SIGTERM) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return data.load_tokenizer(quickstart.MODEL)


def complete(stub, **fields):
    responses = stub.Decode(jetstream_pb2.DecodeRequest(**fields), timeout=60)
    samples = [response.stream_content.samples[0] for response in responses]
    return [token for each in samples for token in each.token_ids], "".join(each.text for each in samples)


def assert_greedy(model, prompt, ids):
    logits = jax.jit(lambda model, tokens: model(tokens))(model, np.array([prompt + ids]))
    best = np.argmax(logits[0, len(prompt) - 1 :], axis=-1).tolist()
    assert best[:-1] == ids
    assert best[-1] == 0 or len(ids) == 16


def test_a_stock_stub_gets_the_models_completion_for_text_and_for_ids(server, tokenizer):
    ids, text = complete(server.stub, text_content={"text": PROMPTS[0]})
    (prompt,) = tokenizer.encode_prompts(PROMPTS[:1])
    assert_greedy(models.load(quickstart.MODEL), prompt, ids)
    assert [text] == tokenizer.decode([ids]) != [""]
    assert complete(server.stub, token_content={"token_ids": prompt}) == (ids, "")
    assert complete(server.stub, token_content={"token_ids": prompt}, max_tokens=1) == (ids[:1], "")


def test_more_requests_than_slots_do_not_mix_and_cancelled_ones_do_no_harm(server):
    def ask(prompt):
        server.stub.Decode(jetstream_pb2.DecodeRequest(text_content={"text": "1"})).cancel()
        return complete(server.stub, text_content={"text": prompt})

    with concurrent.futures.ThreadPoolExecutor(len(PROMPTS)) as threads:
        assert list(threads.map(ask, PROMPTS)) == list(map(ask, PROMPTS))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "empty"),
        ({"text_content": {"text": ""}}, "empty"),
        ({"token_content": {"token_ids": []}}, "empty"),
        ({"text_content": {"text": "1" * 113}}, "113 tokens, and this server takes 112"),
        ({"text_content": {"text": "Z"}}, "cannot encode"),
        ({"token_content": {"token_ids": [1, 23, -1]}}, "ids [23, -1]"),
        ({"text_content": {"text": "1"}, "max_tokens": 17}, "max_tokens is 17"),
        ({"text_content": {"text": "1"}, "max_tokens": -1}, "max_tokens is -1"),
        ({"text_content": {"text": "1"}, "session_cache": "earlier"}, "session_cache"),
    ],
)
def test_a_bad_request_gets_an_error_and_the_server_goes_on(server, fields, message):
    with pytest.raises(grpc.RpcError) as caught:
        complete(server.stub, **fields)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in caught.value.details()
    assert server.stub.HealthCheck(jetstream_pb2.HealthCheckRequest(), timeout=10).is_live
    complete(server.stub, text_content={"text": "1" * 112})


def test_it_listens_only_on_loopback(server):
    sockets = psutil.Process(server.pid).net_connections()
    (host,) = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def test_the_example_client_prints_the_completion(server, request):
    client = request.config.rootpath / "examples" / "serve_client.py"
    command = [sys.executable, client, PROMPTS[1], "--address", server.address]
    printed = subprocess.check_output(
        command, env=os.environ | {"no_proxy": "127.0.0.1"}, text=True, timeout=60
    )
    assert printed == complete(server.stub, text_content={"text": PROMPTS[1]})[1] + "\n"


def test_text_is_streamed_in_whole_characters_and_keeps_its_spaces():
    def decode(sequences):
        return [bytes(filter(None, ids)).decode(errors="replace").removeprefix(" ") for ids in sequences]

    ids = [*"né".encode(), 0, *" €".encode(), 0xE2]
    pieces = list(text_pieces(iter(ids), types.SimpleNamespace(decode=decode)))
    assert [text for _, text in pieces] == ["n", "é", "", " ", "€", "\N{REPLACEMENT CHARACTER}"]
    assert [token for piece, _ in pieces for token in piece] == ids


@pytest.mark.parametrize(
    "flag",
    [
        "--slots=0",
        "--port=70000",
        "--host=",
        "--temperature=nan",
        "--top-p=0",
        "--max-new-tokens=128",
        "--base-model=x",
    ],
)
def test_a_bad_flag_is_named(flag, capsys):
    assert main(["serve", str(quickstart.MODEL), flag]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err


def build(*flags):
    parser = argparse.ArgumentParser()
    _serve.add_arguments(parser)
    return _serve.build_servicer(parser.parse_args([str(quickstart.MODEL), *flags]))


def test_a_port_that_is_taken_is_refused_and_no_thread_is_left(server):
    before = set(threading.enumerate())
    port = int(server.address.rpartition(":")[2])
    with pytest.raises(UserError, match="--port"), serving(build(), "127.0.0.1", port):
        pass
    assert set(threading.enumerate()) <= before


def test_a_client_that_retries_for_ever_is_explained_once_and_truncating_serves_it(tokenizer, caplog):
    ids = tokenizer.encode(PROMPTS[0])
    request = jetstream_pb2.DecodeRequest(token_content={"token_ids": ids}, max_tokens=17)
    strict, cutting = (
        build("--max-prompt-tokens=3", "--max-new-tokens=16", *flags) for flags in ([], ["--truncate"])
    )
    try:
        assert cutting._read(request) == (ids[-3:], 16)
        request.max_tokens = 16
        context = mock.Mock(**{"abort.side_effect": grpc.RpcError})
        for _ in range(3):
            with pytest.raises(grpc.RpcError):
                next(strict.Decode(request, context))
    finally:
        strict.driver.stop()
        cutting.driver.stop()
    (message,) = (each for each in caplog.messages if each.startswith("Refused"))
    assert "--truncate" in message


@pytest.mark.full
def test_requests_sample_independently_and_an_engine_error_ends_them():
    servicer = build("--temperature=3")
    with serving(servicer, "127.0.0.1", 0) as address, connect(address) as stub:
        assert len({complete(stub, text_content={"text": PROMPTS[0]})[1] for _ in range(8)}) > 4
        servicer.driver._generate_engines[0].generate = lambda *args: 1 / 0
        for _ in range(2):
            with pytest.raises(grpc.RpcError) as caught:
                complete(stub, text_content={"text": PROMPTS[0]})
            assert caught.value.code() == grpc.StatusCode.INTERNAL
        assert not stub.HealthCheck(jetstream_pb2.HealthCheckRequest()).is_live
    with pytest.raises(ZeroDivisionError):
        servicer.driver.raise_if_failed()


@pytest.mark.full
def test_it_serves_a_runs_weights_and_stops_on_ctrl_c(tmp_path, tokenizer):
    gfcr.train(small_config(lora__rank=2, optimizer__learning_rate=0.1), tmp_path / "run")
    gfcr.export(tmp_path / "run", tmp_path / "model")
    (prompt,) = tokenizer.encode_prompts(PROMPTS[:1])
    with serve_command(tmp_path / "run", stop_with=signal.SIGINT) as server:
        ids, _ = complete(server.stub, token_content={"token_ids": prompt})
    assert_greedy(models.load(tmp_path / "model"), prompt, ids)
    with pytest.raises(AssertionError):
        assert_greedy(models.load(quickstart.MODEL), prompt, ids)
