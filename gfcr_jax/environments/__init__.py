"""What a model can act on over several turns: environments and tools. Host code: nothing here imports JAX."""

from gfcr_jax.environments._calculator import calculator
from gfcr_jax.environments._code_repair import code_repair
from gfcr_jax.environments._protocol import Environment, Reply
from gfcr_jax.environments._python import python_tool
from gfcr_jax.environments._sql import sql_tool
from gfcr_jax.environments._tools import tools

__all__ = ["Environment", "Reply", "calculator", "code_repair", "python_tool", "sql_tool", "tools"]
