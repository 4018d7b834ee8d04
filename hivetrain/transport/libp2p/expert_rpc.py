"""hivemind's calls to experts, on this peer's own daemon.

It runs hivemind's handler and backend, so a stock `RemoteExpert` can call it. It does without `hivemind.moe.Server`,
whose forked handlers would serve anyone, read messages of any size, and batch one caller's bad input with the others'.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import torch
from google.protobuf.message import DecodeError
from hivemind.compression import deserialize_tensor_stream, serialize_torch_tensor
from hivemind.moe.client.expert import get_server_stub
from hivemind.moe.server import connection_handler
from hivemind.moe.server.module_backend import ModuleBackend
from hivemind.p2p import P2P, P2PContext, P2PHandlerError, PeerID
from hivemind.p2p.p2p_daemon import DEFAULT_MAX_MSG_SIZE
from hivemind.proto import runtime_pb2
from hivemind.utils.asyncio import achain, as_aiter
from hivemind.utils.streaming import split_for_streaming
from hivemind.utils.tensor_descr import BatchTensorDescriptor
from torch import nn

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.wire import printable
from hivetrain.transport.libp2p.node import Node, dialling

Direction = Literal["forward", "backward"]
# Takes a call's direction, its tensors, and a function that computes the result. It raises ProtocolError to refuse.
Compute = Callable[[Direction, Sequence[torch.Tensor], Callable[[], Any]], Awaitable[Any]]

_CALLS_A_PEER, _CALLS_IN_ALL = 4, 64
_DTYPES = ("float32", "int64")
_SECONDS_TO_SEND = 120.0
_SECONDS_TO_SEND_IF_REFUSED = 5.0
_FRAMING_BYTES = 1 << 17


def uid_of(peer: str) -> str:
    return f"{peer}.0"


class _BoundedReader:
    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader

    async def readexactly(self, size: int) -> bytes:
        if size > 2 * DEFAULT_MAX_MSG_SIZE:
            raise asyncio.IncompleteReadError(b"", size)
        return await self._reader.readexactly(size)


class _BoundedP2P(P2P):
    """A copy of the node's connection that refuses to read a message far larger than hivemind's own limit."""

    def __init__(self, p2p: P2P) -> None:
        # The connection is already listening, so nothing that is copied here changes later.
        for name, value in vars(p2p).items():
            setattr(self, name, value)
        self._opened: list[asyncio.StreamWriter] = []

    def __del__(self) -> None:
        """Do nothing, since the node owns the connection and closes it."""

    async def add_binary_stream_handler(self, name: str, handler: Any, balanced: bool = False) -> None:
        await super().add_binary_stream_handler(
            name, lambda info, reader, writer: handler(info, _BoundedReader(reader), writer), balanced
        )

    async def call_binary_stream_handler(self, peer_id: PeerID, handler_name: str) -> Any:
        info, reader, writer = await super().call_binary_stream_handler(peer_id, handler_name)
        self._opened.append(writer)
        return info, _BoundedReader(reader), writer

    def hang_up(self) -> None:
        """Abort the streams. Closing them would hold the unsent bytes for a peer that may never read again."""
        for writer in self._opened:
            writer.transport.abort()


async def _gather(messages: AsyncIterator[Any], most_bytes: int, check: Callable[[Any], object]) -> list[Any]:
    """Collect and check the messages. After a fault, drain the rest, since a sender that is cut off never hears why."""
    kept, size, fault = [], 0, None
    async for message in messages:
        try:
            check(message)
            if (size := size + message.ByteSize()) > most_bytes + _FRAMING_BYTES:
                raise ProtocolError(f"a call may have {most_bytes:,} bytes in this run")
            kept.append(message)
        except ProtocolError as error:
            kept, size, fault = [], most_bytes + _FRAMING_BYTES, fault or error
    if fault is not None:
        raise fault
    return kept


async def _discard(messages: AsyncIterator[Any]) -> None:
    """Let a refused caller finish sending, or it would see a broken pipe in place of the reason."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_TO_SEND_IF_REFUSED):
            async for _ in messages:
                pass


def _check_pieces(pieces: Sequence[Any], most_bytes: int) -> None:
    """Check the tensors' types and sizes before they are decoded."""
    for piece in pieces:
        if piece.compression != runtime_pb2.CompressionType.NONE or piece.dtype not in ("", *_DTYPES):
            raise ProtocolError(f"tensors must be uncompressed, and {' or '.join(_DTYPES)}")
        if 4 * torch.Size(piece.size).numel() > most_bytes:
            raise ProtocolError(f"a tensor of shape {list(piece.size)[:8]} is too large for this run")


class ConnectionHandler(connection_handler.ConnectionHandler):
    """hivemind's handler, never started as a process. The class keeps its name, since the protocol is named after
    it.
    """

    def __init__(self, uid: str, backend: ModuleBackend) -> None:
        self.module_backends = {uid: backend}


