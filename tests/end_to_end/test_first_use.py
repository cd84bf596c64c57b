"""A server process and a client, as a new user meets them."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch

from activation_client import ActivationError, BufferClient, EndOfStream, ServerError, Site
from activation_client.v1 import activations_pb2 as pb
from activation_client.v1.activations_pb2_grpc import ActivationServiceStub
from tests import tiny
from tests.streams import batches, hidden_states, rows_of


def test_every_token_arrives_once_with_both_models_scaled_values(plain, pair, token_file):
    tokens = np.load(token_file)
    raw = torch.stack([torch.stack(hidden_states(model, tokens, 2)) for model in pair], dim=2)  # [64, 9, 2, d]
    factors = math.sqrt(tiny.D_MODEL) / raw[:, 1:].norm(dim=-1).mean((0, 1))
    row_numbers = {tuple(row): number for number, row in enumerate(tokens.tolist())}

    with BufferClient(plain, device="cpu") as client:
        found = batches(client)
        in_file = torch.tensor([row_numbers[tuple(client.sequence(id).token_ids)] for id in range(64)])
        torch.testing.assert_close(client.normalisation_factor, factors)
        with pytest.raises(EndOfStream):
            client.next()

    acts, token_ids, sequence, position, source_index, role = (
        torch.cat([getattr(batch, name) for batch in found])
        for name in ("acts", "token_ids", "sequence", "position", "source_index", "role")
    )
    assert [batch.acts.shape for batch in found] == [(8, 2, tiny.D_MODEL)] * 64
    assert not source_index.any() and {client.info.roles[each] for each in role.tolist()} == {"unknown"}
    served = sorted(zip(in_file[sequence].tolist(), position.tolist(), strict=True))
    assert served == [(row, place) for row in range(64) for place in range(1, 9)]
    assert token_ids.tolist() == tokens[in_file[sequence], position].tolist()
    torch.testing.assert_close(acts, raw[in_file[sequence], position] * factors[:, None], rtol=2**-8, atol=1e-4)


def test_three_trainers_get_the_same_batches_from_one_harvest(serve, launch):
    server = serve("--min-trainers", 3, window_bytes="1MiB")
    clients = [BufferClient(server.address, timeout=60) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        first, second, third = (rows_of(found) for found in pool.map(batches, clients))
    status = launch("status", server.address, "--json")

    assert len(set(first)) == 512 and first == second == third
    assert status.wait() == 0 and json.loads(status.stdout)["harvested_rows"] == 512


def test_options_change_the_form_of_the_rows_and_not_the_rows(plain, pair):
    def first(**options):
        with BufferClient(plain, device="cpu", **options) as client:
            return client.next(), client.info

    (sent, _), (default, info), (raw, raw_info) = first(dtype=torch.bfloat16), first(), first(normalize=False)

    assert (sent.dtype, default.dtype) == (torch.bfloat16, torch.float32) and torch.equal(sent.float(), default)
    torch.testing.assert_close(raw * torch.tensor(info.factors)[:, None], default)
    torch.testing.assert_close(raw_info.std * torch.tensor(info.factors)[:, None], info.std)
    assert info.sites == tuple(Site(model, "blocks.2.hook_resid_pre") for model in pair)
    assert (info.d_model, info.batch_size, info.config["seq_len"]) == (tiny.D_MODEL, 8, 9)
    assert json.loads(info.to_json())["factors"] == list(info.factors)


def test_a_batch_that_is_kept_is_never_overwritten_and_may_be_changed(plain):
    with BufferClient(plain, dtype=torch.bfloat16, device="cpu") as client:
        kept = client.next()[2:4]
        copy = kept.clone()
        for acts in client:
            acts.zero_()

    assert torch.equal(kept, copy) and kept.any()


def test_a_second_iteration_continues_and_a_closed_client_says_so(plain):
    with BufferClient(plain) as client:
        whole = torch.cat(list(client))
    with BufferClient(plain) as client:
        head = [acts for _, acts in zip(range(5), client, strict=False)]
        assert torch.equal(torch.cat(head + list(client)), whole)
    with pytest.raises(ActivationError, match="closed"):
        client.next()


def test_the_validation_split_is_finite_repeatable_and_apart_from_training(serve):
    address = serve(validation_rows=44).address
    with BufferClient(address) as train, BufferClient(address, split="validation") as validation:
        trained = batches(train, 3)
        held_out = batches(validation)
        once, twice = list(validation), list(validation)
        trained += batches(train)
        texts = [{train.sequence(id).text for id in {row[0] for row in rows_of(part)}} for part in (trained, held_out)]

        assert len(validation) == len(once) == 5
        assert torch.equal(validation.normalisation_factor, train.normalisation_factor)
    assert torch.equal(torch.cat(once), torch.cat(twice))
    assert torch.equal(torch.cat(once), torch.cat([batch.acts for batch in held_out]))
    assert [len(part) for part in texts] == [58, 6] and not texts[0] & texts[1]
    assert len(set(rows_of(trained))) == 58 * 8


def test_the_stock_stub_reads_a_batch_past_grpcs_default_message_limit(serve):
    address = serve(epochs="forever", model_batch_size=64, buffer_mult=64).ready().address
    requests = [
        pb.StreamRequest(subscribe=pb.Subscribe(batch_size=40_000)),
        pb.StreamRequest(credit=pb.Credit(batches=1)),
    ]
    with grpc.insecure_channel(address) as channel:
        responses = list(ActivationServiceStub(channel).Stream(iter(requests)))
    with BufferClient(address, batch_size=40_000, dtype=torch.bfloat16, device="cpu") as client:
        expected = client.next().view(torch.uint8).numpy().tobytes()

    assert len(expected) > 4 << 20
    assert b"".join(response.chunk for response in responses) == expected


def test_trainers_get_the_error_that_stopped_the_harvester(serve, token_file, tmp_path):
    tokens = np.load(token_file)
    tokens[7, 3] = 50_000
    np.save(tmp_path / "bad.npy", tokens)
    server = serve(data=[str(tmp_path / "bad.npy")], norm_batches=1, buffer_mult=1).ready()

    with BufferClient(server.address) as client, pytest.raises(ServerError, match=r"bad\.npy.*50,?000"):
        batches(client)
    assert server.wait() == 1 and "Traceback" not in server.stderr
