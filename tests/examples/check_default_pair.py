"""`serve` with no config. It downloads two models, so `make recipes` runs this, and `make test` does not."""

from activation_client import BufferClient


def test_with_no_config_the_demo_pair_is_served_and_the_log_says_what_and_how(launch, tmp_path):
    sizes = ("--batch-size", 128, "--buffer-mult", 2, "--norm-batches", 2, "--model-batch-size", 1)
    server = launch("serve", "--port", 0, "--state-dir", tmp_path, *sizes)

    with BufferClient(server.address) as client:
        acts, sites = client.next(), client.info.sites

    assert [site.model for site in sites] == ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    assert acts.shape == (128, 2, 576) and 12 < acts.norm(dim=-1).median() < 30
    assert server.stdout == f"listening on {server.address}\n"
    for words in ("Memory on the host", "The first sequence, from python:", "factor 0.", "Estimating norms", "Filling"):
        assert words in server.stderr
