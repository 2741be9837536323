"""Finds the VP9 and AV1 packets that hold a frame for a later packet to show."""

from typing import Any

from av.packet import Packet

_VP9_SUPERFRAME_MARKER = 0b110
_AV1_FRAME_UNITS = (3, 6)  # OBU_FRAME_HEADER and OBU_FRAME.


def has_hidden_frame(codec: str, packet: "Packet[Any]") -> bool:
    """A packet shows exactly one frame, so any others in it are hidden."""
    if codec == "vp9":
        return bytes(packet)[-1] >> 5 == _VP9_SUPERFRAME_MARKER
    return codec == "av1" and _av1_frame_count(bytes(packet)) > 1


def _av1_frame_count(data: bytes) -> int:
    count = position = 0
    while position < len(data):
        header = data[position]
        count += (header >> 3) & 15 in _AV1_FRAME_UNITS
        if not header & 2:  # With no size field, the unit runs to the end.
            break
        position += 2 if header & 4 else 1  # The header may have an extension byte.
        size = 0
        for place, byte in enumerate(data[position : position + 8]):  # LEB128.
            size |= (byte & 127) << 7 * place
            position += 1
            if byte < 128:
                break
        position += size
    return count
