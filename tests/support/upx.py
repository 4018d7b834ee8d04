"""Unpacks a Linux program that UPX has compressed, which otherwise unpacks itself at each start."""

import itertools
import struct

_NRV2E, _LOADED_SEGMENT = 8, 1
_BITS_OF = [tuple(byte >> shift & 1 for shift in reversed(range(8))) for byte in range(256)]


def unpack(packed):
    """Gives None for any other format than that of hivemind's daemon for x86: 64-bit ELF, NRV2E, and no filter."""
    if not packed.startswith(b"\x7fELF\x02\x01") or (magic := packed.find(b"UPX!", 0, 1024)) < 0:
        return None
    # The first block holds the program's headers, and each of the next holds one segment that they list.
    blocks = _blocks(packed, magic + 20)
    try:
        program = next(blocks)
        (table,), (entry_size, entries) = struct.unpack_from("<Q", program, 32), struct.unpack_from("<2H", program, 54)
        for entry in range(entries):
            kind, offset, size = struct.unpack_from("<I4xQ16xQ", program, table + entry * entry_size)
            if kind == _LOADED_SEGMENT:
                program = program.ljust(offset, b"\0") + next(blocks)
                if len(program) != offset + size:
                    return None
    except StopIteration:
        return None
    return program


def _blocks(packed, start):
    while True:
        _, size, method, code_filter = struct.unpack_from("<2I2B", packed, start)
        if method != _NRV2E or code_filter:
            return
        start += 12 + size
        yield _decompress(packed[start - size : start])


def _decompress(block):
    """NRV2E mixes literal bytes with copies of earlier output. Its control bits come in 32-bit words among them."""
    source = iter(block)
    words = (_BITS_OF[d] + _BITS_OF[c] + _BITS_OF[b] + _BITS_OF[a] for a, b, c, d in zip(*[source] * 4, strict=True))
    bit, output, distance = itertools.chain.from_iterable(words).__next__, bytearray(), 1
    while True:
        while bit():
            output.append(next(source))
        code = 2 + bit()
        while not bit():
            code = 4 * (code - 1) + 2 * bit() + bit()
        if code == 2:
            is_short = bit()
        elif (code := 256 * (code - 3) + next(source)) == 0xFFFFFFFF:
            return output
        else:
            is_short, distance = not code & 1, code // 2 + 1
        if is_short or bit():
            length = (2 if is_short else 4) + bit()
        else:
            length = 2 + bit()
            while not bit():
                length = 2 * length + bit()
            length += 4
        length += distance > 0x500
        start = len(output) - distance
        # A copy that is longer than its distance repeats itself.
        output += (output[start : start + length] * (length // distance + 1))[:length]
