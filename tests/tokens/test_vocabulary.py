from concurrent.futures import ThreadPoolExecutor

import pytest

from activation_server.errors import InputError
from tests.tiny import BOS, EOS, PAD, byte_tokenizer
from tests.tokens.helpers import chat_ids, ids_of, rows, save_weightless, served, write_npy, write_texts

HELLO = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(("bos_token", "front"), [("<bos>", [BOS]), ("<pad>", [0]), (None, [])])
def test_text_gets_one_bos_if_there_is_one(tmp_path, vocabulary_of, corpus_of, bos_token, front):
    model = save_weightless(tmp_path / "model", byte_tokenizer(bos_token=bos_token))
    assert vocabulary_of(model).encode_text("ab").tolist() == [*front, *ids_of("ab")]
    corpus = corpus_of(write_texts(tmp_path / "a.jsonl", ["ab"]), models=[model])
    assert rows(corpus.train) == [[*front, *ids_of("ab"), EOS]]


def test_text_that_starts_with_bos_gets_no_second(base, vocabulary_of):
    assert vocabulary_of(base).encode_text("<bos>a").tolist() == [BOS, *ids_of("a")]


def test_a_template_that_writes_bos_gives_one(base, chat, vocabulary_of):
    assert chat_ids(vocabulary_of(base, chat), HELLO).tolist() == [BOS, *ids_of("[user]hi"), EOS]


def test_chat_model_chooses_the_template(tmp_path, base, chat, vocabulary_of):
    other = save_weightless(tmp_path, byte_tokenizer(chat_template="{{ messages[0].content }}!"))
    assert chat_ids(vocabulary_of(chat, other), HELLO).tolist() == ids_of("hi!")
    assert len(chat_ids(vocabulary_of(chat, other, chat_model=0), HELLO)) == len("[user]hi") + 2
    with pytest.raises(InputError, match="has no chat template"):
        vocabulary_of(base, chat, chat_model=0)


def test_a_template_does_not_see_todays_date(tmp_path, vocabulary_of):
    model = save_weightless(tmp_path, byte_tokenizer(chat_template="{{ strftime_now('%d %b %Y') }}"))
    assert chat_ids(vocabulary_of(model), HELLO).tolist() == ids_of("26 Jul 2024")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "system", "content": "x"}], "System role not supported"),
        ([{"from": "human", "value": "x"}], "'role' and 'content'"),
        ([{"role": "user", "content": None}], "'role' and 'content'"),
        ([], "list of messages"),
    ],
)
def test_a_bad_conversation_is_refused(chat, vocabulary_of, messages, cause):
    with pytest.raises(InputError, match=cause):
        chat_ids(vocabulary_of(chat), messages)


def test_models_may_differ_in_which_id_is_bos(tmp_path, base, vocabulary_of):
    other = save_weightless(tmp_path, byte_tokenizer(bos_token="<pad>"))
    assert (vocabulary_of(base, other).bos, vocabulary_of(other, base).bos) == (BOS, PAD)


def test_different_vocabularies_are_aligned_for_models_and_refused_for_sources(
    tmp_path, base, vocabulary_of, corpus_of
):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    other = save_weightless(tmp_path / "other", tokenizer, vocab_size=260)
    assert [len(own.encode_text("<new>")) for own in vocabulary_of(base, other).by_model] == [6, 2]
    with pytest.raises(InputError, match=r"different vocabularies.*id 259 is unused in one, '<new>'"):
        vocabulary_of(base, other, tokenizer_model=0)
    path = write_npy(tmp_path / "a.npy", [[BOS, 5]])
    with pytest.raises(InputError, match=r"was tokenized with .*other"):
        corpus_of({"path": path, "tokenizer": other})
    assert served(corpus_of({"path": path, "tokenizer": base}).train) == [5]


def test_ids_must_fit_the_smallest_embedding(tmp_path, base, vocabulary_of):
    vocabulary = vocabulary_of(base, save_weightless(tmp_path, byte_tokenizer(), vocab_size=70))
    assert vocabulary.size == 70
    with pytest.raises(InputError, match="for 'z', but a model has only 70 embeddings"):
        vocabulary.encode_text("z")


@pytest.mark.parametrize("leftover", [None, '{"tokenizer_class": "GPT2Tokenizer"}'])
def test_a_model_without_a_tokenizer_takes_ids_but_not_text(tmp_path, corpus_of, leftover):
    model = save_weightless(tmp_path / "model")
    if leftover:
        (tmp_path / "model" / "tokenizer_config.json").write_text(leftover)
    assert served(corpus_of(write_npy(tmp_path / "a.npy", [[PAD, BOS, 5, BOS]]), models=[model]).train) == [5]
    with pytest.raises(InputError, match="has no tokenizer files"):
        corpus_of(write_texts(tmp_path / "a.jsonl", ["words"]), models=[model])


def test_truncation_saved_with_a_tokenizer_is_ignored(tmp_path, vocabulary_of):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert len(vocabulary_of(save_weightless(tmp_path, tokenizer)).encode_text("a" * 50)) == 51


def test_threads_get_their_own_text_back(base, vocabulary_of):
    vocabulary = vocabulary_of(base)
    texts = [f"é{number} ." * 20 for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: vocabulary.decode(vocabulary.encode_text(text)[1:]), texts)) == texts
