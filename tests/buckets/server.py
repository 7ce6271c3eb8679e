"""A stand-in for Cloud Storage's JSON API on loopback, as an account with only an object role sees it."""

import base64
import contextlib
import http.server
import itertools
import json
import re
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c


class Server(http.server.ThreadingHTTPServer):
    """Serves every bucket's name from one set of objects.

    Attributes:
        fault: Called with each request's method and URL. It returns None, a status to fail with, "drop" to
            close the connection, or "lose" to do what was asked and then answer 503.
        downloads: The name and the number of bytes of each read of an object's content.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.lock, self._generation = threading.Lock(), itertools.count(10**15)
        self.reset()

    def reset(self):
        self.objects, self.generations, self.downloads = {}, {}, []
        self.fault = lambda method, url: None

    def put(self, name, content):
        self.objects[name], self.generations[name] = content, str(next(self._generation))
        return self.describe(name)

    def put_folder(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def describe(self, name):
        crc = base64.b64encode(google_crc32c.value(self.objects[name]).to_bytes(4)).decode()
        times = dict.fromkeys(("timeCreated", "updated"), "2025-01-01T00:00:00.000Z")
        versions = {"generation": self.generations[name], "metageneration": "1"}
        size = str(len(self.objects[name]))
        return {"kind": "storage#object", "name": name, "size": size, "crc32c": crc} | versions | times

    def listing(self, prefix, delimiter):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        nested = [name for name in names if delimiter and "/" in name.removeprefix(prefix)]
        folders = {prefix + name.removeprefix(prefix).partition("/")[0] + "/" for name in nested}
        items = [self.describe(name) for name in names if name not in nested]
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}


def failure(status):
    return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}, {}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # gcsfs asks two things at once, and cancels the slower
            super().handle()

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            fault = self.server.fault(self.command, unquote(self.path))
            if fault == "drop":
                self.close_connection = True
                return
            answer = failure(fault) if isinstance(fault, int) else self.answer(body)
        status, content, headers = failure(503) if fault == "lose" else answer
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass

    def answer(self, body):
        store, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if not (route := re.search(r"/b/[^/]+/o(?:/([^/]+)(?:/(\w+).*?([^/]*))?)?/?$", url.path)):
            return failure(403 if "/storage/" in url.path else 404)  # a bucket's own metadata, or the VM's
        name, verb = unquote(route[1] or query.get("name", "")), route[2]
        generation = store.generations.get(name, "0")
        if query.get("ifGenerationMatch", generation) != generation:
            return failure(412)
        if url.path.startswith("/upload/"):
            return self.upload(name, query["uploadType"], body)
        if not name:
            return 200, store.listing(query.get("prefix", ""), query.get("delimiter")), {}
        if verb == "compose":
            parts = (store.objects[part["name"]] for part in json.loads(body)["sourceObjects"])
            return 200, store.put(name, b"".join(parts)), {}
        if name not in store.objects:
            return failure(404)
        if verb == "rewriteTo":
            return 200, {"done": True, "resource": store.put(unquote(route[3]), store.objects[name])}, {}
        if self.command == "DELETE":
            del store.objects[name], store.generations[name]
            return 204, b"", {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        return self.download(name) if query.get("alt") == "media" else (200, store.describe(name), {})

    def upload(self, name, kind, body):
        if kind == "resumable":  # the content follows in one request
            path = f"{urlsplit(self.path).path}?uploadType=media&name={json.loads(body)['name']}"
            return 200, b"", {"Location": f"http://{self.server.address}{path}"}
        if kind == "multipart":
            _, metadata, content, _ = (b"\n" + body).split(b"\n" + body.partition(b"\n")[0])
            name, body = json.loads(metadata.partition(b"\n\n")[2])["name"], content.partition(b"\n\n")[2]
        return 200, self.server.put(name, body), {}

    def download(self, name):
        whole = content = self.server.objects[name]
        status, headers = 200, {"x-goog-generation": self.server.generations[name]}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start = int(span[1])
            status, content = 206, whole[start : int(span[2] or len(whole)) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(content) - 1}/{len(whole)}"
        self.server.downloads.append((name, len(content)))
        return status, content, headers
