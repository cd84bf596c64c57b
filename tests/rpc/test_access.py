"""Tokens, TLS and the port."""

import contextlib
import datetime
import http.client
import re
import socket
import ssl
from unittest import mock

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from activation_client import AuthenticationError, RequestError
from activation_server.commands.parser import build_parser
from activation_server.commands.serve import access_from
from activation_server.errors import InputError
from activation_server.transport import access
from tests.rpc.calls import SERVING, channel_to, health
from tests.servers import times_out_saying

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
    server = serve("--metrics-port", 0, environment={"ACTIVATION_TOKEN": TOKEN + "\n"}).ready()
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
    assert [scrape(server, token) for token in (None, TOKEN[:-1], "é")] == [(401, b"")] * 3
    assert b"activation_server_ready 1" in scrape(server, TOKEN)[1]
    assert (refused.wait(), allowed.wait()) == (1, 0) and "needs a token" in refused.stderr
    shown = [server.stdout, server.stderr, allowed.stdout, client.info.to_json(), str(client.state_dict())]
    assert TOKEN[:-1] not in "".join(shown)


def test_tls_serves_only_those_who_trust_its_certificate(serve, endless, connect, launch, tmp_path):
    (certificate, key), (stranger, _) = write_certificate(tmp_path / "own"), write_certificate(tmp_path / "other")
    (tmp_path / "cut.pem").write_bytes(certificate.read_bytes()[:100])
    server = serve("--tls-cert", certificate, "--tls-key", key, "--metrics-port", 0).ready()
    port, address = server.port, f"localhost:{server.port}"
    status = launch("status", address, "--tls", certificate)

    assert len(connect(address, tls=certificate).next()) == 8 and status.wait() == 0
    assert scrape(server, None, certificate)[0] == 200
    with pytest.raises((ConnectionError, http.client.HTTPException)):
        scrape(server, None)
    times_out_saying(lambda: connect(address, timeout=0.5).info, "if it uses TLS, pass tls")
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


def is_refused(monkeypatch, arguments, environment):
    """Whether that command may not listen. The sockets are mocks, so nothing is opened."""
    server = mock.Mock()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "create_server", server.create_server)
        for name, value in environment.items():
            patch.setenv(name, value)
        try:
            access.bind(server, access_from(build_parser().parse_args(arguments)))
        except InputError as error:
            assert "export ACTIVATION_TOKEN=$(openssl rand" in str(error) and "--no-token" in str(error)
            assert not server.mock_calls
            return True
    return False


@pytest.mark.parametrize("command", [["serve"], ["serve", "--replay", "folder"], ["relay", "localhost:1"]])
@pytest.mark.parametrize(
    ("flags", "environment", "refused"),
    [
        ("--host 0.0.0.0", {}, True),
        ("--host ::", {}, True),
        ("--host 192.0.2.1", {}, True),
        ("--host 0.0.0.0", {"ACTIVATION_TOKEN": " "}, True),
        ("--host 0.0.0.0", {"ACTIVATION_UPSTREAM_TOKEN": TOKEN, "ACTIVATION_HOST": "127.0.0.1"}, True),
        ("--host 0.0.0.0 --published-on 0.0.0.0", {}, True),
        ("--host 0.0.0.0 --published-on [::1]", {}, False),
        ("--host 0.0.0.0", {"ACTIVATION_TOKEN": TOKEN}, False),
        ("--host 0.0.0.0 --no-token", {}, False),
        ("", {}, False),
        ("--host ::1", {}, False),
        ("--host localhost", {}, False),
    ],
)
def test_listening_beyond_loopback_needs_a_token(monkeypatch, command, flags, environment, refused):
    assert is_refused(monkeypatch, [*command, *flags.split()], environment) == refused


def scrape(server, token, certificate=None):
    """The status and body of /metrics."""
    port = int(re.search(r"Metrics are at https?://127\.0\.0\.1:(\d+)/metrics", server.stderr)[1])
    connection = http.client.HTTPConnection("localhost", port)
    if certificate:
        connection = http.client.HTTPSConnection(
            "localhost", port, context=ssl.create_default_context(cafile=certificate)
        )
    with contextlib.closing(connection):
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return response.status, response.read()


def test_a_second_server_on_the_same_port_exits_with_an_error(endless, serve):
    for second in (serve(port=endless.port), serve("--metrics-port", endless.port)):
        assert second.wait() == 1
        assert f":{endless.port}" in second.stderr and "in use" in second.stderr and "Traceback" not in second.stderr
