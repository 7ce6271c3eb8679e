"""What makes a step slow on an accelerator, counted in its optimised HLO."""

import dataclasses
import json
import math
import re

import jax
import numpy as np

from gfcr_jax.engine import DecodeCore

_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?\("
)
_COPY = re.compile(r" = \w+(\[[\d,]+\])\S* (?:copy|transpose)\(")
_DTYPES = {"f32": "float32", "bf16": "bfloat16"}


@dataclasses.dataclass(frozen=True)
class Counters:
    """Each counts instructions, over all the compiled forms of a pass or a microbatch."""

    open_loops: int
    """In decoding passes, the loops whose length depends on data."""
    pool_copies: int
    """In any loop."""
    pass_collectives: int
    across_data: int
    of_logits: int
    gathered_as: list[str]
    """The dtypes in which weights are gathered."""
    microbatch_gathers: int
    """Of weights."""
    head_reductions: int
    """In microbatches, the collectives that are as long as the vocabulary."""
    instructions: int

    @classmethod
    def of(cls, hlo: str, core: DecodeCore) -> "Counters":
        model, layout = core.config, core.layout
        passes, microbatches = (lines_in_loops(hlo, scope) for scope in ("passes", "microbatches"))
        devices, tensor = math.prod(layout.sizes.values()), layout.sizes["tensor"]
        vocab = {model.vocab_size // ways for ways in range(1, tensor + 1) if tensor % ways == 0}
        kv = jax.eval_shape(core.empty)
        pools = [jax.tree.leaves(kv.pages)[0], *(layer.matrices for layer in kv.recurrent[:1])]
        in_loops, ways = lines_in_loops(hlo), layout.ways("slots") * layout.ways("heads")

        def of_vocabulary(lines: list[str]) -> int:
            return sum(any(vocab & set(shape) for _, shape in _moved(line)) for line in lines)

        def weights(line: str) -> set[str]:
            least = model.hidden_size * model.num_kv_heads * model.head_size // tensor
            return {
                _DTYPES[dtype]
                for dtype, shape in _moved(line, "all-gather")
                if dtype in _DTYPES and model.hidden_size in shape and math.prod(shape) >= least
            }

        collectives = list(filter(_moved, passes))
        return cls(
            open_loops=len(open_loops(passes)),
            pool_copies=sum(len(copies(in_loops, size)) for size in {pool.size // ways for pool in pools}),
            pass_collectives=len(collectives),
            across_data=sum(spans_data_axes(line, devices, tensor) for line in collectives),
            of_logits=of_vocabulary(collectives),
            gathered_as=sorted(set().union(*map(weights, hlo.splitlines()))),
            microbatch_gathers=sum(map(bool, map(weights, microbatches))),
            head_reductions=of_vocabulary(microbatches),
            instructions=hlo.count(" = "),
        )

    def __str__(self) -> str:
        lines = [
            f"{self.instructions:,} instructions; {self.pool_copies} copies of the KV pool",
            f"decoding: {self.open_loops} data-dependent loops; {self.pass_collectives} collectives, "
            f"{self.across_data} across data shards and {self.of_logits} of logits",
        ]
        if self.gathered_as:
            lines.append(
                f"learner: weights gathered in {' and '.join(self.gathered_as)}, for each "
                f"{'microbatch' if self.microbatch_gathers else 'minibatch'}; "
                f"{self.head_reductions} collectives of the head in a microbatch"
            )
        return "\n  ".join(["Counted in the compiled step:", *lines])


def lines_in_loops(hlo: str, scope: str = "") -> list[str]:
    """The instructions that run in any loop, or in those of one `jax.named_scope`."""
    computations = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))
    due = [line for line in hlo.splitlines() if " while(" in line and f'{scope}/while"' in line]
    found: dict[str, str] = {}
    while due:
        for name in set(re.findall(r"%([\w.-]+)", due.pop())):
            if name in computations and name not in found:
                found[name] = computations[name]
                due.append(found[name])
    return "".join(found.values()).splitlines()


def open_loops(lines: list[str]) -> list[str]:
    """The loops whose length depends on data. On a GPU, each trip waits for the host."""
    return [line for line in lines if " while(" in line and "known_trip_count" not in line]


def copies(lines: list[str], size: int) -> list[str]:
    """The copies and transposes whose result has exactly `size` elements."""
    found = filter(None, map(_COPY.search, lines))
    return [each.string for each in found if math.prod(json.loads(each[1])) == size]


def spans_data_axes(line: str, devices: int, tensor: int) -> bool:
    """Whether a collective joins devices that are not neighbours on the tensor axis, the mesh's last."""
    ids = np.arange(devices)
    if reordered := re.search(r"(\[[\d,]+\])T\(([\d,]+)\)", line.partition("replica_groups=")[2][:200]):
        ids = ids.reshape(json.loads(reordered[1])).transpose(json.loads(f"[{reordered[2]}]"))
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        joined = tuple(map(list(sizes).index, re.findall(r"'(\w+)'", mesh[2])))
        return bool(np.ptp(ids.reshape(*sizes.values()) // tensor, axis=joined).any())
    groups = ids.reshape(1, -1)
    if counted := re.search(r"replica_groups=(\[[\d,]+\])<=", line):
        groups = ids.reshape(json.loads(counted[1]))
    elif listed := re.search(r"(?:replica_groups|source_target_pairs)=(\{\{[\d,{}]*\})", line):
        groups = np.array(json.loads(listed[1].replace("{", "[").replace("}", "]")))
    return bool(np.ptp(groups // tensor, axis=1).any())


def _moved(line: str, kind: str | None = None) -> list[tuple[str, list[int]]]:
    """The dtypes and shapes of a collective's results. Other instructions have none."""
    found = _COLLECTIVE.search(line) if "all-" in line or "reduce-" in line or "collective-" in line else None
    if not found or kind not in (None, found[2]):
        return []
    return [(dtype, json.loads(shape)) for dtype, shape in re.findall(r"(\w+)(\[[\d,]*\])", found[1])]
