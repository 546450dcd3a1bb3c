"""The HTTP side of rank 0.

A request's body is read (`bodies`), parsed and tokenised in another process (`preparers`, `preparer/`)
and submitted to the coordinator (`channels`). Its tokens become text (`transcript`, `markup/`), written
(`responses`) in the format of its route (`dialects/`). `routes` joins these steps.
"""
