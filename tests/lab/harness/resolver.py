"""The VPC's name server. It answers at once, because every look-up that times out stalls torchrun."""

import re
import socket
import struct
import threading

from tests.lab.harness.network import RESOLVER

A, PTR, NXDOMAIN = 1, 12, 3


def serve_names(addresses):
    """Answer forward and reverse queries from `addresses`, a live mapping of host name to address."""
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((RESOLVER, 53))

    def loop():
        while True:
            query, client = server.recvfrom(512)
            try:
                server.sendto(answer(query, dict(addresses)), client)
            except (OSError, IndexError, ValueError):
                continue

    threading.Thread(target=loop, daemon=True).start()


def answer(query, addresses):
    labels, end = [], 12
    while length := query[end]:
        labels.append(query[end + 1 : end + 1 + length].decode().lower())
        end += length + 1
    kind = int.from_bytes(query[end + 1 : end + 3], "big")
    name = re.sub(r"\.[\w-]+\.compute\.internal$", "", ".".join(labels))
    owners = [host for host, ip in addresses.items() if ip.reverse_pointer == name]
    data = None
    if kind == A and name in addresses:
        data = addresses[name].packed
    elif kind == PTR and owners:
        data = bytes([len(owners[0])]) + owners[0].encode() + b"\0"
    flags = 0x8580 | (0 if owners or name in addresses else NXDOMAIN)
    reply = query[:2] + struct.pack(">5H", flags, 1, bool(data), 0, 0) + query[12 : end + 5]
    return reply + (struct.pack(">3HIH", 0xC00C, kind, 1, 0, len(data)) + data if data else b"")
