import asyncio
import os
import socket
import struct

import pytest

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol.messages import Chunk, End
from hivetrain.transport.libp2p.socket_stream import SocketStream
from hivetrain.transport.stream import MAX_PAYLOAD, Traffic


def with_streams(test):
    async def run():
        ends = socket.socketpair()
        for end in ends:
            end.setblocking(False)
        streams = [SocketStream("other", end, b"", Traffic()) for end in ends]
        try:
            await test(*streams, ends[0])
        finally:
            for stream in streams:
                stream.close()

    def wrapper():
        asyncio.run(run())

    return wrapper


@with_streams
async def test_frames_larger_than_the_socket_arrive_whole_and_in_order(sender, receiver, _):
    payloads = [os.urandom(size) for size in (MAX_PAYLOAD, 1, 0, MAX_PAYLOAD - 1)]
    for payload in payloads:
        sender.send(Chunk(), memoryview(payload))
    assert sender.queued > 0
    assert [bytes((await receiver.expect(Chunk, MAX_PAYLOAD))[1]) for _ in payloads] == payloads
    assert sender.queued == 0


@with_streams
async def test_an_oversized_frame_is_refused_from_its_lengths_alone(_, receiver, raw):
    raw.send(struct.pack(">II", 10, 2**32 - 1))
    with pytest.raises(ProtocolError, match="too large"):
        await receiver.receive(max_payload=MAX_PAYLOAD)


@with_streams
async def test_a_cut_frame_is_an_error_and_not_a_clean_end(sender, receiver, raw):
    raw.send(struct.pack(">II", 10, 0) + b"abc")
    sender.close()
    with pytest.raises(NetworkError, match="has closed"):
        await receiver.receive()


@with_streams
async def test_closing_wakes_a_reader(_, receiver, raw):
    asyncio.get_running_loop().call_soon(receiver.close)
    with pytest.raises(NetworkError, match="has closed"):
        await receiver.receive()


@with_streams
async def test_an_answer_has_a_deadline_and_a_kind(sender, receiver, _):
    with pytest.raises(NetworkError, match="did not answer"):
        await receiver.expect(Chunk, seconds=0.01)
    sender.send(End())
    with pytest.raises(ProtocolError, match="sent End in place of Chunk"):
        await receiver.expect(Chunk)
