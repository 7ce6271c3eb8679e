"""A tool that runs the model's Python in the code reward's sandbox."""

from collections.abc import Callable
from typing import Any

from gfcr_jax.environments._protocol import ToolError
from gfcr_jax.sandbox import Isolation, choose_isolation, note_use, one_core, require_limits, run_python

# Models write as in a notebook, and often leave out the last `print`.
_RUNNER = """
def _run():
    import ast, sys
    sys.stdout.reconfigure(line_buffering=True)
    tree = ast.parse(sys.stdin.read(), "main.py")
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "main.py", "exec"), globals())
    if last:
        sys.displayhook(eval(compile(ast.Expression(last.value), "main.py", "eval"), globals()))
globals().pop("_run")()
"""


def python_tool(
    *, timeout: float = 10.0, memory_mb: int = 1024, allow_unisolated: bool = False
) -> Callable[..., str]:
    """Returns a tool, `python(code)`, that runs a program with no network and none of your files.

    Args:
        timeout: Seconds for one program.
        memory_mb: Its limit on address space, in MiB.
        allow_unisolated: Run programs even where they cannot be kept from your files and network.
    """
    require_limits("python_tool", timeout=timeout, memory_mb=memory_mb)
    note_use("python_tool", allow_unisolated)

    def isolation(row: Any = None) -> Isolation:
        return choose_isolation(allow_unisolated, "python_tool(allow_unisolated=True)")

    def python(code: str) -> str:
        """Runs a Python program and returns what it prints. Nothing is kept between calls.

        Args:
            code: The whole program.
        """
        with one_core():
            outcome = run_python(_RUNNER, isolation(), stdin=code, timeout=timeout, memory_mb=memory_mb)
        printed = outcome.stdout.rstrip()
        if outcome.error:
            raise ToolError(f"{printed}\nError: {outcome.error}".lstrip("\n"), timed_out=outcome.timed_out)
        return printed or "(nothing was printed)"

    vars(python)["check_setup"] = isolation
    return python


vars(python_tool)["builds_a_tool"] = True
