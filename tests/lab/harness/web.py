"""A small threaded HTTP server around a function."""

import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler


def serve(listener, respond):
    """Serve until `stop(listener)`.

    `respond(method, path, headers, body)` returns a status, a content type and text, or None to hang up.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            length = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(length)
            reply = respond(self.command, self.path, self.headers, body) if len(body) == length else None
            if reply is None:
                self.close_connection = True
                return
            status, content_type, text = reply
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        do_PUT = do_POST = do_GET

        def log_message(self, *_):
            pass

    def converse(connection, client):
        with connection, contextlib.suppress(ConnectionError):  # tests kill clients on purpose
            Handler(connection, client, None)

    def accept():
        with listener, contextlib.suppress(OSError):
            while True:
                threading.Thread(target=converse, args=listener.accept(), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def stop(listener):
    listener.shutdown(socket.SHUT_RDWR)
