"""One RPC on a connection of its own. Unlike grpcio, it can stop in the middle of a message."""

import socket
import struct
from contextlib import suppress

DATA, HEADERS, RESET, SETTINGS, WINDOW_UPDATE = 0, 1, 3, 4, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
INITIAL_WINDOW = 4  # a setting
FIRST_WINDOW, LARGEST_FRAME = 65535, 16384


class SlowClient(socket.socket):
    """It never asks for more of an answer than its first window."""

    def __init__(self, target, method, **metadata):
        super().__init__()
        host, _, port = target.rpartition(":")
        self.settimeout(30)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.connect((host, int(port)))
        self.windows, self.has_ended = [FIRST_WINDOW, FIRST_WINDOW], False  # by stream: 0 and 1
        fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": host}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        fields |= {name.replace("_", "-"): value for name, value in metadata.items()}
        literals = [f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items()]
        self.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send_frame(SETTINGS, 0, 0, b"")
        self.send_frame(HEADERS, END_HEADERS, 1, "".join(literals).encode())

    def send_message(self, data, is_compressed=False, missing=0):
        """As far as the server takes it. The last `missing` bytes are never sent."""
        for part in (struct.pack(">?I", is_compressed, len(data) + missing), memoryview(data)):
            while part and not self.has_ended:
                if (size := min(*self.windows, LARGEST_FRAME, len(part))) > 0:
                    self.send_frame(DATA, 0, 1, part[:size])
                    part, self.windows = part[size:], [window - size for window in self.windows]
                else:
                    self.read_frame()

    def wait(self):
        """Until the server ends the RPC or the connection."""
        while not self.has_ended:
            self.read_frame()

    def send_frame(self, kind, flags, stream, payload):
        self.sendall(struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload)

    def read_frame(self):
        self.has_ended = True
        with suppress(ConnectionError, struct.error):
            first, flags, stream = struct.unpack(">IBI", self.read(9))
            kind, payload = first & 0xFF, self.read(first >> 8)
            if kind == WINDOW_UPDATE:
                self.windows[stream] += int.from_bytes(payload)
            elif kind == SETTINGS and not flags & ACK:
                settings = dict(struct.iter_unpack(">HI", payload))
                self.windows[1] += settings.get(INITIAL_WINDOW, FIRST_WINDOW) - FIRST_WINDOW
                self.send_frame(SETTINGS, ACK, 0, b"")
            self.has_ended = kind == RESET or (kind == HEADERS and bool(flags & END_STREAM))

    def read(self, size):
        data = b""
        while len(data) < size and (more := self.recv(size - len(data))):
            data += more
        return data
