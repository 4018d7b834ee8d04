"""Any bytes on a stream, in pieces of any size, give whole frames and then a ProtocolError or a NetworkError."""

import asyncio
import contextlib
import socket
import struct

from hypothesis import given
from hypothesis import strategies as st

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol.messages import Chunk, Contribution, Notice
from hivetrain.protocol.wire import encode_message
from hivetrain.transport.libp2p.socket_stream import SocketStream
from hivetrain.transport.stream import MAX_MESSAGE, Traffic
from tests.support.fuzzing import allocating_at_most, flipped, records, seeded

MAX_PAYLOAD = 64
FRAMES = st.lists(
    st.tuples(st.one_of(*map(records, (Chunk, Contribution, Notice))), st.binary(max_size=MAX_PAYLOAD)),
    min_size=1,
    max_size=4,
)
PIECES = st.sampled_from([1, 3, 8, 1000])
OFFSETS = st.integers(0, 10_000)


def framed(frames):
    encoded = [(encode_message(message), payload) for message, payload in frames]
    return b"".join(struct.pack(">II", len(message), len(payload)) + message + payload for message, payload in encoded)


def read_all(data, piece=1000, read_ahead=0, hang_up=True):
    """The frames that a stream gives, and the error that ends it. `read_ahead` bytes came before it was taken over."""

    async def write(sock):
        for start in range(read_ahead, len(data), piece):
            await asyncio.get_running_loop().sock_sendall(sock, data[start : start + piece])
            await asyncio.sleep(0)
        if hang_up:
            sock.shutdown(socket.SHUT_WR)

    async def read(near, far):
        frames, writing = [], asyncio.create_task(write(far))
        with contextlib.closing(SocketStream("other", near, data[:read_ahead], Traffic())) as stream:
            try:
                async with asyncio.timeout(10):
                    while True:
                        message, payload = await stream.receive(max_payload=MAX_PAYLOAD)
                        frames.append((message, bytes(payload)))
            except (NetworkError, ProtocolError) as error:
                return frames, error
            finally:
                writing.cancel()

    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False), far.setblocking(False)
        return asyncio.run(read(near, far))


@seeded(60)
@given(FRAMES, PIECES, st.integers(0, 30))
def test_frames_round_trip_however_the_bytes_are_split(frames, piece, read_ahead):
    received, error = read_all(framed(frames), piece, read_ahead)
    assert (received, type(error)) == (frames, NetworkError)


@seeded(60)
@given(FRAMES, PIECES, OFFSETS)
def test_a_cut_stream_gives_its_whole_frames_and_no_more(frames, piece, offset):
    data = framed(frames)
    cut = offset % len(data)
    received, error = read_all(data[:cut], piece)
    whole = [frame for index, frame in enumerate(frames) if len(framed(frames[: index + 1])) <= cut]
    assert (received, type(error)) == (whole, NetworkError)


@seeded(100)
@given(FRAMES, FRAMES, OFFSETS, st.binary(max_size=16))
def test_damage_spares_the_frames_before_it_and_reserves_one_frame_at_most(good, spoilt, bit, noise):
    data = framed(good) + flipped(framed(spoilt), bit) + noise
    with allocating_at_most(2 * MAX_MESSAGE):
        received, _ = read_all(data)
    assert received[: len(good)] == good
    assert all(len(payload) <= MAX_PAYLOAD for _, payload in received)


@seeded(40)
@given(
    st.tuples(st.integers(MAX_MESSAGE + 1, 2**32 - 1), st.integers(0, MAX_PAYLOAD))
    | st.tuples(st.integers(0, MAX_MESSAGE), st.integers(MAX_PAYLOAD + 1, 2**32 - 1))
)
def test_an_oversized_frame_is_refused_without_waiting_for_it(lengths):
    received, error = read_all(struct.pack(">II", *lengths), hang_up=False)
    assert (received, type(error)) == ([], ProtocolError)
    assert "too large" in str(error)
