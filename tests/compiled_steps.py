"""Compiles each training step once in a process, however many runs start with it.

JAX 0.10's own cache passes over programs that call Python, as every step with a Python reward does. Such a
program knows its functions only by their place in a list, so it can be loaded again with another run's.
"""

import hashlib

from jax._src import compiler


def reuse_compiled_steps():
    compile_and_load, stored = compiler.backend_compile_and_load, {}

    def compile_once(backend, module, devices, options, callbacks):
        if not callbacks:
            return compile_and_load(backend, module, devices, options, callbacks)
        program = module.operation.get_asm(enable_debug_info=False).encode()
        level = options.executable_build_options.debug_options.xla_backend_optimization_level
        key = hashlib.sha256(program).digest(), tuple(devices), level
        if key in stored:
            return backend.deserialize_executable(stored[key], devices, options, callbacks)
        executable = compile_and_load(backend, module, devices, options, callbacks)
        stored[key] = executable.serialize()
        return executable

    compiler.backend_compile_and_load = compile_once
