import argparse

import pytest

import gfcr_jax as gfcr
from gfcr_jax.cli import _serve
from gfcr_jax.serving._servicer import messages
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


@pytest.mark.full
def test_a_run_is_served_with_its_template_s_arguments(tmp_path):
    template = "{{ messages[0].content }} {{ 'no' if enable_thinking is false else 'think' }}"
    config = stop_support.word_config(tmp_path, [*"abcd", "no", "think"], template)
    config.data.train = [{"prompt": word} for word in "abcd"]
    config.data.chat_template_kwargs = {"enable_thinking": False}
    config.reward = lambda completions, **columns: list(map(len, completions))
    gfcr.train(config, tmp_path / "run")
    parser = argparse.ArgumentParser()
    _serve.add_arguments(parser)
    servicer = _serve.build_servicer(parser.parse_args([str(tmp_path / "run"), "--slots", "1"]))
    assert servicer.tokenizer.render([{"role": "user", "content": "a"}]) == "a no"
