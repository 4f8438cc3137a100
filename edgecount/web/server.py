"""The local web server of the live page and the review page."""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from socket import AF_INET, AF_INET6, create_server
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request
from werkzeug.serving import make_server

from edgecount.utils import InputError, is_loopback

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def create_page_app(page_name: str, token: str | None = None) -> Flask:
    """Creates an app that serves the static file `page_name` at `/`, and rejects cross-origin requests.

    With a `token`, every request needs it: the first as `?token=`, and later ones in the cookie that this sets.
    Without one, the Host header must be a loopback name, which prevents DNS rebinding.
    """
    app = Flask(__name__, static_folder=Path(__file__).parents[1] / "static")
    app.add_url_rule("/", "page", lambda: app.send_static_file(page_name))

    def is_valid_token(value: str | None) -> bool:
        return bool(token and value and secrets.compare_digest(value.encode(), token.encode()))

    @app.before_request
    def authorize_request() -> None:
        if token and not (is_valid_token(request.args.get("token")) or is_valid_token(request.cookies.get("token"))):
            abort(403, "This page requires its token: add ?token=... to the URL.")
        if not token and not is_loopback(urlsplit(request.host_url).hostname or ""):
            abort(403, "This page is served at 127.0.0.1 only.")
        if request.headers.get("Origin") not in (None, request.host_url.rstrip("/")):
            abort(403, "Cross-origin requests are not allowed.")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if token and is_valid_token(request.args.get("token")):
            response.set_cookie("token", token, httponly=True, samesite="Strict")
        return response

    return app


@contextmanager
def serve_app(app: Flask, host: str, port: int) -> Iterator[str]:
    """Serves `app` in a background thread until the context exits.

    Args:
        app: The application.
        host: The IPv4 or IPv6 address, or the host name, to listen on.
        port: The TCP port; 0 selects a free one.

    Yields:
        The URL of the page.

    Raises:
        InputError: The address cannot be bound.
    """
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # its request log would contain the token
    try:
        listener = create_server((host, port), family=AF_INET6 if ":" in host else AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    with listener:
        server = make_server(host, port, app, threaded=True, fd=listener.fileno())
        threading.Thread(target=server.serve_forever, args=(0.2,), name="web server", daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        finally:
            server.shutdown()
