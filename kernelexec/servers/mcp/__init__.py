"""The Model Context Protocol server."""

from kernelexec.extras import requiring

with requiring("mcp", "mcp>=2.4"):
    from kernelexec.servers.mcp.server import build_server
    from kernelexec.servers.mcp.transports import serve_http, serve_stdio, url_of

__all__ = ["build_server", "serve_http", "serve_stdio", "url_of"]
