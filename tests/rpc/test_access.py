"""Tokens, TLS and the port."""

import datetime
import logging
import socket
from unittest import mock

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from activation_client import AuthenticationError, RequestError, StreamTimeoutError
from activation_server.errors import InputError
from activation_server.transport import access
from tests.rpc.calls import SERVING, channel_to, health

TOKEN = "correct-horse-battery"


def write_certificate(stem):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, paths = serialization.Encoding.PEM, (stem.with_suffix(".pem"), stem.with_suffix(".key"))
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return paths


def test_every_call_but_health_needs_the_token_which_is_never_shown(serve, connect, launch, monkeypatch):
    server = serve(environment={"ACTIVATION_TOKEN": TOKEN + "\n"}).ready()
    refused, allowed = (launch("status", server.address, environment={"ACTIVATION_TOKEN": t}) for t in ("", TOKEN))
    for token, words in [(None, "needs a token"), (TOKEN[:-1], "wrong"), (TOKEN + "x", "wrong")]:
        client = connect(server.address, token=token)
        for call in (client.next, lambda client=client: client.info, lambda client=client: client.sequence(0)):
            with pytest.raises(AuthenticationError, match=words):
                call()
    with channel_to(server.address) as channel, pytest.raises(grpc.RpcError) as error:
        ProtoReflectionDescriptorDatabase(channel).get_services()
    monkeypatch.setenv("ACTIVATION_TOKEN", TOKEN)
    client = connect(server.address)

    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED and health(server.address) == SERVING
    assert len(client.next()) == 8
    assert (refused.wait(), allowed.wait()) == (1, 0) and "needs a token" in refused.stderr
    shown = [server.stdout, server.stderr, allowed.stdout, client.info.to_json(), str(client.state_dict())]
    assert TOKEN[:-1] not in "".join(shown)


def test_tls_serves_only_those_who_trust_its_certificate(serve, endless, connect, launch, tmp_path):
    (certificate, key), (stranger, _) = write_certificate(tmp_path / "own"), write_certificate(tmp_path / "other")
    (tmp_path / "cut.pem").write_bytes(certificate.read_bytes()[:100])
    port = serve("--tls-cert", certificate, "--tls-key", key).ready().port
    address = f"localhost:{port}"
    status = launch("status", address, "--tls", certificate)

    assert len(connect(address, tls=certificate).next()) == 8 and status.wait() == 0
    with pytest.raises(StreamTimeoutError, match="if it uses TLS, pass tls"):
        _ = connect(address, timeout=1).info
    for target, tls, words in [
        (address, stranger, "not trusted"),
        (address, True, "not trusted"),
        (address, tmp_path / "cut.pem", "cannot be loaded"),
        (f"127.0.0.1:{port}", certificate, "not for this host name"),
        (endless.address, certificate, "does not use TLS"),
    ]:
        client = connect(target, tls=tls)
        for call in (client.next, lambda client=client: client.info):
            with pytest.raises(RequestError, match=words):
                call()


def test_tls_files_that_do_not_go_together_are_refused(tmp_path):
    (certificate, _), (_, other_key) = write_certificate(tmp_path / "own"), write_certificate(tmp_path / "other")
    for key, words in [(None, "go together"), (other_key, "not a PEM certificate and"), (tmp_path / "no", "No such")]:
        with pytest.raises(InputError, match=words):
            access.bind(mock.Mock(), access.Access(port=0, tls_cert=certificate, tls_key=key))


@pytest.mark.parametrize(
    ("host", "token", "warns"),
    [
        ("0.0.0.0", None, True),
        ("::", None, True),
        ("0.0.0.0", TOKEN, False),
        ("127.0.0.1", None, False),
        ("::1", None, False),
        ("localhost", None, False),
    ],
)
def test_listening_beyond_loopback_without_a_token_is_warned_of(monkeypatch, caplog, host, token, warns):
    monkeypatch.setattr(socket, "create_server", mock.Mock())  # With the server a mock too, nothing is opened.
    with caplog.at_level(logging.WARNING):
        access.bind(mock.Mock(), access.Access(host, token=token))

    assert ("NO TOKEN" in caplog.text) == warns


def test_a_second_server_on_the_same_port_exits_with_an_error(endless, serve):
    for second in (serve(port=endless.port), serve("--metrics-port", endless.port)):
        assert second.wait() == 1
        assert f":{endless.port}" in second.stderr and "in use" in second.stderr and "Traceback" not in second.stderr
