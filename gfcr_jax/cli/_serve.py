"""Serves a model, or a run's newest checkpoint, over JetStream's gRPC API, on one device.

There is no authentication or encryption. Ctrl-C or SIGTERM stops it.

examples:
  gfcr serve Qwen/Qwen3-0.6B
  gfcr serve runs/quickstart --temperature 0 --port 9001
"""

import argparse
import contextlib
import dataclasses
import math
import signal
from typing import TYPE_CHECKING

from gfcr_jax.errors import require

if TYPE_CHECKING:
    from gfcr_jax.serving import Servicer

_DEFAULT_TOKENS = 1024
_AT_LEAST = {"slots": 1, "max_prompt_tokens": 1, "max_new_tokens": 1, "top_k": 0, "seed": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or a run's workdir")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=9000, help="0 takes a free one (default: 9000)")
    add("--slots", type=int, default=8, metavar="N", help="requests decoded at once (default: 8)")
    lengths = f"default: {_DEFAULT_TOKENS}, or what fits the model's context"
    add("--max-prompt-tokens", type=int, metavar="N", help=lengths)
    add("--max-new-tokens", type=int, metavar="N", help=lengths)
    add("--truncate", action="store_true", help="cut a request that is too long, in place of refusing it")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=int, default=0, metavar="K", help="default: 0, which keeps every token")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1")
    add("--min-p", type=float, default=0.0, metavar="P", help="default: 0")
    add("--repetition-penalty", type=float, default=1.0, metavar="X", help="default: 1, which is none")
    add("--stop", action="append", metavar="TEXT", help="end a completion with this string; repeatable")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add(
        "--chat",
        choices=["auto", "never"],
        default="auto",
        help="whether text goes through the chat template",
    )
    add("--dtype", choices=["float32", "bfloat16"], help="default: float32 on CPU, otherwise bfloat16")
    add("--base-model", metavar="MODEL", help="where a run's starting model is, if it has moved")


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    from gfcr_jax.serving import serving

    stops = signal.SIGINT, signal.SIGTERM  # a shell starts background jobs with the first ignored
    previous = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        servicer = build_servicer(args)
        with serving(servicer, args.host, args.port) as address, contextlib.suppress(KeyboardInterrupt):
            print(f"Serving {args.model} on {address}", flush=True)
            # With a timeout, because a signal that lands on another thread does not end the wait.
            while not servicer.failed.wait(timeout=0.5):
                pass
        servicer.driver.raise_if_failed()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def build_servicer(args: argparse.Namespace) -> "Servicer":
    """Loads the model, once everything that is cheap to check has been."""
    import jax
    import jax.numpy as jnp

    from gfcr_jax import data, models
    from gfcr_jax.checkpoint import is_run, load_trained, run_of
    from gfcr_jax.data import checked_stop
    from gfcr_jax.engine import DecodeCore, SamplingRule, Sizes, stop_strings
    from gfcr_jax.serving import DriverEngine, Servicer
    from gfcr_jax.step import Target

    stop = checked_stop(args.stop, "--stop")
    identity = run_of(args.model)[0].read_identity()
    require(identity or not args.base_model, f"{args.model} is not a run's workdir. Leave --base-model out.")
    is_moved = args.base_model and not is_run(args.base_model)
    name = (args.base_model if is_moved else identity.model) if identity else args.model
    config, arguments = models.read_config(name), identity.chat_template_kwargs if identity else None
    tokenizer = data.load_tokenizer(name, chat_template_kwargs=arguments)
    max_prompt_tokens, max_new_tokens = _lengths(args, config.max_positions)
    target = Target.local()
    defaults = target.defaults
    sizes = Sizes(
        groups=args.slots,
        members=1,
        max_prompt_tokens=max_prompt_tokens,
        max_length=max_prompt_tokens + max_new_tokens,
        slots=args.slots,
        tuning=dataclasses.replace(defaults.decoding, burst=1),  # so that each token is sent at once
    )
    core = DecodeCore(
        config=config,
        dtype=jnp.dtype(args.dtype or defaults.dtype),
        sizes=sizes,
        platform=target.kernels,
        eos_ids=tokenizer.eos_ids,
        rule=SamplingRule(args.top_k, args.top_p, args.min_p, args.repetition_penalty),
        stop=stop_strings(stop, tokenizer, config.vocab_size),
    )
    core = core.within(target.kv_bytes(config.weight_count * jnp.dtype(core.dtype).itemsize))
    if identity:
        policy, params, _ = load_trained(args.model, dtype=core.dtype, base_model=args.base_model)
        model = policy.model(params)
    else:
        model = jax.tree.map(lambda weight: weight.astype(core.dtype), models.load(name))
    engine = DriverEngine(core, name, jax.local_devices()[0])
    engine.set_weights(jax.device_put(model, engine.device))
    return Servicer(
        engine,
        tokenizer,
        max_new_tokens=max_new_tokens,
        temperature=args.temperature,
        seed=args.seed,
        chat=args.chat == "auto",
        truncate=args.truncate,
    )


def _check_flags(args: argparse.Namespace) -> None:
    for name, low in _AT_LEAST.items():
        value = getattr(args, name)
        require(
            value is None or low <= value < 2**31,
            f"--{name.replace('_', '-')} is {value}, but must be at least {low} and below 2**31.",
        )
    require(args.host.strip(), "--host is empty. Give an address, or leave it out for 127.0.0.1.")
    require(0 <= args.port < 2**16, f"--port is {args.port}, but must be from 0 to 65535.")
    require(0 <= args.temperature < math.inf, f"--temperature is {args.temperature}, but must be 0 or more.")
    require(0 < args.top_p <= 1, f"--top-p is {args.top_p}, but must be above 0 and at most 1.")
    require(0 <= args.min_p < 1, f"--min-p is {args.min_p}, but must be at least 0 and below 1.")
    penalty = args.repetition_penalty
    require(0 < penalty < math.inf, f"--repetition-penalty is {penalty}, but must be above 0.")


def _lengths(args: argparse.Namespace, context: int) -> tuple[int, int]:
    """The longest prompt and the longest completion."""
    room = context - args.max_prompt_tokens if args.max_prompt_tokens else context // 2
    new = args.max_new_tokens or max(min(_DEFAULT_TOKENS, room), 1)
    prompt = args.max_prompt_tokens or max(min(_DEFAULT_TOKENS, context - new), 1)
    require(
        prompt + new <= context,
        f"--max-prompt-tokens ({prompt}) plus --max-new-tokens ({new}) is more than the model's context of "
        f"{context}. Lower one of them.",
    )
    return prompt, new
