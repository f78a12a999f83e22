"""The HTTP API: the FastAPI application, its server thread, and a client for `--server`."""

API_PREFIX = "/api/v1"
MAX_BODY_BYTES = 16 << 20
MAX_PAGE_SIZE = 1000
