"""The HTTP server. Each protocol is translated to the same requests, which share one session."""
