"""How the clients and the evaluations reach servers.

A request goes through `router`, which picks one of the live `replicas`, to that replica's
`connection`, which `uploads` its files and sends it in the `wire` format.
"""
