"""Gets a peer's commitment onto the chain."""

import logging
from typing import TYPE_CHECKING

from hivetrain.subnet.chain import Chain, RejectedError, Subnet
from hivetrain.subnet.commitment import Commitment
from hivetrain.subnet.retries import Retries

if TYPE_CHECKING:
    from bittensor.sp_core import Keypair

logger = logging.getLogger(__name__)


class CommitmentPublisher:
    def __init__(self, commitment: Commitment, hotkey: "Keypair") -> None:
        self._commitment, self._hotkey = commitment, hotkey
        self._what = "the run's address" if commitment.addresses else "this peer's id"
        self._retries = Retries(f"publish {self._what}")

    async def publish(self, chain: Chain, subnet: Subnet) -> bool:
        """Returns whether it is done. Until then, call it again with each reading."""
        # A hotkey has one commitment, and the owner's tells everyone where the run is.
        if subnet.owner == self._hotkey.ss58_address and not self._commitment.addresses:
            return True
        if not self._retries.allow(subnet.block):
            return False
        try:
            await chain.commit(self._commitment, self._hotkey)
        except RejectedError as error:
            self._retries.failed(subnet.block, error)
            return False
        logger.info("The chain has %s", self._what)
        return True
