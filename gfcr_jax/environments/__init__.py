"""What a model can act on over several turns: environments and tools. Host code: nothing here imports JAX."""

from gfcr_jax.environments._background import Permits
from gfcr_jax.environments._calculator import calculator
from gfcr_jax.environments._code_repair import code_repair
from gfcr_jax.environments._episodes import Episode, Episodes
from gfcr_jax.environments._protocol import Environment, Reply, declared
from gfcr_jax.environments._python import python_tool
from gfcr_jax.environments._sql import sql_tool
from gfcr_jax.environments._tools import tools

__all__ = [
    "Environment",
    "Episode",
    "Episodes",
    "Permits",
    "Reply",
    "calculator",
    "code_repair",
    "declared",
    "python_tool",
    "sql_tool",
    "tools",
]
