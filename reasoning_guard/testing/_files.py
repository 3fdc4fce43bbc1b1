"""The Files API: uploads, and the results of batches."""

import gzip
import io
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from email.parser import HeaderParser

from reasoning_guard.testing._http import (
    Json,
    Request,
    Response,
    build_bytes_response,
    build_error_response,
    build_json_response,
    build_page_response,
)
from reasoning_guard.testing._script import Refusal

_MAX_BYTES = 200 * 1024 * 1024
_PURPOSES = ("assistants", "batch", "fine-tune", "vision", "user_data", "evals")


@dataclass(frozen=True)
class File:
    fields: Json
    compressed: bytes  # so that a large batch takes little memory

    def read_lines(self) -> Iterator[bytes]:
        with gzip.open(io.BytesIO(self.compressed)) as file:
            yield from file


class Files:
    def __init__(self) -> None:
        self.by_id: dict[str, File] = {}

    def add_file(self, filename: str, purpose: str, parts: Iterable[bytes | memoryview]) -> Json:
        compressed = io.BytesIO()
        with gzip.open(compressed, "wb", compresslevel=1) as file:
            size = sum(file.write(part) for part in parts)
        fields: Json = {
            "id": f"file-{secrets.token_hex(12)}",
            "object": "file",
            "bytes": size,
            "created_at": int(time.time()),
            "expires_at": None,
            "filename": filename,
            "purpose": purpose,
            "status": "processed",
            "status_details": None,
        }
        self.by_id[fields["id"]] = File(fields, compressed.getvalue())
        return fields

    def route_request(self, request: Request, file_id: str | None, action: str | None) -> Response | None:
        if file_id is None:
            return self._upload_file(request) if request.method == "POST" else self._list_files(request)
        file = self.by_id.get(file_id)
        if file is None:
            return build_error_response(Refusal(404, f"No such File object: {file_id}", "id"))
        match request.method, action:
            case "GET", None:
                return build_json_response(file.fields)
            case "GET", "content":
                return build_bytes_response(gzip.decompress(file.compressed))
            case "DELETE", None:
                self.by_id.pop(file_id, None)
                return build_json_response({"id": file_id, "object": "file", "deleted": True})
        return None

    def _upload_file(self, request: Request) -> Response:
        form = _parse_form(request)
        if "file" not in form or "purpose" not in form:
            return build_error_response(Refusal(message="'file' and 'purpose' are required properties."))
        filename, content = form["file"]
        purpose = str(form["purpose"][1], errors="replace")
        if purpose not in _PURPOSES:
            return build_error_response(Refusal(400, f"'{purpose}' is not one of {list(_PURPOSES)}.", "purpose"))
        if len(content) > _MAX_BYTES:
            return build_error_response(
                Refusal(413, f"The file is larger than the maximum of {_MAX_BYTES} bytes.", "file")
            )
        return build_json_response(self.add_file(filename, purpose, [content]))

    def _list_files(self, request: Request) -> Response:
        purpose = request.query.get("purpose")
        files = [file.fields for file in self.by_id.copy().values() if purpose in (None, file.fields["purpose"])]
        ordered = files if request.query.get("order") == "asc" else files[::-1]
        return build_page_response(ordered, request, default_limit=10_000, max_limit=10_000)


def _parse_form(request: Request) -> dict[str, tuple[str, memoryview]]:
    """Return each field's filename and content. `email` parses only the headers: it would copy a body repeatedly."""
    parse, content = HeaderParser().parsestr, request.content
    boundary = parse(f"content-type: {request.headers.get('content-type', '')}").get_boundary()
    delimiter = f"\r\n--{boundary}".encode()
    form, start = {}, len(delimiter)
    while (end := content.find(delimiter, start)) >= 0 and (header_end := content.find(b"\r\n\r\n", start, end)) >= 0:
        headers = parse(content[start:header_end].decode(errors="replace").lstrip())
        name = str(headers.get_param("name", header="content-disposition"))
        form[name] = headers.get_filename("upload"), memoryview(content)[header_end + 4 : end]
        start = end + len(delimiter)
    return form
