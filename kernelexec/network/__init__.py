"""Allow-lists and secrets.

A sandbox with an allow-list has a private network in which every address is local. The host holds the sockets that
answer there, and makes each allowed connection itself. So no client needs to know of a proxy, and nothing leaves
unless `gateway.py` carries it.
"""
