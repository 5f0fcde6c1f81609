"""Reads the file that W&B writes offline: a short header, then a LevelDB log of protobuf records."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

HEADER, BLOCK = 7, 32768
WHOLE, LAST = 1, 4


def records(path):
    data, at, message = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        message += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(message)
            message = b""


def history(path):
    rows = (record.history.item for record in records(path) if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]
