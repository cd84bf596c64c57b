"""The container's health check, against the real server loop."""

import datetime
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.servers import eventually, write_config

SCRIPT = Path(__file__).parents[2] / "docker" / "healthcheck.sh"

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="the health check runs curl")


def check(address):
    environment = os.environ | {"HEALTH_ADDRESS": address}
    result = subprocess.run(["sh", SCRIPT], env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout.strip()


def tls_flags(folder):
    """For a certificate that does not name the address that the check uses."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=gpu-host.example")
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(days=1))
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return ["--tls-cert", str(folder / "cert.pem"), "--tls-key", str(folder / "key.pem")]


def serve_once_a_file_exists(arguments):
    from activation_server import startup
    from activation_server.__main__ import main

    gate, *argv = arguments
    set_up_live = startup.set_up_live
    startup.set_up_live = lambda *given, **keys: eventually(Path(gate).exists) and set_up_live(*given, **keys)
    main(argv)


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_it_passes_only_while_the_server_serves_and_needs_no_token(launch, settings, tmp_path, tls):
    gate, config = tmp_path / "gate", write_config(tmp_path / "config.toml", settings)
    flags = ["--port", "0", *(tls_flags(tmp_path) if tls else [])]
    server = launch(
        gate, "serve", str(config), *flags, environment={"ACTIVATION_TOKEN": "secret"}, target=serve_once_a_file_exists
    )
    address = server.address

    assert check(address) == (1, "NOT_SERVING")
    gate.touch()
    server.ready()
    assert check(address) == (0, "SERVING")
    server.signal(signal.SIGTERM)
    assert server.wait() == 0
    assert check(address) == (1, f"no answer from {address}")
