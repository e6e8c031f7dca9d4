"""An address that holds a server's API key, for clients that are given only a URL.

SGLang reads the key from a header alone. This proxy takes it from the start of the path.
"""

import hmac
import http.client
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PER_HOP = ("connection", "transfer-encoding")


@contextmanager
def url_with_key(host: str, port: int, key: str) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def relay(self) -> None:
            given, _, path = self.path[1:].partition("/")
            if not hmac.compare_digest(given.encode(), key.encode()):
                self.send_error(401)
                return
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            del self.headers["Authorization"]
            headers = {**self.headers, "Authorization": f"Bearer {key}"}
            with closing(http.client.HTTPConnection(host, port)) as server, suppress(OSError):
                server.request(self.command, f"/{path}", body, headers)
                reply = server.getresponse()
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name.lower() not in _PER_HOP:
                        self.send_header(name, value)
                self.end_headers()
                while data := reply.read1():
                    self.wfile.write(data)

        do_GET = do_POST = do_PUT = do_DELETE = relay

    with ThreadingHTTPServer((host, 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://{host}:{proxy.server_port}/{key}"
        finally:
            proxy.shutdown()
