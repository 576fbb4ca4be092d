"""Converts the corpus that the `data` settings name into token files, once, before any replica starts."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray
from rich.filesize import decimal

from everstep.configs.schema import DataSettings
from everstep.recovery.errors import InputError

TOKEN_SUFFIXES = (".npy", ".bin")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_LINE_CHARACTERS = 1 << 28

# Each block is tokenized separately. Changing these two values changes the tokens, so that existing runs
# could not resume.
_BLOCK_CHARACTERS = 1 << 15
_MAX_BLOCK_EXTENSION_CHARACTERS = 1 << 21
_BATCH_CHARACTERS = 1 << 21
_HASHED_BYTES = 256 << 20
_HASHED_BLOCK_BYTES = 1 << 18
_DOCUMENT_END = "\n\n"


def find_files(pattern: str) -> list[Path]:
    """Return the files that `pattern` names, sorted. It is a file, a directory or a glob.

    A directory is searched recursively, without hidden files.
    """
    path = Path(pattern).expanduser()
    if path.is_dir():
        matches = glob.glob(f"{glob.escape(str(path))}/**", recursive=True)  # noqa: PTH207 (it skips hidden files)
    else:
        matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    files = sorted(file.absolute() for file in map(Path, matches) if file.is_file())
    if not files:
        raise InputError(f"data.path: no file at {pattern}. It takes one file, directory or glob.")
    return files


def _compute_digest(files: Iterable[Path]) -> str:
    """Hash all of a corpus of up to `_HASHED_BYTES`, or evenly spaced blocks of a larger one."""
    hasher = xxhash.xxh3_128()
    sizes = {file: file.stat().st_size for file in files}
    stride = max(_HASHED_BLOCK_BYTES, sum(sizes.values()) * _HASHED_BLOCK_BYTES // _HASHED_BYTES)
    for path, size in sizes.items():
        with path.open("rb") as file:
            for start in range(0, size, stride):
                hasher.update(os.pread(file.fileno(), _HASHED_BLOCK_BYTES, start))
    return hasher.hexdigest()


class _Tokenizer(NamedTuple):
    encode: Callable[[list[str]], Iterable[NDArray[Any]]]
    vocab_size: int
    definition: str = ""  # the serialized tokenizer, which is part of the cache key

    @property
    def dtype(self) -> str:
        return np.min_scalar_type(self.vocab_size - 1).name


def prepare_corpus(
    data: DataSettings, output: Path, print_line: Callable[[str], None]
) -> tuple[dict[str, Any], str]:
    """Return the keyword arguments for `Corpus`, and the digest of the tokens.

    Text is tokenized into `output`. Token files are used where they are.
    """
    files = find_files(data.path) if data.path is not None else []
    token_files = [file for file in files if file.suffix.lower() in TOKEN_SUFFIXES]
    if token_files and len(token_files) < len(files):
        other_file = min(set(files) - set(token_files))
        raise InputError(
            f"data.path has both token files ({token_files[0].name}) and others ({other_file.name})"
        )
    tokenizer = _load_tokenizer(data.tokenizer) if data.tokenizer else _Tokenizer(_encode_bytes, 256)
    vocab_size = data.vocab_size or tokenizer.vocab_size
    if token_files and data.vocab_size is None and data.tokenizer is None:
        raise InputError("token files need data.vocab_size, or the data.tokenizer that made them")
    if vocab_size < tokenizer.vocab_size and not token_files:
        raise InputError(f"data.vocab_size={vocab_size} is less than the tokenizer's {tokenizer.vocab_size}")
    digest = (
        _compute_digest(token_files)
        if token_files
        else _tokenize(files, data.text_field, tokenizer, output, print_line)
    )
    return {
        "files": [str(file) for file in token_files or [output]],
        "token_dtype": data.token_dtype if token_files else tokenizer.dtype,
        "vocab_size": vocab_size,
        "seq_len": data.seq_len,
        "held_out": data.held_out,
    }, digest


def _tokenize(
    files: list[Path], field: str, tokenizer: _Tokenizer, output: Path, print_line: Callable[[str], None]
) -> str:
    """Tokenize `files` into `output`, and return the digest of the tokens.

    `output` is reused if the files' sizes and timestamps, `field` and the tokenizer are unchanged.
    """
    stats = [file.stat() for file in files]
    file_versions = [
        (str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for file, stat in zip(files, stats, strict=True)
    ]
    cache_key = xxhash.xxh3_128_hexdigest(repr((file_versions, field, tokenizer.definition)).encode())
    cache_record = output.with_suffix(".made")

    def format_record(digest: str) -> str:
        return f"{cache_key} {output.stat().st_size} {digest}"

    with suppress(FileNotFoundError):
        stored_record = cache_record.read_text()
        digest = _compute_digest([output])
        if stored_record == format_record(digest):
            return digest
    cache_record.unlink(missing_ok=True)
    byte_count = sum(stat.st_size for stat in stats)
    if byte_count > _BATCH_CHARACTERS:
        print_line(f"Tokenizing {decimal(byte_count)} of text. A resume reuses the tokens.")
    _write_tokens(_read_texts(files, field), tokenizer, output)
    digest = _compute_digest([output])
    cache_record.write_text(format_record(digest))
    return digest


def _encode_bytes(texts: list[str]) -> Iterable[NDArray[Any]]:
    return [np.frombuffer("".join(texts).encode(), dtype=np.uint8)]


def _load_tokenizer(name: str) -> _Tokenizer:
    from tokenizers import Tokenizer

    path = Path(name).expanduser()
    try:
        if path.exists() or path.suffix == ".json":
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # the hub's client raises many exception types
        raise InputError(f"data.tokenizer: can't load {name}: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def encode(texts: list[str]) -> Iterable[NDArray[Any]]:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return (np.array(encoding.ids, dtype=np.uint32) for encoding in encodings)

    return _Tokenizer(encode, tokenizer.get_vocab_size(), tokenizer.to_str())


def _write_tokens(texts: Iterator[str], tokenizer: _Tokenizer, output: Path) -> None:
    is_blank = True
    dtype = tokenizer.dtype
    with output.open("wb") as file:
        for batch in _group_into_batches(texts):
            is_blank = is_blank and not any(text.strip() for text in batch)
            for tokens in tokenizer.encode(batch):
                file.write(tokens.astype(dtype, copy=False).data)
        file.flush()
        os.fsync(file)  # a resume hashes only samples of the file, so it could miss a lost write
    if is_blank:
        raise InputError("the corpus is empty: data.path has no text")


def _group_into_batches(texts: Iterator[str]) -> Iterator[list[str]]:
    """Yield lists of about `_BATCH_CHARACTERS` characters.

    A tokenizer spreads a batch over all cores, and needs about 100 bytes of memory for each token in it.
    """
    batch = []
    character_count = 0
    for text in texts:
        batch.append(text)
        character_count += len(text)
        if character_count >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            character_count = 0
    yield batch


def _read_texts(files: list[Path], field: str) -> Iterator[str]:
    """Yield the text of `files` in pieces. With no files, yield Python's built-in documentation."""
    if not files:
        from pydoc_data.topics import topics

        yield from (topics[name] + _DOCUMENT_END for name in sorted(topics))
    for file_index, file in enumerate(files):
        try:
            if file.suffix.lower() in JSON_LINES_SUFFIXES:
                yield from _read_documents(file, field)
                continue
            yield from _read_blocks(file)
            if file_index < len(files) - 1:
                yield _DOCUMENT_END
        except UnicodeDecodeError as error:
            raise InputError(
                f"{file} is not UTF-8 text ({error.reason}). Decompress it, or save it as UTF-8."
            ) from None
        except OSError as error:
            raise InputError(f"{file} can't be read: {error.strerror}") from None


def _read_blocks(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig") as text:
        # Extend each block to the end of its line, so that no word is split between two blocks.
        while block := text.read(_BLOCK_CHARACTERS) + text.readline(_MAX_BLOCK_EXTENSION_CHARACTERS):
            if "\0" in block:
                raise InputError(f"{file} has NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
            yield block


def _read_documents(file: Path, field: str) -> Iterator[str]:
    record_type = msgspec.defstruct("Record", [("text", str)], rename={"text": field})
    decoder = msgspec.json.Decoder(record_type)
    with file.open(encoding="utf-8-sig") as text:
        for line_number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), start=1):
            try:
                if line.strip():
                    yield decoder.decode(line).text + _DOCUMENT_END  # type: ignore[attr-defined]
            except msgspec.DecodeError as error:
                raise InputError(
                    f"{file}, line {line_number}: {error}. Each line must be a JSON object with a string "
                    f'at data.text_field="{field}", and at most {MAX_LINE_CHARACTERS} characters.'
                ) from None
