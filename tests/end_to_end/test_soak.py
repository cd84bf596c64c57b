from tests.soak import SERVER_FAULTS, SOCKET_FAULTS, TRAINER_FAULTS, Soak


def test_eight_trainers_read_the_unbroken_stream_through_every_kind_of_fault(tmp_path):
    soak = Soak(tmp_path, seed=0)

    assert soak.run(n_faults=18, pause=0.1) > 0
    assert set(soak.faults) == {*TRAINER_FAULTS, *SERVER_FAULTS, *SOCKET_FAULTS}
