"""RSA keys that are the same in every process, for the simulator and the tests. They keep nothing secret."""

import functools
import itertools
import random

from cryptography.hazmat.primitives.asymmetric import rsa

_EXPONENT = 65537
# From the number that each seed gives to the next prime, which takes seconds to find.
_GAPS_TO_A_PRIME = (198, 286, 396, 564, 1230, 330, 4791, 59, 814, 713, 2192, 754)
# Keys that share a prime are easily broken, which does no harm here.
_PAIRS_OF_PRIMES = list(itertools.combinations(range(len(_GAPS_TO_A_PRIME)), 2))


def _prime(seed: int) -> int:
    return (random.Random(seed).getrandbits(1024) | 3 << 1022) + _GAPS_TO_A_PRIME[seed]


@functools.cache
def fixed_key(number: int) -> rsa.RSAPrivateKey:
    """Numbers that differ by a multiple of 66 give the same key."""
    p, q = map(_prime, _PAIRS_OF_PRIMES[number % len(_PAIRS_OF_PRIMES)])
    d = pow(_EXPONENT, -1, (p - 1) * (q - 1))
    shortcuts = rsa.rsa_crt_dmp1(d, p), rsa.rsa_crt_dmq1(d, q), rsa.rsa_crt_iqmp(p, q)
    numbers = rsa.RSAPrivateNumbers(p, q, d, *shortcuts, rsa.RSAPublicNumbers(_EXPONENT, p * q))
    return numbers.private_key(unsafe_skip_rsa_key_validation=True)
