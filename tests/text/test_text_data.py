"""Reading and tokenising text, against `transformers`' own tokenizers."""

import pickle

import numpy as np
import pytest
from corpus import TRAIN, VAL, write_table, write_tokenizer
from helpers import config_of

from ipu_core.assembly.components import build_data
from ipu_core.config import InputError
from ipu_core.data import text, text_mini
from ipu_core.data.texts.encoding import Encoding
from ipu_core.data.texts.tokenizer import Tokenizer, saved_in

PROSE = "".join(f"{row['text']}.\n" for row in TRAIN * 10)


def whole(data, split):
    count = len(getattr(data, split))
    return next(data.batches(split, np.arange(count), count, None))


def test_truncation_is_the_librarys(tmp_path):
    theirs, random = write_tokenizer(tmp_path / "t"), np.random.RandomState(0)
    ours = saved_in(tmp_path / "t")
    for _ in range(300):
        texts = tuple("x" * count for count in random.randint(1, 20, random.randint(1, 3)))
        length = random.randint(5, 30)
        (found,) = Encoding(ours, length, "class", [], []).encode([texts if len(texts) > 1 else texts[0]])
        expected = theirs(*texts, truncation=True, max_length=length, return_token_type_ids=True)
        assert (found.ids, found.types) == (expected["input_ids"], expected["token_type_ids"])
        assert found.lost == len(theirs(*texts)["input_ids"]) - len(found.ids)


def test_running_text_has_the_librarys_tokens_and_each_is_a_target_once(tmp_path):
    theirs = write_tokenizer(tmp_path / "t", has_frame=False)
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(PROSE + name, encoding="utf-8")
    data = text(
        str(tmp_path / "a.txt"), val_file=str(tmp_path / "b.txt"), tokenizer=str(tmp_path / "t"), sequence_length=7
    )
    for split, name in (("train", "a.txt"), ("val", "b.txt")):
        (inputs, targets), expected = whole(data, split), [*theirs(PROSE + name)["input_ids"], theirs.eos_token_id]
        assert inputs["input_ids"][inputs["attention_mask"] == 1].tolist() == expected[:-1]
        assert targets[targets != -100].tolist() == expected[1:]
    np.testing.assert_array_equal(whole(pickle.loads(pickle.dumps(data)), "val")[1], targets)


def test_a_share_holds_each_character_once_whatever_the_tokenizer_or_the_line_ends(tmp_path):
    (tmp_path / "clean.txt").write_text(PROSE, encoding="utf-8")
    (tmp_path / "windows.txt").write_bytes(PROSE.replace("\n", "\r\n").encode("utf-8-sig"))

    def read(name, **keys):
        data = text(str(tmp_path / name), sequence_length=9, target_kind="masked_token", test_share=0.1, **keys)
        ids = (whole(data, split)[0]["input_ids"].ravel().tolist() for split in ("train", "val", "test"))
        return [data.encoding.tokenizer.decode(each) for each in ids], data.describe()

    parts, described = read("clean.txt")
    assert sorted("".join(parts)) == sorted(PROSE)
    assert [len(part) / len(PROSE) for part in parts] == pytest.approx([0.85, 0.05, 0.1], abs=0.02)
    assert read("windows.txt") == (parts, described)
    assert read("clean.txt", tokenizer="characters")[0] == parts != read("clean.txt", split_seed=1)[0]


def test_text_is_tokenised_once_and_again_if_it_or_the_cache_changes(tmp_path, monkeypatch):
    file, calls, bare_ids = tmp_path / "a.txt", [], Tokenizer.bare_ids
    monkeypatch.setattr(Tokenizer, "bare_ids", lambda *arguments: calls.append(1) or bare_ids(*arguments))
    file.write_text(PROSE, encoding="utf-8")
    first, count = text(str(file)).describe(), len(calls)
    assert text(str(file)).describe() == first and len(calls) == count
    next((tmp_path / "cache").rglob("train")).write_bytes(b"cut short")
    assert text(str(file)).describe() == first and len(calls) == 2 * count
    file.write_text(PROSE.replace("Ada", "Eve"), encoding="utf-8")
    assert text(str(file)).describe() != first


def test_a_table_gives_the_same_samples_in_any_format_and_says_what_was_cut(tmp_path):
    rows = [{"text": row["text"], "label": row["label"]} for row in TRAIN]
    first, second = (
        text(str(write_table(tmp_path / name, rows)), target="label", sequence_length=20)
        for name in ("a.csv", "a.jsonl")
    )
    assert first.describe() == second.describe() and first.classes == ["a", "b", "c"]
    assert "Truncated: 1 of 48 texts" in "\n".join(first.plan_notes())


def test_the_embedded_prose():
    data = text_mini(tokenizer="characters", sequence_length=64)
    assert 1_000_000 < 64 * (len(data.train) + len(data.val)) < 1_200_000


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.txt", b" \n\n", {}, "a.txt is empty"),
        ("a.txt", b"tiny", {}, "too short"),
        ("a.txt", "wide".encode("utf-16"), {}, "not UTF-8"),
        ("a.txt", b"some text", {"target": "label"}, "read as plain text"),
        ("a.txt", b"some text", {"tokenizer": "characters", "vocabulary_size": 300}, "is for data.tokenizer=bpe"),
        ("a.jsonl.gz", b"", {}, "is a .gz file"),
        ("a.csv", b"words,label\nx,a\n", {"target": "label"}, "no column 'text'"),
        ("a.csv", b"text,label\nx,a\ny,a\nz,b\n ,b\n", {"target": "label"}, "row 5, column 'text': the text is empty"),
        ("a.csv", b"text,label\nx,a\n", {"target_kind": "class"}, "needs data.target"),
        ("a.csv", b"text,label\nx,a\n", {"target_kind": "next_token", "target": "label"}, "would be ignored"),
        ("a.csv", b"text,t\nx y,O B\nx y,O\n", {"target_kind": "token_class", "target": "t"}, "2 words, but 1 tags"),
        ("a.csv", b"text,t\nx y,0 1\nx,0\n", {"target_kind": "token_class", "target": "t"}, "the tags are numbers"),
    ],
)
def test_what_is_refused(name, content, keys, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        text(str(tmp_path / name), **keys)


def reviews(kind="texts"):
    import datasets

    labels = datasets.ClassLabel(names=["c", "b", "a"])

    def split(rows):
        first = (
            {"sentence": [row["text"] for row in rows]}
            if kind == "texts"
            else {"input_ids": [[1, 5, 2]] * len(rows), "text": ["tokenised already"] * len(rows)}
        )
        made = datasets.Dataset.from_dict({**first, "label": [labels.str2int(row["label"]) for row in rows]})
        return made.cast_column("label", labels)

    return datasets.DatasetDict(train=split(TRAIN), validation=split(VAL))


def test_a_hugging_face_dataset_of_texts_or_of_tokens():
    pytest.importorskip("datasets")
    target = f"data._target_={__name__}.reviews"
    data = build_data(config_of("model=bert", "data=text", target, "data.text=sentence", "data.target=label"))
    inputs, labels = whole(data, "val")
    assert data.classes == ["c", "b", "a"] and [data.classes[x] for x in labels] == [row["label"] for row in VAL]
    assert data.encoding.tokenizer.decode(inputs["input_ids"][3].tolist()) == VAL[3]["text"]
    data = build_data(config_of("model=bert", "~data", f"+{target}", "+data.kind=tokens"))
    inputs, labels = whole(data, "val")
    assert inputs["input_ids"].tolist() == [[1, 5, 2]] * 13 and labels.tolist()[:3] == [2, 1, 0]
