"""A web server on loopback that misbehaves as told, and remembers what it was asked."""

import select
import socket
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler

from tests.making import encoded, image


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.asked.append(self.path)
        page = self.server.pages.get(self.path)
        with suppress(OSError):  # the client hung up
            if callable(page):
                page(self)
            elif isinstance(page, int):
                self.answer(b"", page)
            elif page is not None:
                self.answer(page)
            elif (name := self.path[1:].removesuffix(".jpg")).isdigit():
                self.answer(encoded(image(int(name)), "JPEG"))
            else:
                self.answer(b"", 404)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, body, status=200, headers=(), sent=None):
        """With `sent`, the connection breaks after so many bytes."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])
        self.close_connection = self.close_connection or sent is not None

    def log_message(self, *_):
        pass


class Web(ThreadingHTTPServer):
    """`/NUMBER.jpg` is that image, unless `pages` has other bytes, a status or a function for the path."""

    request_queue_size = 256

    def __init__(self, host):
        super().__init__((host, 0), Handler)
        self.pages, self.asked, self.url = {}, [], f"http://{host}:{self.server_port}"

    def handle_error(self, *_):
        pass

    def take_asked(self):
        asked, self.asked = Counter(self.asked), []
        return asked

    def listing(self, paths):
        return "".join(f"{self.url}/{path}\tcaption of {path}\n" for path in paths)


@contextmanager
def serving(host="127.0.0.1", tls=None):
    with Web(host) as server:
        if tls:
            server.socket, server.url = tls.wrap_socket(server.socket, server_side=True), f"https{server.url[4:]}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def cutting_proxy(port, cuts):
    """Passes connections on to a loopback port. The first few break after the numbers of bytes in `cuts`."""

    class Relay(BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as upstream:
                sent = 0
                while data := (side := select.select([self.request, upstream], [], [])[0][0]).recv(4096):
                    sent += len(data)
                    if cuts and sent > cuts[-1]:
                        cuts.pop()
                        return
                    (self.request if side is upstream else upstream).sendall(data)

    with serving() as server:
        server.RequestHandlerClass = Relay
        yield server.url


@contextmanager
def gateway(port, rule, tls=None):
    """Passes requests on to a loopback port, but for those to which `rule` gives a status, an S3 code and headers."""

    class Gate(Handler):
        def do_GET(self):
            if refusal := rule(self):
                status, code, headers = refusal
                body, self.close_connection = f"<Error><Code>{code}</Code></Error>".encode(), True
                return self.answer(b"" if self.command == "HEAD" else body, status, {**headers, "Connection": "close"})
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(HTTPConnection("127.0.0.1", port)) as upstream:
                upstream.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                response = upstream.getresponse()
                headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
                self.answer(response.read(), response.status, headers)

        do_PUT = do_POST = do_DELETE = do_GET

    with serving(tls=tls) as server:
        server.RequestHandlerClass = Gate
        yield server.url
