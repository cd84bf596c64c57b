"""How bytes reach a trainer, and who may connect: the carriers, the data port and the token."""
