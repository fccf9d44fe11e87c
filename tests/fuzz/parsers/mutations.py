"""Ways to damage bytes, JSON values and protobuf messages. Each takes a seeded generator."""

import copy
import math

_EDGES = [0, 1, 2, 3, 7, 16, 63, 64, 127, 128, 255, 1000, 2**16, 2**24, 2**31 - 1, 2**31, 2**32]
_EDGES += [2**40, 2**48, 2**62, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]
_TEXTS = ["", "x", "y", "cpu", "X", "..", "../x", "/", "\0", "\n", "\ud800", "é" * 3000, "9" * 5000]
_JSON = [None, True, False, -1, 0.5, -0.0, 1e308, math.inf, math.nan, 10**400, [], [[]], [0], {}]
_JSON += [{"a": 1}, [None], ["x"], *_EDGES, *_TEXTS]
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def damage_bytes(rng, data):
    damaged = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        # Headers and indices lie at the ends.
        near = min(int(rng.expovariate(1 / 100)), len(damaged))
        at = rng.choice([near, len(damaged) - near, *rng.choices(range(len(damaged) + 1), k=2)])
        length = rng.choice([1, 1, 2, 8, 100])
        match rng.randrange(7):
            case 0 | 1:
                damaged[at : at + 1] = [b ^ 1 << rng.randrange(8) for b in damaged[at : at + 1]]
            case 2:
                damaged[at : at + length] = rng.randbytes(length)
            case 3:
                at -= at % 8
                damaged[at : at + 8] = rng.choice(_EDGES).to_bytes(8, "little")
            case 4:
                del damaged[at : rng.choice([at + length, len(damaged)])]
            case 5:
                start = rng.randrange(len(damaged) + 1)
                damaged[at:at] = damaged[start : start + length]
            case 6:
                damaged[at:at] = bytes([rng.choice(b'\0\n\xff[{"9')]) * rng.choice([1, 20, 5000])
    return bytes(damaged)


def damage_json(rng, value):
    holder = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(holder))
        parent, key = rng.choice(places)
        roll = rng.random()
        if roll < 0.15 and parent is not holder:
            del parent[key]
        elif roll < 0.25 and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        elif roll < 0.4:
            other, other_key = rng.choice(places)
            parent[key] = copy.deepcopy(other[other_key])
        elif roll < 0.7 and type(parent[key]) is int:
            parent[key] = rng.choice([parent[key] + 1, parent[key] - 1, rng.choice(_EDGES)])
        else:
            parent[key] = copy.deepcopy(rng.choice(_JSON))
    return holder[0]


def _places(item):
    keys = range(len(item)) if isinstance(item, list) else item if isinstance(item, dict) else ()
    for key in keys:
        yield item, key
        yield from _places(item[key])


def damage_protobuf(rng, data, descriptor):
    """Change fields and keep the lengths around them right, so that the damage gets past them."""
    root = _parse(data, descriptor)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_fields(root, descriptor))
        if not places:
            break
        siblings, index, owner = rng.choice(places)
        field = number, wire_type, value = siblings[index]
        alike = [each[at] for each, at, _ in places if each[at][1] == wire_type]
        match rng.randrange(8):
            case 0:
                del siblings[index]
            case 1:
                siblings.insert(rng.randint(0, len(siblings)), copy.deepcopy(field))
            case 2:
                siblings[index] = (rng.choice(owner.fields).number, wire_type, value)
            case 3:
                siblings.append((rng.choice(owner.fields).number, _VARINT, rng.choice(_EDGES)))
            case 4:
                siblings[index] = (number, wire_type, copy.deepcopy(rng.choice(alike)[2]))
            case _ if wire_type == _VARINT:
                edge = rng.choice([rng.randrange(30), rng.choice(_EDGES)])
                siblings[index] = (number, wire_type, edge)
            case _ if isinstance(value, list):
                rng.shuffle(value)
            case _ if wire_type == _DELIMITED:
                text = rng.choice(_TEXTS).encode(errors="surrogatepass")
                siblings[index] = (number, wire_type, rng.choice([text, damage_bytes(rng, value)]))
            case _:
                siblings[index] = (number, wire_type, rng.randbytes(len(value)))
    return _serialize(root)


def _parse(data, descriptor):
    """A message as a list of (number, wire type, value), where a value may be another such list."""
    fields, at = [], 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            value, at = _read_varint(data, at)
        else:
            length = {_FIXED32: 4, _FIXED64: 8}.get(wire_type)
            if length is None:
                length, at = _read_varint(data, at)
            value, at = data[at : at + length], at + length
            if inner := descriptor.fields_by_number[number].message_type:
                value = _parse(value, inner)
        fields.append((number, wire_type, value))
    return fields


def _fields(message, descriptor):
    for index, (number, _, value) in enumerate(message):
        yield message, index, descriptor
        field = descriptor.fields_by_number.get(number)
        if isinstance(value, list) and field and field.message_type:
            yield from _fields(value, field.message_type)


def _serialize(message):
    pieces = []
    for number, wire_type, value in message:
        pieces.append(_varint(8 * number + wire_type))
        if wire_type == _VARINT:
            pieces.append(_varint(value))
        else:
            payload = _serialize(value) if isinstance(value, list) else value
            pieces += [_varint(len(payload)), payload] if wire_type == _DELIMITED else [payload]
    return b"".join(pieces)


def _read_varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _varint(value):
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
