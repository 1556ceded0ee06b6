"""Failures, in the shape that each API gives them."""

import json
from typing import Any

from starlette.responses import Response

from greta.errors import Closed, DeviceLost, Error, InvalidArgument, OutOfMemory
from greta.llm.chat import WrongField
from greta.llm.tokenizer import ContextExceeded
from greta.serve.link import WorkerLost

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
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
            case WrongField():
                return cls(400, str(error), param=error.field)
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

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Claude Code compacts its history when it sees these words.
        lead = "prompt is too long: " * (self.code == "context_length_exceeded")
        return {"type": "error", "error": {"type": kind, "message": lead + str(self)}}

    def response(self, route: str) -> Response:
        body = self.anthropic_body() if route.startswith("/v1/messages") else self.body()
        return json_response(body, self.status)


def encoded(value: object) -> bytes:
    """JSON in ASCII: some clients split a stream at U+2028, and a client's text may not be
    UTF-8."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: object, status: int = 200) -> Response:
    return Response(encoded(value), status, _HEADERS.get(status), "application/json")