class ExpertService:
    """Runs on the event loop. The module's gradients are left for `compute` to use or drop."""

    def __init__(
        self, node: Node, module: nn.Module, example: torch.Tensor, compute: Compute, admits: Callable[[str], bool]
    ) -> None:
        self._node, self._admits, self._uid = node, admits, uid_of(node.peer_id)
        schema = (BatchTensorDescriptor.from_tensor(example),)
        with torch.no_grad():
            backend = ModuleBackend(self._uid, module, args_schema=schema, max_batch_size=1)

        def pool(direction: Direction) -> SimpleNamespace:
            method = getattr(backend, direction)
            return SimpleNamespace(submit_task=lambda *inputs: compute(direction, inputs, lambda: method(*inputs)))

        backend.forward_pool, backend.backward_pool = pool("forward"), pool("backward")
        self._handler = ConnectionHandler(self._uid, backend)
        self._open: Counter[str] = Counter()

    async def start(self, most_bytes: int) -> None:
        self._most_bytes, p2p = most_bytes, _BoundedP2P(self._node.p2p)
        for name in (P2P.__module__, "asyncio"):
            logging.getLogger(name).addFilter(_is_news)

        async def add(name: str, handler: Any, *arguments: Any, **options: Any) -> None:
            guard = self._guard_stream if options["stream_input"] else self._guard_unary
            await p2p.add_protobuf_handler(name, lambda *call: guard(handler, *call), *arguments, **options)

        await self._handler.add_p2p_handlers(SimpleNamespace(add_protobuf_handler=add))

    async def _guard_unary(self, handler: Any, request: Any, context: P2PContext) -> Any:
        with self._slot_for(context, request):
            response = await handler(self._checked(request), context)
        # hivemind chooses this kind of call by the size of its input, and the daemon would drop a larger answer.
        if response.ByteSize() > DEFAULT_MAX_MSG_SIZE - _FRAMING_BYTES:
            raise ProtocolError(
                "the answer is too large for one message; send fewer samples, or use rpc_forward_stream"
            )
        return response

    async def _guard_stream(
        self, handler: Any, requests: AsyncIterator[Any], context: P2PContext
    ) -> AsyncIterator[Any]:
        with contextlib.ExitStack() as stack:
            try:
                first = await asyncio.wait_for(anext(requests), _SECONDS_TO_SEND)
                stack.enter_context(self._slot_for(context, first))
            except (StopAsyncIteration, TimeoutError):
                raise ProtocolError("the call is empty") from None
            except ProtocolError:
                await _discard(requests)
                raise
            async with asyncio.timeout(_SECONDS_TO_SEND):
                whole = await _gather(achain(as_aiter(first), requests), self._most_bytes, self._checked)
            async for response in handler(as_aiter(*whole), context):
                yield response

    @contextlib.contextmanager
    def _slot_for(self, context: P2PContext, request: Any) -> Iterator[None]:
        node, peer = self._node, context.remote_id.to_base58()
        if node.keyring.objection(peer, node.peer_id, getattr(request, "metadata", b"")) or not self._admits(peer):
            raise ProtocolError("the run does not admit this peer")
        if self._open[peer] >= _CALLS_A_PEER or self._open.total() >= _CALLS_IN_ALL:
            raise ProtocolError("this expert is busy")
        self._open[peer] += 1
        try:
            yield
        except (ValueError, TypeError, LookupError, RuntimeError, TimeoutError) as error:
            raise ProtocolError(f"the call cannot be read or computed ({str(error)[:200]})") from None
        finally:
            self._open -= Counter([peer])

    def _checked(self, request: Any) -> Any:
        if request.uid != self._uid:
            raise ProtocolError(f"this peer serves only {self._uid}")
        _check_pieces(getattr(request, "tensors", ()), self._most_bytes)
        return request


def _is_news(record: logging.LogRecord) -> bool:
    """Filter out the logs of refused or abandoned calls, which only the caller can do anything about."""
    is_refusal = record.exc_info and isinstance(record.exc_info[1], ProtocolError)
    return not is_refusal and record.msg != "socket.send() raised exception."


async def call_expert(
    node: Node, expert: Contact, direction: Direction, tensors: Sequence[torch.Tensor], most_bytes: int, seconds: float
) -> torch.Tensor:
    """Return the expert's hidden states, or the gradient of its input. Raises NetworkError or ProtocolError."""
    stub = get_server_stub(p2p := _BoundedP2P(node.p2p), PeerID.from_base58(expert.peer))
    pieces = (piece for tensor in tensors for piece in split_for_streaming(serialize_torch_tensor(tensor), 1 << 20))
    heading = {"uid": uid_of(expert.peer), "metadata": node.keyring.prove(node.peer_id, expert.peer)}
    requests = [runtime_pb2.ExpertRequest(**heading, tensors=[piece]) for piece in pieces]
    try:
        async with dialling(seconds):
            await node.connect(expert, seconds)
            answers = await getattr(stub, f"rpc_{direction}_stream")(as_aiter(*requests))
            received = await _gather(answers, most_bytes, lambda answer: _check_pieces(answer.tensors, most_bytes))
        if not received:
            raise NetworkError("it hung up without an answer")
        (result,) = await deserialize_tensor_stream(as_aiter(*(answer.tensors for answer in received)))
    except P2PHandlerError as error:
        raise ProtocolError(printable(str(error).partition(": ")[2])[:300]) from None
    except (ValueError, TypeError, RuntimeError, DecodeError):
        raise ProtocolError("its answer is not one whole tensor") from None
    finally:
        p2p.hang_up()
    return result.detach()
