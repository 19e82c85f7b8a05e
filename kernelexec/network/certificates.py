"""The certificates that the host trusts, and its own authority for the hosts that get secrets."""

import contextlib
import functools
import logging
import os
import re
import ssl
import tempfile
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kernelexec.errors import KernelStartError
from kernelexec.network.rules import as_address

_making_authority = threading.Lock()
_log = logging.getLogger("kernelexec")
_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
# In a folder, OpenSSL trusts only the files that are named after a hash.
_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.[0-9]+")
_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED |X509 )?CERTIFICATE)-----[^-]+-----END \1-----")
_PEM = serialization.Encoding.PEM
_DISABLED_USAGES = (
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "encipher_only",
    "decipher_only",
)


def bundle() -> bytes:
    """Returns what a sandbox is to trust: the host's authorities, and this process's own."""
    with _making_authority:  # Two kernels that start together must not each make one.
        own = _authority()[1]
    path = _trusted_path()
    try:
        trusted = _read_folder(path) if path.is_dir() else path.read_bytes()
    except OSError as error:
        raise KernelStartError(
            f"The certificates to trust could not be read from {path}: {error.strerror}. "
            f"Correct or unset {' or '.join(_VARIABLES)}."
        ) from error
    # A file may hold a private key too.
    return b"\n".join([*(each[0] for each in _CERTIFICATE.finditer(trusted)), own.public_bytes(_PEM)])


def for_upstream() -> ssl.SSLContext:
    """Returns the settings that verify a real host."""
    path = _trusted_path()
    return _client_context(path, path.stat().st_mtime_ns)


@functools.lru_cache(256)
def for_sandbox(host: str) -> ssl.SSLContext:
    """Returns the settings with which to answer a sandbox in a host's name."""
    key, (signer, authority) = ec.generate_private_key(ec.SECP256R1()), _authority()
    address = as_address(host)
    certificate = (
        _draft(key, _name(host[:64]), authority.subject)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(address) if address else x509.DNSName(host)]), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
        .sign(signer, hashes.SHA256())
    )
    password, context = os.urandom(16).hex().encode(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    encryption = serialization.BestAvailableEncryption(password)
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` reads only from files.
        file.write(
            key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption) + certificate.public_bytes(_PEM)
        )
        context.load_cert_chain(file.name, password=password)
    context.set_alpn_protocols(["http/1.1"])
    return context


def _trusted_path() -> Path:
    """Returns a file or a folder."""
    given = map(os.environ.get, _VARIABLES)
    return Path(next(filter(None, [*given, ssl.get_default_verify_paths().cafile]), certifi.where()))


def _read_folder(folder: Path) -> bytes:
    found = []
    for path in sorted(folder.iterdir()):
        if _HASHED_NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):  # OpenSSL too passes over a link that leads nowhere.
                found.append(path.read_bytes())
    if not found:
        _log.warning("No certificate in %s is trusted. Run `openssl rehash` on that folder.", folder)
    return b"\n".join(found)


@functools.lru_cache(4)
def _client_context(path: Path, version: int) -> ssl.SSLContext:
    return ssl.create_default_context(capath=path) if path.is_dir() else ssl.create_default_context(cafile=path)


@functools.cache
def _authority() -> tuple[ec.EllipticCurvePrivateKey, x509.Certificate]:
    """Makes an authority whose key never leaves this process's memory, and that only its sandboxes trust."""
    key, name = ec.generate_private_key(ec.SECP256R1()), _name("kernelexec sandbox")
    usage = x509.KeyUsage(
        digital_signature=True, key_cert_sign=True, crl_sign=True, **dict.fromkeys(_DISABLED_USAGES, False)
    )
    draft = _draft(key, name, name).add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
    return key, draft.add_extension(usage, True).sign(key, hashes.SHA256())


def _draft(key: ec.EllipticCurvePrivateKey, subject: x509.Name, issuer: x509.Name) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
