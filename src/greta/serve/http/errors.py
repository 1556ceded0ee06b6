"""Failures, in OpenAI's shape."""

import json
from typing import Any

from starlette.responses import Response

from greta.errors import Closed, DeviceLost, Error, InvalidArgument, OutOfMemory
from greta.llm.client import ContextExceeded
from greta.serve.link import WorkerLost

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Refusal(Error):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        match error:
            case Refusal():
                return error
            case ContextExceeded():
                return cls(400, str(error), "context_length_exceeded")
            case InvalidArgument():
                return cls(400, str(error))
            case WorkerLost() | DeviceLost() | OutOfMemory() | Closed():
                return cls(503, str(error), "worker_unavailable")
            case Error():
                return cls(500, str(error))
        return cls(500, "the server failed; its standard error has the details")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return json_response(self.body(), self.status)


def encoded(value: object) -> bytes:
    """In ASCII: some clients split a stream at U+2028, and a client's text may not be UTF-8."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: object, status: int = 200) -> Response:
    return Response(encoded(value), status, _HEADERS.get(status), "application/json")
