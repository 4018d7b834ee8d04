"""Making a key costs as much as a few rounds, so peers take 64 in turn, which no test exceeds."""

import functools
import itertools
import types

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

_turns = itertools.count()


@functools.cache
def _key(turn):
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def next_key():
    return _key(next(_turns) % 64)


def next_key_as_bytes():
    return next_key().private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def rsa_that_makes(make_key):
    return types.SimpleNamespace(**vars(rsa) | {"generate_private_key": lambda **_: make_key()})


def rsa_that_starts_with(der):
    """For a child process. Any further keys are new ones."""
    given = [serialization.load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True)]
    return rsa_that_makes(lambda: given.pop() if given else next_key())
