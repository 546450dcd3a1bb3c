"""The HTTP side of rank 0.

`routes` reads a request's body, has a preparer parse and tokenise it, and submits it to the coordinator through
`channels`. A `chat.transcript` turns its tokens into text, which `replies` writes in the route's dialect.
"""
