from tests.tokens.conftest import base, chat, corpus_of, small_steps, vocabulary_of  # noqa: F401
