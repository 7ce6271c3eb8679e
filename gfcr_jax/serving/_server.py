"""A gRPC server around a `Servicer`."""

import concurrent.futures
import contextlib
from collections.abc import Iterator

from gfcr_jax.errors import UserError
from gfcr_jax.serving._servicer import Servicer, grpc, services

_GRACE_SECONDS = 5
_SPARE_THREADS = 4  # for health checks and refusals, when every request is waiting for tokens


@contextlib.contextmanager
def serving(servicer: Servicer, host: str, port: int) -> Iterator[str]:
    """Listens until the block ends, then stops the servicer's Driver too. Yields the address as host:port.

    Port 0 takes any free one. Open requests get a few seconds to finish.
    """
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    threads = concurrent.futures.ThreadPoolExecutor(servicer.capacity + _SPARE_THREADS, "request")
    with servicer.driver, threads:
        # By default a second server would share a port that is taken, and get half of its requests.
        server = grpc.server(threads, options=[("grpc.so_reuseport", 0)])
        services.add_OrchestratorServicer_to_server(servicer, server)
        try:
            port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise UserError(
                f"Cannot listen on {host}:{port}. Choose a free --port, and a --host of this machine."
            ) from None
        try:
            servicer.warm_up()
            server.start()
            yield f"{host}:{port}"
        finally:
            server.stop(_GRACE_SECONDS).wait()
