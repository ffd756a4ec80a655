"""Google Cloud Storage: its JSON API, which gcsfs uses, and its XML API, which deltalake uses."""

import base64
import hashlib
import json
import re
import threading
from datetime import datetime, timezone
from email.utils import format_datetime
from urllib.parse import parse_qs

from tests.support.stand_ins.web import Reply, WebServer

NOT_FOUND = Reply(404, {"error": {"code": 404, "message": "Not Found"}})


class GCS(WebServer):
    def __init__(self):
        super().__init__(
            {
                "POST /token": self.token,
                "GET /storage/v1/b/([^/]+)/o/?": self.list_json,
                "GET (?:/download)?/storage/v1/b/([^/]+)/o/(.+)": self.get_json,
                "DELETE /storage/v1/b/([^/]+)/o/(.+)": self.delete,
                "POST /storage/v1/b/([^/]+)/o/(.+)/rewriteTo/b/[^/]+/o/(.+)": self.copy,
                "POST /upload/storage/v1/b/([^/]+)/o": self.upload,
                "GET /([^/]+)/?": self.list_xml,
                "(?:GET|HEAD) /([^/]+)/(.+)": self.download,
                "PUT /([^/]+)/(.+)": self.put,
                "DELETE /([^/]+)/(.+)": self.delete,
            }
        )
        self.buckets, self.lock = {}, threading.Lock()

    def identities(self):
        """Who made the requests so far. A token here is the signed claim that it was given for."""
        tokens = [it.headers.get("Authorization", "").split(".") for it in self.requests if it.path != "/token"]
        return {json.loads(base64.urlsafe_b64decode(f"{it[1]}=="))["iss"] if it[1:] else None for it in tokens}

    def token(self, request):
        return {"access_token": parse_qs(request.body.decode())["assertion"][0], "expires_in": 3600}

    def store(self, bucket, key, data):
        self.buckets[bucket][key] = data, datetime.now(timezone.utc)
        return self.resource(bucket, key)

    def resource(self, bucket, key):
        data, written = self.buckets[bucket][key]
        at = written.strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
        named = {"kind": "storage#object", "bucket": bucket, "name": key, "size": str(len(data)), "generation": "1"}
        return {**named, "updated": at, "timeCreated": at, "etag": hashlib.sha256(data).hexdigest()}

    def listing(self, request, bucket):
        prefix, after = request.query.get("prefix", ""), request.query.get("start-after", "")
        keys = sorted(key for key in list(self.buckets[bucket]) if key.startswith(prefix) and key > after)
        deeper = [key for key in keys if request.query.get("delimiter") and "/" in key[len(prefix) :]]
        folders = sorted({f"{prefix}{key[len(prefix) :].partition('/')[0]}/" for key in deeper})
        return [self.resource(bucket, key) for key in keys if key not in deeper], folders

    def list_json(self, request, bucket):
        if bucket not in self.buckets:
            return NOT_FOUND
        return dict(zip(("items", "prefixes"), self.listing(request, bucket), strict=True))

    def list_xml(self, request, bucket):
        files, folders = self.listing(request, bucket)
        entry = "<Contents><Key>{name}</Key><Size>{size}</Size><LastModified>{updated}</LastModified></Contents>"
        entries = [entry.format(**file) for file in files]
        entries += [f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>" for folder in folders]
        return Reply(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    def get_json(self, request, bucket, key):
        if key not in self.buckets.get(bucket, ()):
            return NOT_FOUND
        return (
            self.download(request, bucket, key) if request.query.get("alt") == "media" else self.resource(bucket, key)
        )

    def download(self, request, bucket, key):
        if key not in self.buckets.get(bucket, ()):
            return NOT_FOUND
        data, written = self.buckets[bucket][key]
        headers = [("ETag", self.resource(bucket, key)["etag"]), ("Last-Modified", format_datetime(written, True))]
        if not (part := re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))):
            return Reply(200, data, headers)
        first = int(part[1]) if part[1] else max(len(data) - int(part[2]), 0)
        last = min(int(part[2]) if part[1] and part[2] else len(data), len(data) - 1)
        return Reply(206, data[first : last + 1], [*headers, ("Content-Range", f"bytes {first}-{last}/{len(data)}")])

    def put(self, request, bucket, key):
        with self.lock:
            if request.headers.get("x-goog-if-generation-match") == "0" and key in self.buckets[bucket]:
                return Reply(412)
            return Reply(200, b"", [("ETag", self.store(bucket, key, request.body)["etag"])])

    def upload(self, request, bucket):
        _, about, content, _ = request.body.split(request.body.partition(b"\n")[0])
        name = json.loads(about.split(b"\n\n", 1)[1])["name"]
        with self.lock:
            if request.query.get("ifGenerationMatch") == "0" and name in self.buckets[bucket]:
                return Reply(412, {"error": {"code": 412, "message": "Precondition Failed"}})
            return self.store(bucket, name, content.split(b"\n\n", 1)[1].removesuffix(b"\n"))

    def copy(self, _, bucket, key, new):
        return {"done": True, "resource": self.store(bucket, new, self.buckets[bucket][key][0])}

    def delete(self, _, bucket, key):
        return Reply(204) if self.buckets[bucket].pop(key, None) else NOT_FOUND
