"""A run's papers, made without a run."""

import functools
import time

from cryptography.hazmat.primitives.asymmetric import rsa

from hivetrain.config.run import RunSettings
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.invitations import Invitation, Token
from hivetrain.protocol.manifest import Blueprint, Manifest
from hivetrain.protocol.signing import Identity

GENESIS = "ab" * 32


@functools.cache
def identity(name):
    return Identity(rsa.generate_private_key(public_exponent=65537, key_size=2048))


def manifest_of(founder, **settings):
    blueprint = Blueprint(parameters=(), buffers=(), optimizer="SGD", optimizer_attributes={}, groups=())
    run = RunSettings(run_id="x", **settings)
    return Manifest(genesis=GENESIS, founder=founder.peer_id, settings=run, blueprint=blueprint, job={}, files={})


def invitation(founder, genesis=GENESIS, name="guest", seconds=3600):
    """The token, and the entries that make it good."""
    token = Token.new(founder.peer_id, genesis)
    record = Invitation(genesis=genesis, key=token.key, name=name, expires_at=time.time() + seconds)
    return token, AccessEntries(invitations=(founder.sign(record),))
