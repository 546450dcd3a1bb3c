"""A router in front of several engines.

A request is measured in another process (`measuring`), placed by the pure `policy`, and passed through by an
`exchange`, which moves it to another of the `backends` if its own dies. `routes` joins these steps.
On other engines than tf-actor, `isolation` keeps callers' cached prefixes apart.
"""
