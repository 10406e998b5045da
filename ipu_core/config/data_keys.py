"""The keys of each of our own data sets."""

from __future__ import annotations

from .rules import FLAG, NULL, POSITIVE, TEXT, Rule, list_of, number, one_of, whole

FOLDER = "ipu_core.data.folder"
SYNTHETIC = "ipu_core.data.synthetic"
TEXTS, TEXT_MINI = "ipu_core.data.text", "ipu_core.data.text_mini"
TABLE = "ipu_core.data.table"
DEFAULT_DATA = "fashion_mini"  # The option that config.yaml picks.
OWN_DATA = "ipu_core.data.own"

_SIDE = whole(1, 4096)
_IMAGE_SIZE = _SIDE | Rule("two such, as [height,width]", list_of(_SIDE, 2).accepts)
_SOME_SHARE = number("above 0, up to 1", lambda value: 0 < value <= 1)
_CLASS_NAMES = Rule(
    "a list of two or more names", lambda value: list_of(TEXT | whole(0)).accepts(value) and len(value) > 1
)

PREPROCESSING = {
    "channels": whole(1),
    "image_size": whole(1) | list_of(whole(1), 2),
    "eval_resize": _SIDE | NULL,
    "background": whole(0, 255),
}

_EVERY_SET = {
    "mean": number() | list_of(number()),
    "std": POSITIVE | list_of(POSITIVE),
    "eval_resize": (_SIDE | NULL).absent_means(None),
    "random_crop": (_SOME_SHARE | NULL).absent_means(None),
    "flip": FLAG.absent_means(False),
    "auto_augment": FLAG.absent_means(False),
    "workers": (whole(0, 256) | one_of("auto")).absent_means("auto"),
}
_STORED_SET = {
    **_EVERY_SET,
    "train_samples": (whole(1) | NULL).absent_means(None),
    "val_samples": (whole(1) | NULL).absent_means(None),
    "split_seed": whole(0, 2**32 - 1).absent_means(0),
    "image_size": (_IMAGE_SIZE | NULL).absent_means(None),
}

IMAGE_TARGETS: dict[str, dict[str, Rule]] = {
    "ipu_core.data.fashion_mini": _STORED_SET,
    "ipu_core.data.fashion_mnist": {"root": TEXT | NULL, **_STORED_SET},
    "ipu_core.data.cifar10": {"root": TEXT | NULL, **_STORED_SET},
    FOLDER: {
        **dict.fromkeys(("root", "csv", "val_csv", "file_column", "label_column"), TEXT | NULL),
        **dict.fromkeys(("test_csv", "label_separator"), (TEXT | NULL).absent_means(None)),
        "use_test": FLAG.absent_means(False),
        "decimal": (one_of("point", "comma") | NULL).absent_means(None),
        "classes": _CLASS_NAMES | NULL,
        "val_share": _SOME_SHARE | NULL,
        "channels": Rule("1 or 3", lambda value: type(value) is int and value in (1, 3)),
        "background": PREPROCESSING["background"],
        "full_check": FLAG,
        "skip_unusable": FLAG,
        **_STORED_SET,
    },
    SYNTHETIC: {
        "train_samples": whole(1, 10**10),
        "val_samples": whole(1, 10**10),
        "test_samples": (whole(1, 10**10) | NULL).absent_means(None),
        "channels": _SIDE,
        "image_size": _IMAGE_SIZE,
        "classes": whole(2, 10**7),
        **_EVERY_SET,
    },
}

_HEADING = TEXT | whole(0)
_PART = number("between 0 and 1", lambda value: 0 < value < 1)
# Those of `tables.labelled.read_labelled`.
LABELLED_ROWS = {
    **dict.fromkeys(("root", "val_file", "test_file", "split_column", "label_separator"), TEXT | NULL),
    "target": _HEADING | NULL,
    "classes": _CLASS_NAMES | NULL,
    "decimal": one_of("point", "comma") | NULL,
    **dict.fromkeys(("val_share", "test_share"), _PART | NULL),
    "split_seed": whole(0, 2**32 - 1),
}

_TOKENS = {
    "sequence_length": whole(2, 2**20),
    "tokenizer": TEXT,
    "vocabulary_size": whole(1, 2**20) | NULL,
    "packing": FLAG | one_of("auto"),
}

DATA_TARGETS: dict[str, dict[str, Rule]] = {
    **IMAGE_TARGETS,
    OWN_DATA: {},
    TEXTS: {**LABELLED_ROWS, **dict.fromkeys(("text", "text_pair"), _HEADING | NULL), **_TOKENS},
    TEXT_MINI: {**{name: LABELLED_ROWS[name] for name in ("val_share", "test_share", "split_seed")}, **_TOKENS},
    TABLE: {**LABELLED_ROWS, **dict.fromkeys(("ignore", "categorical"), _HEADING | list_of(_HEADING) | NULL)},
}
