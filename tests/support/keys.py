"""Making a key costs as much as a few rounds, so peers take 66 in turn, which no test exceeds.

A peer's samples follow from its id, so each test gets the same keys at every run, whichever tests came before it.
"""

import itertools
import types
import zlib

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from simulator.keys import fixed_key

# None outside a test, as in a child process or a fixture that several tests share. Keys are random there.
_turns = None


def start_test(name):
    global _turns
    _turns = name and itertools.count(zlib.crc32(name.encode()))


def next_key():
    if _turns is None:
        return rsa.generate_private_key(public_exponent=65537, key_size=2048)
    return fixed_key(next(_turns))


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
