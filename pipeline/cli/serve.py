"""`tiger serve`: a page and an image API for a model."""

import ipaddress
import logging
import socket
from argparse import Namespace
from contextlib import suppress

from ..errors import TigerError
from ..runs.run import find_checkpoint

log = logging.getLogger(__name__)


def serve(args: Namespace) -> None:
    find_checkpoint(args.model)  # so that a mistake comes before the slow imports
    try:
        listener = socket.create_server(
            (args.host, args.port), family=socket.AF_INET6 if ":" in args.host else socket.AF_INET
        )
    except OSError as error:
        raise TigerError(f"Port {args.port} of {args.host} cannot be used: {error}. Change --port or --host.") from None
    import uvicorn

    from ..inference.serving.app import make_app
    from ..inference.serving.steps import Steps

    with listener, suppress(KeyboardInterrupt):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a body waits 40 ms behind its headers
        address, port = listener.getsockname()[:2]
        host = f"[{args.host}]" if ":" in args.host else args.host
        if not (local := ipaddress.ip_address(address).is_loopback):
            log.warning("Anyone who can reach port %s can use the model: the server asks for no password.", port)
        app = make_app(Steps(args.model), [host, "localhost", "127.0.0.1", "[::1]"] if local else ["*"])
        print(f"Open http://{host}:{port}\nOpenAI's clients take http://{host}:{port}/v1\nCtrl-C ends it.", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
