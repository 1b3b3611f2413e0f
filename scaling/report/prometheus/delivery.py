"""Metrics to node_exporter's textfile collector, or to a Pushgateway."""

from functools import partial
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit

from prometheus_client import CollectorRegistry, push_to_gateway, write_to_textfile
from prometheus_client.exposition import basic_auth_handler

from scaling.errors import UsageError
from scaling.messages import say

JOB = "scaling"


def write(registry: CollectorRegistry, path: Path) -> None:
    if path.suffix != ".prom":
        raise UsageError(f"node_exporter would pass over {path}: its name has to end in .prom")
    try:
        write_to_textfile(str(path), registry)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    say(f"Wrote {path}")


def push(registry: CollectorRegistry, url: str, job: str = JOB) -> None:
    """Replaces all that `job` pushed before, so last night's figures never stand for tonight's."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        # A / or # in a password makes a port or a path of the rest, which messages would show.
        usable = parts.hostname and parts.port != 0 and url.count("@") == parts.netloc.count("@")
    except ValueError:
        usable = False
    if not usable or parts.scheme not in ("http", "https"):
        raise UsageError(
            "a Pushgateway's address is http[s]://[USER:PASSWORD@]HOST[:PORT], "
            "with %2F for a / in the password, and so on"
        )
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    user, password = (each and unquote(each) for each in (parts.username, parts.password))
    handler = partial(basic_auth_handler, username=user, password=password)
    try:
        push_to_gateway(address, job, registry, handler=handler)
    except (OSError, HTTPException, ValueError) as error:
        raise UsageError(f"cannot push to {address}: {str(error).strip('<>')}") from None
    say(f"Pushed to {address} as job {job}")
