"""Someone else's OpenAI server, on loopback. A chat whose model or last message is "hold" waits to be released."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Endpoint(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/v1"
        # Each request's model and authorization.
        self.asked: list[tuple[str, str | None]] = []
        self.held: list[threading.Event] = []

    def release(self) -> None:
        while self.held:
            self.held.pop().set()


class Handler(BaseHTTPRequestHandler):
    server: Endpoint

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.asked.append((body["model"], self.headers["authorization"]))
        message = body["messages"][-1]["content"]
        if "hold" in (message, body["model"]):
            self.server.held.append(released := threading.Event())
            released.wait()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": message[:20]}}]}).encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving() -> Iterator[Endpoint]:
    with Endpoint() as endpoint:
        threading.Thread(target=endpoint.serve_forever).start()
        try:
            yield endpoint
        finally:
            endpoint.release()
            endpoint.shutdown()
