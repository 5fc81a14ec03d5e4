"""An OpenAI-compatible server on loopback, whose replies a test scripts."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """`server.script` takes the request. It returns the model's text, its JSON, or (status, body, content type)."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(body)
        reply = self.server.script(body | {"authorization": self.headers["Authorization"]})
        if not isinstance(reply, tuple):
            reply = _completion(reply if isinstance(reply, str) else json.dumps(reply), body.get("stream"))
        self.send_response(reply[0])
        self.send_header("Content-Type", reply[2])
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(reply[1].encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # the default of 5 drops some of a batch's connections, which then wait a second


def failure(status, message):
    return status, json.dumps({"error": {"message": message}}), "application/json"


@contextmanager
def serving():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.flags = ["--base-url", server.url, "--model", "mock"]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def _completion(text, is_stream):
    finish = {"finish_reason": "stop", "index": 0}
    if is_stream:
        choices = [{"delta": {"content": c}, "index": 0} for c in text] + [{"delta": {}, **finish}]
        return 200, "".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices), "text/event-stream"
    usage = {"prompt_tokens": 999, "completion_tokens": 2}
    return 200, json.dumps({"choices": [{"message": {"content": text}, **finish}], "usage": usage}), "application/json"
