from .live_routes import create_live_app as create_live_app
from .review_routes import create_review_app as create_review_app
from .server import serve_app as serve_app
