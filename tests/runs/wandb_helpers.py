"""Reading W&B's offline files, and a W&B server of our own on the loopback address."""

import gzip
import http.server
import json
import struct
import threading
from types import SimpleNamespace

_HEADER, _BLOCK, _FULL, _LAST = 7, 32768, 1, 4


def read_offline(folder, run_id):
    """A .wandb file is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    content, position, pieces = path.read_bytes(), _HEADER, b""
    run = SimpleNamespace(history=[], summary={}, exit_code=None)
    while position + _HEADER <= len(content):
        if -position % _BLOCK in range(1, _HEADER):
            position += -position % _BLOCK
        _, length, kind = struct.unpack_from("<IHB", content, position)
        position += _HEADER + length
        pieces += content[position - length : position]
        if kind in (_FULL, _LAST):
            record, pieces = Record.FromString(pieces), b""
            if record.HasField("run"):
                run.about, run.config = record.run, _values(record.run.config.update)
            if record.HasField("history"):
                run.history.append(_values(record.history.item))
            if record.HasField("exit"):
                run.exit_code = record.exit.exit_code
            run.summary.update(_values(record.summary.update))
    return run


def _values(items):
    values = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
    return {name: value for name, value in values.items() if name == "_step" or not name.startswith("_")}


class Server(http.server.ThreadingHTTPServer):
    """Just enough for the real client to create a run, continue it and stream to it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history, self.exit_codes, self.ids = [], [], set()
        self.answering = threading.Event()
        self.answering.set()
        self.stream_status = 200
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # Clients are killed in mid-request.

    def stream(self, request):
        self.history += map(json.loads, request.get("files", {}).get("wandb-history.jsonl", {}).get("content", []))
        self.exit_codes += [request["exitcode"]] if "exitcode" in request else []
        return {}

    def graphql(self, request):
        query, variables = request["query"], request.get("variables") or {}
        project = {"id": "p", "name": "tests", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in query:
            self.ids.add(variables["name"])
            bucket = {"id": "b", "name": variables["name"], "displayName": "run", "config": "{}", "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "RunResumeStatus" in query:
            bucket = {
                "id": "b",
                "name": variables["name"],
                "historyLineCount": len(self.history),
                "historyTail": json.dumps([json.dumps(line) for line in self.history[-1:]]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "summaryMetrics": "{}",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"data": {"model": {**project, "bucket": bucket if variables["name"] in self.ids else None}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/files"} for name in variables["files"]]
            return {"data": {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}}
        if "viewer" in query:
            return {"data": {"viewer": {"id": "u", "entity": "me", "username": "me", "teams": {"edges": []}}}}
        return {"data": {}}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        self.server.answering.wait()
        is_stream = self.path.endswith("file_stream")
        answer = json.dumps((self.server.stream if is_stream else self.server.graphql)(request)).encode()
        self.send_response(self.server.stream_status if is_stream else 200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass
