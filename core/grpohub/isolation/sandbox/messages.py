"""The messages between a workspace and its process 1. Each is a list of byte strings.

The system's Python runs this file too, so it uses only the standard library.
"""

import socket

SIZE_BYTES = 8


def send(control: socket.socket, *fields: bytes) -> None:
    control.sendall(bytes([len(fields)]))
    for field in fields:
        control.sendall(len(field).to_bytes(SIZE_BYTES, "big"))
        if field:
            control.sendall(field)


def receive(control: socket.socket) -> list[bytes]:
    """The next message. Raises `EOFError` once the other side has gone."""
    fields = []
    for _ in range(_read(control, 1)[0]):
        size = int.from_bytes(_read(control, SIZE_BYTES), "big")
        fields.append(_read(control, size))
    return fields


def _read(control: socket.socket, size: int) -> bytes:
    chunks = []
    while size:
        if not (chunk := control.recv(min(size, 2**20))):
            raise EOFError
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)
