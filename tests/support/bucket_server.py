"""A stand-in for Google Cloud Storage on loopback, which keeps each bucket in a local folder.

It speaks as much of the JSON API as gcsfs, tensorstore and ArrayRecord use, so that the real
clients run. As in a real bucket, there are no folders and no appends.
"""

import base64
import contextlib
import email
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c


@contextlib.contextmanager
def serve(root):
    """Gives the server, whose `environment` points every client at it and at nothing else."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
    server.request_queue_size = 256
    server.server_bind()
    server.server_activate()
    server.root, server.lock = Path(root), threading.Lock()
    server.uploads, server.requests, server.refused = {}, [], ()
    server.handle_error = lambda *_: None  # A killed client hangs up.
    address = f"127.0.0.1:{server.server_port}"
    server.environment = {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}"),
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{address}",
        **dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"), address),
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "1",
        "NO_GCE_CHECK": "true",
        "EPATH_USE_TF": "0",
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_request(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, unquote(self.path)))
        bucket, _, rest = url.path.partition("/v1/b/")[2].partition("/")
        self.bucket = self.server.root / bucket
        name, _, target = rest[2:].partition("/moveTo/o/")
        name, target = unquote(name), unquote(target)
        with self.server.lock:
            if any(part in unquote(self.path) for part in self.server.refused):
                reply = 403, {"error": {"code": 403, "message": "Forbidden"}}
            elif not bucket or not self.bucket.is_dir():
                reply = 404, {"error": {"code": 404, "message": "Not Found"}}
            elif url.path.startswith("/upload"):
                reply = self.upload()
            elif not rest:
                reply = 200, {"kind": "storage#bucket", "name": bucket}
            else:
                reply = self.act_on(name, target) if name else self.list_objects()
        self.reply(*reply)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def reply(self, status, content=b"", headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def describe(self, name):
        file = self.bucket / name
        data = file.read_bytes()
        return {
            "kind": "storage#object",
            "bucket": self.bucket.name,
            "name": name,
            "size": str(len(data)),
            "generation": self.generation(name),
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode(),
            **dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z"),
        }

    def generation(self, name):
        file = self.bucket / name
        return str(file.stat().st_mtime_ns) if file.is_file() and name[-1] != "/" else "0"

    def unmet_condition(self, name):
        if self.query.get("ifGenerationMatch", self.generation(name)) != self.generation(name):
            return 412, {"error": {"code": 412, "message": "Precondition Failed"}}
        return (304,) if self.query.get("ifGenerationNotMatch") == self.generation(name) else None

    def list_objects(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        below = (self.bucket / prefix.rpartition("/")[0]).rglob("*")
        names = sorted(str(file.relative_to(self.bucket)) for file in below if file.is_file())
        start, stop = self.query.get("startOffset", ""), self.query.get("endOffset", "\uffff")
        items, folders = [], set()
        for name in (name for name in names if name.startswith(prefix) and start <= name < stop):
            if delimiter and delimiter in name[len(prefix) :]:
                folders.add(name[: name.index(delimiter, len(prefix)) + 1])
            else:
                items.append(self.describe(name))
        listing = {"items": items, "prefixes": sorted(folders)}
        return 200, {"kind": "storage#objects", **{k: v for k, v in listing.items() if v}}

    def act_on(self, name, target):
        if self.generation(name) == "0":
            return 404, {"error": {"code": 404, "message": "No such object"}}
        if unmet := self.unmet_condition(name):
            return unmet
        file = self.bucket / name
        if self.command == "DELETE" or target:
            reply = self.store(target, file.read_bytes()) if target else (204,)
            file.unlink()
            while (file := file.parent) != self.bucket and not any(file.iterdir()):
                file.rmdir()
            return reply
        if self.query.get("alt") != "media":
            return 200, self.describe(name)
        data, headers = file.read_bytes(), {"x-goog-generation": self.generation(name)}
        if "Range" not in self.headers:
            return 200, data, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(data) - int(last), 0)
        part = data[start : int(last) + 1 if first and last else None]
        span = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}
        return (
            (206, part, headers | span)
            if part
            else (416, {"error": {"message": "not satisfiable"}})
        )

    def upload(self):
        kind = self.query.get("uploadType")
        if session := self.query.get("upload_id"):
            name, data = self.server.uploads[session]
            data += self.body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
            return self.store(name, bytes(data))
        if kind == "resumable":
            session = str(len(self.server.uploads))
            self.server.uploads[session] = (json.loads(self.body)["name"], bytearray())
            url = f"http://{self.headers['Host']}{self.path}&upload_id={session}"
            return 200, b"", {"Location": url}
        if kind == "media":
            return self.store(self.query["name"], self.body)
        header = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
        boundary = b"\n--" + email.message_from_bytes(header).get_boundary().encode()
        about, data = (p.split(b"\n\n", 1)[1] for p in (b"\n" + self.body).split(boundary)[1:3])
        return self.store(json.loads(about)["name"], data)

    def store(self, name, data):
        if unmet := self.unmet_condition(name):
            return unmet
        if name.endswith("/"):  # A folder's marker, which is not kept.
            return 200, {"name": name, "size": "0", "generation": "1"}
        (self.bucket / name).parent.mkdir(parents=True, exist_ok=True)
        (self.bucket / name).write_bytes(data)
        return 200, self.describe(name)
