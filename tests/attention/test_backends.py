"""What each implementation costs, lowers to and refuses, and which one "auto" stands for."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from gfcr_jax.attention import Packing, choose_implementation, packed_attention
from gfcr_jax.errors import UserError
from tests.attention.layouts import with_gradients
from tests.gpu_compiler import as_on


def trace(implementation, tokens=17408, head_size=128, dtype=jnp.bfloat16, window=None):
    """The forward and backward passes for 8 heads and 2 key heads."""
    q, k = (jax.ShapeDtypeStruct((tokens, heads, head_size), dtype) for heads in (8, 2))
    column = jax.ShapeDtypeStruct((tokens,), jnp.int32)
    attend = functools.partial(packed_attention, window=window, implementation=implementation)
    return with_gradients(attend).trace(q, k, k, q, Packing(column, column, column, column))


def test_blockwise_needs_less_memory_than_one_boolean_mask():
    tokens = 17408
    compiled = trace("blockwise", tokens, head_size=16, dtype=jnp.float32).lower().compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens**2 / 3


@pytest.mark.parametrize(("platform", "used", "unused"), [("cpu", 128, 512), ("rocm", 512, 128)])
def test_blockwise_has_large_blocks_only_on_an_accelerator(platform, used, unused):
    text = trace("blockwise", head_size=16).lower(lowering_platforms=(platform,)).as_text()
    assert f"x{used}x{used}xf32" in text
    assert f"x{unused}x{unused}xf32" not in text


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_blockwise_lowers_for_gpus_with_no_vendor_kernel(platform):
    assert "custom_call" not in trace("blockwise").lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("window", [None, 1024])
def test_splash_lowers_for_tpu_with_no_square_array(window):
    text = trace("splash", window=window).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert "17408x17408" not in text


def test_triton_lowers_for_cuda_with_no_square_array():
    with as_on("h100"):
        text = trace("triton").lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @__gpu$xla.gpu.triton") + text.count("custom_call @triton") == 3
    assert "17408x17408" not in text


def test_cudnn_lowers_for_cuda(monkeypatch):
    # JAX asks the installed cuDNN for its version while tracing.
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    text = trace("cudnn").lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in text


@pytest.mark.skipif(fused_attention_stablehlo.cuda_versions is not None, reason="cuDNN is installed")
def test_missing_cudnn_is_a_user_error():
    with pytest.raises(UserError, match=r'cuDNN is not detected.*Use "blockwise"'):
        trace("cudnn", tokens=64)


@pytest.mark.parametrize(
    ("implementation", "case", "message"),
    [
        ("flash", {}, "one of dense, blockwise, splash, triton, cudnn"),
        ("splash", {"tokens": 2**16 + 16}, 'at most 65536 tokens.*Use "blockwise"'),
        ("cudnn", {"tokens": 2**15 + 16}, 'at most 32768 tokens.*Use "blockwise"'),
        ("cudnn", {"dtype": jnp.float32}, 'needs bfloat16.*Use "blockwise"'),
        ("triton", {"head_size": 96}, 'power of 2 from 16 to 256.*Use "blockwise"'),
        ("cudnn", {"head_size": 20}, 'multiple of 8.*Use "blockwise"'),
    ],
)
def test_refusals_say_what_to_use(implementation, case, message):
    with pytest.raises(UserError, match=message):
        trace(implementation, **case)


@pytest.mark.parametrize(
    ("platform", "case", "expected"),
    [
        ("cpu", {"tokens": 128}, "dense"),
        ("cpu", {}, "blockwise"),
        ("rocm", {"tokens": 1024}, "dense"),
        ("rocm", {}, "blockwise"),
        ("tpu", {"tokens": 256, "head_size": 16, "dtype": "float32"}, "splash"),
        ("tpu", {"windows": (1024, None)}, "splash"),
        ("tpu", {"windows": (4096, None)}, "blockwise"),
        ("tpu", {"windows": (32768,)}, "splash"),
        ("tpu", {"tokens": 2**17}, "blockwise"),
        ("cuda", {"windows": (4096, None)}, "triton"),
        ("cuda", {"head_size": 256}, "triton"),
        ("cuda", {"head_size": 256, "dtype": "float32"}, "blockwise"),
        ("cuda", {"head_size": 96}, "blockwise" if jax.__version_info__ < (0, 12) else "cudnn"),
        ("older_cuda", {}, "blockwise"),
    ],
)
def test_auto(platform, case, expected):
    usual = {"tokens": 17408, "head_size": 128, "dtype": jnp.bfloat16, "windows": (None,)}
    assert choose_implementation(platform, **usual | case) == expected
