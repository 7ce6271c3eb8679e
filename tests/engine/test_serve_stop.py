import argparse

from gfcr_jax.cli import _serve
from gfcr_jax.engine._servicer import messages
from tests import stop_support


class OpenCall:
    def add_callback(self, callback):
        return True


def test_the_server_streams_up_to_a_stop_string(tmp_path):
    stop_support.word_config(tmp_path, [f"{number}.x" for number in range(30)])
    parser = argparse.ArgumentParser()
    _serve.add_arguments(parser)
    servicer = _serve.build_servicer(parser.parse_args([str(tmp_path), "--stop", "x ", "--slots", "1"]))
    with servicer.driver:
        responses = servicer.Decode(messages.DecodeRequest(text_content={"text": "1.x"}), OpenCall())
        first, second = (response.stream_content.samples[0].text for response in responses)
    assert first.endswith(".x") and second == " "
