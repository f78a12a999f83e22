"""The engine's HTTP listeners, from command-line options and the config."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct
from prometheus_client import CollectorRegistry

from armful.adapters.common.health import Health
from armful.adapters.config.file import Service
from armful.adapters.operations.state_location import StateLocation
from armful.engine.protocol.errors import ArmfulError


class HttpOptions(Struct, frozen=True):
    """Each option that is set overrides the `[service]` key of the same name."""

    location: StateLocation
    http: str | None = None
    metrics: str | None = None
    tls_cert_file: Path | None = None
    tls_key_file: Path | None = None


@contextmanager
def run_http_listeners(
    options: HttpOptions,
    service: Service,
    get_health: Callable[[], Health],
    registry: CollectorRegistry,
) -> Iterator[bool]:
    """Serve the configured addresses until the block ends. Yield whether there are any."""
    api_address, metrics_address = options.http or service.http, options.metrics or service.metrics
    cert_file = options.tls_cert_file or service.tls_cert_file
    key_file = options.tls_key_file or service.tls_key_file
    if (options.tls_cert_file or options.tls_key_file) and not api_address:
        raise ArmfulError("--tls-cert and --tls-key apply to --http, which is not set.")
    if not (api_address or metrics_address):
        yield False
        return
    from armful.adapters.http.server import serve_http, serve_metrics  # the import takes 0.4 s

    arguments = options.location, get_health, registry
    with ExitStack() as stack:
        if metrics_address:
            stack.enter_context(serve_metrics(metrics_address, *arguments))
        if api_address:
            from armful.adapters.dashboard.extension import add_dashboard

            stack.enter_context(
                serve_http(
                    api_address,
                    *arguments,
                    tls_cert_file=cert_file,
                    tls_key_file=key_file,
                    extensions=[add_dashboard],
                )
            )
        yield True
