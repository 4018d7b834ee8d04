"""Sets a subnet's weights once in each epoch."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from hivetrain.display import table
from hivetrain.errors import HivetrainError
from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.credit import RecentCredit, shares_of
from hivetrain.subnet.chain import Chain, ChainError, RejectedError, Subnet
from hivetrain.subnet.retries import Retries
from hivetrain.subnet.wallet import is_signed_by_hotkey

if TYPE_CHECKING:
    from bittensor.sp_core import Keypair

logger = logging.getLogger(__name__)

ReadCredit = Callable[[Subnet], Awaitable[tuple[RecentCredit, AccessList]]]


def weights_by_hotkey(credit: RecentCredit, access_list: AccessList, subnet: Subnet) -> dict[str, float]:
    """Credit belongs to hotkeys, and they are looked up afresh, so a uid's next holder gets nothing of its last's."""
    merits: dict[str, float] = defaultdict(float)
    for peer, merit in credit.merits(access_list).items():
        _, link = access_list.hotkeys.links[peer]
        if link.hotkey in subnet.neurons and is_signed_by_hotkey(link, peer):
            merits[link.hotkey] += merit
    # Setting none would leave the last weights in force, and they may be a cheat's. The chain burns the owner's share.
    return shares_of(merits) or ({subnet.owner: 1.0} if subnet.owner in subnet.neurons else {})


class WeightSetter:
    """Without a hotkey, it only prints the weights."""

    def __init__(self, read_credit: ReadCredit, hotkey: "Keypair | None") -> None:
        self._read_credit, self._hotkey = read_credit, hotkey
        self._retries = Retries("set the weights" if hotkey else "compute the weights")
        self._set_at: int | None = None

    async def set_if_due(self, chain: Chain, subnet: Subnet) -> None:
        if not (self._is_due(subnet) and self._retries.allow(subnet.block)):
            return
        try:
            credit, access_list = await self._read_credit(subnet)
            # Reading the credit may have taken long enough for a uid to change hands.
            subnet = await chain.subnet()
            weights, step = weights_by_hotkey(credit, access_list, subnet), credit.head.step if credit.head else 0
            by_uid = {subnet.neurons[hotkey].uid: weight for hotkey, weight in weights.items()}
            if self._hotkey is None:
                rows = sorted((subnet.neurons[hotkey].uid, hotkey, weight) for hotkey, weight in weights.items())
                text = table(("uid", "hotkey", "weight"), [(str(uid), key, f"{each:.6f}") for uid, key, each in rows])
                print(f"The weights at step {step} and block {subnet.block}, which are not set:\n{text}", flush=True)
            else:
                await chain.set_weights(by_uid, self._hotkey)
                logger.info("Set the weights of %d uids, from step %d", len(by_uid), step)
        except HivetrainError as error:
            self._retries.failed(subnet.block, error)
            # After a transaction that was cut off, the SDK's nonce stays wrong until the watcher connects again.
            if isinstance(error, ChainError) and not isinstance(error, RejectedError):
                raise
            return
        self._retries.succeeded()
        self._set_at = subnet.block

    def _is_due(self, subnet: Subnet) -> bool:
        """Every validator acts as an epoch begins, so that all weigh nearly the same steps."""
        own = subnet.neurons.get(self._hotkey.ss58_address) if self._hotkey else None
        # The chain's own record holds across restarts.
        last = max(filter(None, (self._set_at, own and own.last_update)), default=None)
        return last is None or (last < subnet.epoch_began and subnet.block - last >= subnet.rate_limit)
