"""A client that nothing refers to lets go of its address at once, and so of a server that `start` made."""

import gc
import weakref

from activation_client import BufferClient
from tests.servers import eventually


class Address(str):
    pass


def test_a_client_keeps_its_address_and_no_cycle_keeps_it_longer(endless):
    address = Address(endless.address)
    alive, client = weakref.ref(address), BufferClient(address, device="cpu")
    del address
    gc.disable()
    try:
        client.next(), client.sequence(0)
        assert alive()
        del client
        eventually(lambda: alive() is None, 30)
    finally:
        gc.enable()
