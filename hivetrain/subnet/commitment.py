"""What a peer publishes on the chain. docs/formats.md has the format."""

import json
from ipaddress import ip_address
from typing import Annotated, Literal, Self

from pydantic import Field

from hivetrain.config.addresses import read_initial_peers
from hivetrain.config.bucket import is_folder, is_web
from hivetrain.config.peer import PeerSettings
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.wire import Addresses, IfAny, PeerId, Record

# The chain takes three fields. These are of its `Raw` kind, which is the one that the SDK shows as text.
FIELD_BYTES, MOST_FIELDS = 128, 3
_RUN_CHARACTERS = 16


class Commitment(Record):
    # The format's version.
    hivetrain: Literal[1]
    # The start of the run's genesis.
    run: Annotated[str, Field(pattern=rf"^[0-9a-f]{{{_RUN_CHARACTERS}}}$")]
    peer: PeerId
    # These two are only in the subnet owner's commitment, which the leader keeps.
    founder: Annotated[PeerId | None, IfAny] = None
    addresses: Annotated[Addresses, IfAny] = ()
    bucket: Annotated[str | None, IfAny] = None

    @classmethod
    def of(cls, manifest: Manifest, peer: str, settings: PeerSettings, addresses: tuple[str, ...] = ()) -> Self:
        """Holds as much as fits: first the best address, then the bucket, then the other addresses."""
        addresses = tuple(filter(_is_public, addresses)) or addresses
        founder = manifest.founder if addresses else None
        run = manifest.genesis[:_RUN_CHARACTERS]
        fitting = cls(hivetrain=1, run=run, peer=peer, founder=founder, addresses=addresses[:1])
        additions: list[dict[str, object]] = [{"bucket": _bucket_of(settings)}]
        additions += ({"addresses": addresses[:count]} for count in range(2, len(addresses) + 1))
        for more in additions:
            if len((larger := fitting.model_copy(update=more)).text) <= FIELD_BYTES * MOST_FIELDS:
                fitting = larger
        return fitting

    @classmethod
    def read(cls, text: str) -> Self | None:
        """None if the text is some other program's."""
        try:
            commitment = cls.model_validate_json(text)
            if commitment.addresses:
                read_initial_peers(commitment.initial_peers)
        except ValueError:
            return None
        return commitment

    @property
    def text(self) -> str:
        """In ASCII, so that it can be cut into fields anywhere."""
        return json.dumps(self.model_dump(), separators=(",", ":"))

    @property
    def initial_peers(self) -> list[str]:
        return [f"{address}/p2p/{self.peer}" for address in self.addresses]

    def is_of(self, manifest: Manifest) -> bool:
        return manifest.genesis.startswith(self.run) and self.founder in (None, manifest.founder)


def _bucket_of(settings: PeerSettings) -> str | None:
    """Only a location, which the settings have checked for passwords and queries. A folder is of no use to others."""
    if is_web(settings.bucket_links):
        return settings.bucket_links
    return None if settings.bucket is None or is_folder(settings.bucket) else settings.bucket


def _is_public(address: str) -> bool:
    _, kind, host, *_ = address.split("/")
    return ip_address(host).is_global if kind in ("ip4", "ip6") else host != "localhost"
