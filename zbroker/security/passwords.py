"""Password hashes: scrypt, written as `$scrypt$ln=14,r=8,p=5$SALT$HASH`. Hashing is slow and releases the GIL."""

import hashlib
import hmac
import os
import re
from base64 import b64decode, b64encode

_DEFAULT_COST = (14, 8, 5)  # 16 MiB
_MAX_MEMORY_BYTES = 256 << 20
_HASH_PATTERN = re.compile(r"\$scrypt\$ln=([1-9]\d?),r=([1-9]\d?),p=([1-9]\d?)\$([\w+/]{22})\$([\w+/]{43})", re.ASCII)


def encode_password(password: str) -> bytes:
    return password.encode(errors="surrogatepass")


def hash_password(password: str, cost: tuple[int, int, int] = _DEFAULT_COST) -> str:
    salt = os.urandom(16)
    derived_key = _derive_key(password, salt, *cost)
    return f"$scrypt$ln={cost[0]},r={cost[1]},p={cost[2]}${_encode_base64(salt)}${_encode_base64(derived_key)}"


def is_password_hash(text: str) -> bool:
    hash_match = _HASH_PATTERN.fullmatch(text)
    if hash_match is None or "_" in text:
        return False
    log_rounds, block_size = int(hash_match[1]), int(hash_match[2])
    return log_rounds < 16 * block_size and 128 * block_size << log_rounds <= _MAX_MEMORY_BYTES


def verify_password(password: str, password_hash: str) -> bool:
    hash_match = _HASH_PATTERN.fullmatch(password_hash)
    assert hash_match is not None
    derived_key = _derive_key(
        password, b64decode(f"{hash_match[4]}=="), int(hash_match[1]), int(hash_match[2]), int(hash_match[3])
    )
    return hmac.compare_digest(_encode_base64(derived_key), hash_match[5])


def _derive_key(password: str, salt: bytes, log_rounds: int, block_size: int, parallelism: int) -> bytes:
    return hashlib.scrypt(
        encode_password(password),
        salt=salt,
        n=1 << log_rounds,
        r=block_size,
        p=parallelism,
        maxmem=2 * _MAX_MEMORY_BYTES,
        dklen=32,
    )


def _encode_base64(raw: bytes) -> str:
    return b64encode(raw).decode().rstrip("=")
