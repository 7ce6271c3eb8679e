"""A small quickstart run with APRIL, GRESO, VADE and replay, whose step JAX's compilation cache can keep."""

import jax.numpy as jnp

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from tests.support import small_config

MARK, ZERO = (
    gfcr.data.load_tokenizer(str(quickstart.MODEL)).encode(text)[-1] for text in (quickstart.ANSWER, "0")
)


@gfcr.filter.jax_reward
def right_digit(completion_ids, answer):
    marks = completion_ids == MARK
    after_the_mark = jnp.take_along_axis(
        completion_ids, marks.argmax(axis=1)[:, None] + 1, axis=1, mode="clip"
    )
    return marks.any(axis=1) & (after_the_mark[:, 0] == ZERO + answer)


def pipeline(config):
    return gfcr.chain(
        gfcr.control.vade(),
        gfcr.control.greso(),
        gfcr.generate.april(),
        gfcr.filter.reward(config.reward),
        # Trained on, so that the weights depend on every stored token.
        gfcr.replay.reuse_correct(train_on_reused=True, capacity=config.replay.capacity),
        gfcr.control.drop_flat(),
        gfcr.filter.group_advantage(),
    )


def get_config():
    return small_config(
        pipeline=pipeline,
        reward=right_digit,
        data__train=quickstart.problems("train", 48),
        data__eval=quickstart.problems("eval", 8),
        batch__group_size=4,
        sampling__slots=12,
        optimizer__learning_rate=3e-4,
        max_idle_steps=0,
        eval__every=4,
        checkpoint__every=3,
        checkpoint__keep_best=1,
        checkpoint__poll_every=0,  # the cache keeps no program that calls the host
    )
