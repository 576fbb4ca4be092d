"""Reading and tokenizing the corpus of the built-in trainer."""

import json
import os
import time

import numpy as np
import pytest

from everstep.configs.schema import DataSettings
from everstep.launch.tokenization import _read_blocks, prepare_corpus
from everstep.trainer import InputError
from everstep.trainer.corpus import Corpus

TEXT = "naïve 猫 text\n\nin two paragraphs\n" * 20


@pytest.fixture
def read_corpus(tmp_path):
    def read(path, **settings):
        data = DataSettings(path=str(tmp_path / path), **{"seq_len": 8, "held_out": 0.1} | settings)
        return Corpus(**prepare_corpus(data, tmp_path / ".tokens.bin", print)[0])

    return read


def list_tokens(corpus):
    return [
        token
        for part in (corpus.train, corpus.held_out)
        for index in range(len(part))
        for token in part[index][:-1].tolist()
    ]


def matches_text(expected, tokens):
    """Return True if `tokens` equals `expected` except for an incomplete last sequence."""
    return len(expected) - len(tokens) <= 8 and list(expected[: len(tokens)]) == tokens


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_reads_the_same_however_it_was_saved(tmp_path, read_corpus, encoding, newline):
    (tmp_path / "my [1] text.txt").write_text(TEXT, encoding=encoding, newline=newline)
    lines = [json.dumps({"id": 1, "body": TEXT}, ensure_ascii=False), "", json.dumps({"body": "more"})]
    (tmp_path / "a.jsonl").write_text("\n".join(lines), encoding=encoding, newline=newline)
    assert matches_text(TEXT.encode(), list_tokens(read_corpus("my [1] text.txt")))
    assert matches_text(
        f"{TEXT}\n\nmore\n\n".encode(), list_tokens(read_corpus("a.jsonl", text_field="body"))
    )


def test_tokens_are_reused_until_the_text_or_the_tokens_change(tmp_path, read_corpus):
    text, tokens = tmp_path / "a.txt", tmp_path / ".tokens.bin"
    text.write_text("a" * 50)
    read_corpus("a.txt")
    tokens_mtime_ns = tokens.stat().st_mtime_ns
    text_stat = text.stat()
    time.sleep(0.02)  # file timestamps are coarse
    assert (
        matches_text(b"a" * 50, list_tokens(read_corpus("a.txt")))
        and tokens.stat().st_mtime_ns == tokens_mtime_ns
    )
    text.write_text("b" * 50)
    os.utime(text, ns=(text_stat.st_atime_ns, text_stat.st_mtime_ns))  # as `cp -p` may
    assert matches_text(b"b" * 50, list_tokens(read_corpus("a.txt")))
    tokens.write_text("c" * 50)
    assert matches_text(b"b" * 50, list_tokens(read_corpus("a.txt")))


def test_text_is_tokenized_in_the_released_block_sizes(tmp_path):
    (tmp_path / "a.txt").write_text("123456789\n" * 4000 + "x" * 3_000_000)
    assert list(map(len, _read_blocks(tmp_path / "a.txt"))) == [32_770, 2_129_920, 877_310]


def test_a_directory_or_a_glob_is_read_in_order_of_name(tmp_path, read_corpus):
    (tmp_path / "books").mkdir()
    for name, text in (("b.txt", "b" * 50), ("a.txt", "a" * 50), (".DS_Store", "\0")):
        (tmp_path / "books" / name).write_text(text)
    for path in ("books", "books/*.txt"):
        assert matches_text(b"a" * 50 + b"\n\n" + b"b" * 50, list_tokens(read_corpus(path)))


def test_token_files_are_mapped_and_never_loaded(tmp_path, read_corpus):
    np.save(tmp_path / "a.npy", np.arange(17, dtype=np.int32))
    np.save(tmp_path / "b.npy", np.arange(100, 120, dtype=np.uint8))
    assert list_tokens(read_corpus("*.npy", vocab_size=200)) == [*range(16), *range(100, 116)]
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(200 << 30)  # sparse, and far larger than memory
    corpus = read_corpus("huge.bin", vocab_size=10, token_dtype="uint16")
    assert len(corpus.train) > 10**10
    assert corpus.held_out[len(corpus.held_out) - 1].tolist() == [0] * 9


def test_a_hugging_face_tokenizer_is_applied_without_truncation(tmp_path, read_corpus):
    vocabulary = {"[UNK]": 0, "to": 1, "be": 2, "or": 3} | {f"word{n}": n for n in range(4, 301)}
    tokenizer = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "a.txt").write_text("to be or not word300\n" * 9)
    corpus = read_corpus("a.txt", tokenizer=str(tmp_path))
    assert (corpus.vocab_size, list_tokens(corpus)) == (301, [1, 2, 3, 0, 300] * 8)


@pytest.mark.parametrize(
    ("name", "content", "settings", "phrase"),
    [
        ("a.txt", TEXT.encode("utf-16"), {}, "UTF-8"),
        ("a.txt", b"plain text".decode().encode("utf-16-le"), {}, "UTF-16"),
        ("a.txt", "café ".encode("cp1252") * 20, {}, "not UTF-8"),
        ("a.txt", b"\xef\xbb\xbf \r\n", {}, "empty"),
        ("a.txt", TEXT.encode(), {"tokenizer": "missing.json"}, "data.tokenizer"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', {}, "line 2"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', {}, "line 3"),
        ("a.bin", bytes(100), {"vocab_size": 9}, "token_dtype"),
        ("a.bin", bytes(100), {"token_dtype": "uint16"}, "vocab_size"),
        ("a.bin", bytes(101), {"vocab_size": 9, "token_dtype": "uint16"}, "can't be read as tokens"),
        ("a.bin", b"\xff" * 100, {"vocab_size": 9, "token_dtype": "uint16"}, "outside the vocabulary"),
        ("a.npy", b"", {"vocab_size": 9}, "can't be read as tokens"),
    ],
)
def test_an_invalid_corpus_is_rejected_with_its_cause(tmp_path, read_corpus, name, content, settings, phrase):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=phrase):
        list_tokens(read_corpus(name, **settings))
