"""The HTTP server that the gateway and the router share."""
