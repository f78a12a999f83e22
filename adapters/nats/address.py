"""The URLs of the NATS nodes, and their credentials from the environment."""

import os

from msgspec.structs import replace

from armful.adapters.common.broker import Broker, split_url
from armful.engine.protocol.errors import ArmfulError

_ENV_PREFIX = "ARMFUL_CLUSTER_"
_MQTT_SCHEMES = {"nats": "mqtt", "tls": "mqtts"}


class Address:
    """The parsed value of `--cluster`."""

    def __init__(self, urls: str) -> None:
        """Parse `urls`, a comma-separated list of nodes, and read `$ARMFUL_CLUSTER_*`."""
        if "@" in urls:
            raise ArmfulError(
                f"Keep credentials out of --cluster. Set ${_ENV_PREFIX}USERNAME, and put the "
                f"password in ${_ENV_PREFIX}PASSWORD or in the file ${_ENV_PREFIX}PASSWORD_FILE."
            )
        nodes = [_parse_url(url) for url in _split_list(urls) or [urls]]
        if len({scheme for scheme, _, _ in nodes}) > 1:
            raise ArmfulError("--cluster mixes nats:// and tls://. Use one for all the nodes.")
        self.urls = [f"{scheme}://{host}:{port}" for scheme, host, port in nodes]
        self._mqtt_urls = [f"{_MQTT_SCHEMES[scheme]}://{host}" for scheme, host, _ in nodes]

        names = ("username", "password_file", "ca_file", "cert_file", "key_file")
        settings = {name: os.environ.get(_ENV_PREFIX + name.upper()) or None for name in names}
        password_env = f"{_ENV_PREFIX}PASSWORD"
        self._credentials = replace(
            Broker(self._mqtt_urls[0], password_env=password_env), **settings
        )
        self.username = self._credentials.username
        if not self.username and (settings["password_file"] or os.getenv(password_env)):
            raise ArmfulError(f"A cluster password is set, but ${_ENV_PREFIX}USERNAME is not.")
        if nodes[0][0] != "tls" and _has_certificates(self._credentials):
            raise ArmfulError("Certificates are set, so --cluster must be tls://HOST:PORT.")
        self.password, self.tls = (
            self._credentials.read_password(),
            self._credentials.create_tls_context(),
        )

    def __str__(self) -> str:
        return ",".join(self.urls)

    def build_mqtt_brokers(self, configured: Broker, urls: str | None) -> list[Broker]:
        """Return the nodes' MQTT listeners.

        `urls` (`--broker`) overrides `configured` (`[broker]`). Hosts and credentials that neither
        gives default to those of the nodes.
        """
        has_credentials = configured.username or _has_certificates(configured)
        template = configured if has_credentials else self._credentials
        brokers = [
            replace(template, url=url, client_id=None)  # each partition has its own client id
            for url in _split_list(urls or configured.url) or self._mqtt_urls
        ]
        for broker in brokers:
            _ = (
                broker.get_address(),
                broker.create_tls_context(),
                broker.read_password(),
            )  # validate before joining
        return brokers


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _has_certificates(broker: Broker) -> bool:
    return bool(broker.ca_file or broker.cert_file or broker.key_file)


def _parse_url(url: str) -> tuple[str, str, int]:
    if parts := split_url(url, dict.fromkeys(_MQTT_SCHEMES, 4222)):
        scheme, host, port = parts
        return scheme, f"[{host}]" if ":" in host else host, port
    raise ArmfulError(
        f"The cluster {url!r} is not an address such as nats://HOST:4222 or tls://HOST:4222."
    )
