"""Middleware in front of the routes: the API key, and the allowed CORS origins."""

import hmac
import re
from collections.abc import Collection, Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from greta.errors import InvalidArgument
from greta.serve.http.errors import Refusal
from greta.serve.http.metrics import Metrics


def check_key(api_key: str | None) -> None:
    """An empty key is most likely a variable that was not set, and must not open the server."""
    if api_key is not None and not (
        isinstance(api_key, str) and api_key and all("!" <= symbol <= "~" for symbol in api_key)
    ):
        raise InvalidArgument("an API key must be printable ASCII with no spaces, and not empty")


def origins_of(given: Iterable[str]) -> list[str]:
    """Normalise origins to the form that browsers send. An entry may be a comma-separated list."""
    origins = []
    for text in (text.strip() for entry in given for text in str(entry).split(",")):
        origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().rstrip("/"))
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
            raise InvalidArgument(
                f"{text!r:.80} is not an origin; give one such as http://localhost:5173, or *"
            )
        origins.append(origin)
    return origins


def route_of(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")))


class Gate:
    """Checks the key and counts responses. Without the key, only a reduced /health is served."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self._app, self._key, self._metrics, self._routes = app, api_key, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # A client's base URL may end in a slash, and few follow a redirect of a POST.
        scope["path"] = "/" + "/".join(filter(None, scope["path"].split("/")))
        route, headers = route_of(scope), Headers(scope=scope)

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                label = route if route in self._routes else "other"
                self._metrics.responses.labels(label, message["status"]).inc()
            await send(message)

        scope["greta.trusted"] = trusted = self._trusts(headers)
        if scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
            problem = "no browser origin is allowed; `greta serve --allow-origin` names one"
            refusal = Refusal(403, problem, "origin_not_allowed")
        elif trusted or route == "/health":
            return await self._app(scope, receive, counting)
        else:
            forms = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
            problem = f"the API key is missing or wrong; send it as {forms}"
            refusal = Refusal(401, problem, "invalid_api_key")
        await refusal.response(route)(scope, receive, counting)

    def _trusts(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token * (scheme.lower() == "bearer"), headers.get("x-api-key", "")
        return self._key is None or any(
            hmac.compare_digest(key.strip().encode(), self._key.encode()) for key in given
        )
