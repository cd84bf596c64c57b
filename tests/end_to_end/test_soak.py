from tests.soak import SERVER_FAULTS, SOCKET_FAULTS, TRAINER_FAULTS, Soak, deck


def test_eight_trainers_read_the_unbroken_stream_through_every_kind_of_fault(tmp_path):
    soak, rough = Soak(tmp_path, seed=0), TRAINER_FAULTS + SERVER_FAULTS

    assert soak.run(deck(soak.rng, rough, len(rough)), SOCKET_FAULTS, pause=0.05) > 0
    assert set(soak.faults) == {*TRAINER_FAULTS, *SERVER_FAULTS, *SOCKET_FAULTS}
