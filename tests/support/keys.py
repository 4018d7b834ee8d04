"""Making a key costs as much as a few rounds, so peers take 66 in turn, which no test exceeds.

A peer's samples follow from its id, so each test gets the same keys at every run, whichever tests came before it.
"""

import functools
import itertools
import random
import types
import zlib

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

_EXPONENT = 65537
# From the number that each seed gives to the next prime, which takes seconds to find.
_GAPS_TO_A_PRIME = (198, 286, 396, 564, 1230, 330, 4791, 59, 814, 713, 2192, 754)
# Keys that share a prime are easily broken, which does no harm here.
_PAIRS_OF_PRIMES = list(itertools.combinations(range(len(_GAPS_TO_A_PRIME)), 2))
# None outside a test, as in a child process or a fixture that several tests share. Keys are random there.
_turns = None


def start_test(name):
    global _turns
    _turns = name and itertools.count(zlib.crc32(name.encode()))


def _prime(seed):
    return (random.Random(seed).getrandbits(1024) | 3 << 1022) + _GAPS_TO_A_PRIME[seed]


@functools.cache
def _key(turn):
    p, q = map(_prime, _PAIRS_OF_PRIMES[turn])
    d = pow(_EXPONENT, -1, (p - 1) * (q - 1))
    shortcuts = rsa.rsa_crt_dmp1(d, p), rsa.rsa_crt_dmq1(d, q), rsa.rsa_crt_iqmp(p, q)
    numbers = rsa.RSAPrivateNumbers(p, q, d, *shortcuts, rsa.RSAPublicNumbers(_EXPONENT, p * q))
    return numbers.private_key(unsafe_skip_rsa_key_validation=True)


def next_key():
    if _turns is None:
        return rsa.generate_private_key(public_exponent=_EXPONENT, key_size=2048)
    return _key(next(_turns) % len(_PAIRS_OF_PRIMES))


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
