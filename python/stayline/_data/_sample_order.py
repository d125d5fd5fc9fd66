"""Tells apart data sets that have one length but another order, without loading a sample.

Replicas share out indices, so an index has to mean the same sample to all. What usually decides
that is a Subset's indices or a list of files. Only what cannot rightly differ between two machines
or two runs is looked at: so not a file's folder, nor a list that may fill as samples are loaded.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

# Of a longer list of files, so many are looked at, evenly spaced.
_MOST_NAMES = 4096
_MOST_FIELDS = 16
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")


def describe(dataset: object) -> dict[str, str]:
    """Each key names a list by its way from `dataset`."""
    return dict(_describe(dataset, "dataset", set()))


def _describe(dataset: object, path: str, outer: set[int]) -> Iterator[tuple[str, str]]:
    if id(dataset) in outer:
        return
    outer = outer | {id(dataset)}
    if isinstance(dataset, data.Subset):
        given = dataset.indices
        indices = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
        if indices.dtype.kind in "iu":
            yield f"order of {path}.indices", _digest([indices.astype("<i8").tobytes()])
    if isinstance(dataset, data.ConcatDataset):
        yield f"sizes of {path}.datasets", _digest([repr(dataset.cumulative_sizes).encode()])
    if (names := _file_names(dataset, dataset)) is not None:
        yield f"order of the files in {path}", _digest(names)
    for name, value in sorted(getattr(dataset, "__dict__", {}).items()):
        where = f"{path}.{name}"
        if (names := _file_names(value, dataset)) is not None:
            yield f"order of the files in {where}", _digest(names)
        elif isinstance(value, data.Dataset):
            yield from _describe(value, where, outer)
        elif isinstance(dataset, data.ConcatDataset | data.StackDataset) and name == "datasets":
            keyed = value.items() if isinstance(value, dict) else enumerate(value)
            parts = [_describe(part, f"[{key!r}]", outer) for key, part in keyed]
            # There may be thousands, and one entry does for all.
            if found := [repr(entry).encode() for part in parts for entry in part]:
                yield f"order within {where}", _digest(found)


def _file_names(value: Any, dataset: object) -> list[bytes] | None:
    """The base names, if `value` is a list of files, or of records that have one each."""
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if not listed or not isinstance(dataset, Sized) or not len(value):
        return None
    # A list of another length may be of files that hold many samples, or may be of anything.
    if len(value) != len(dataset) and not any(map(os.path.isfile, _files_in(value[0]))):
        return None
    names = []
    for record in value[:: -(-len(value) // _MOST_NAMES)]:
        if not (files := _files_in(record)):
            return None
        # A signed URL's query is another each time.
        names += [os.path.basename(file.partition("?")[0]) for file in files]
    return [name.encode(errors="replace") for name in names]


def _files_in(record: object) -> list[str]:
    if isinstance(record, str | os.PathLike):
        return [os.fsdecode(record)]
    fields = list(record.values()) if isinstance(record, dict) else record
    if not isinstance(fields, list | tuple):
        return []
    # A field with no extension may be a folder.
    texts = (
        os.fsdecode(field)
        for field in fields[:_MOST_FIELDS]
        if isinstance(field, str | os.PathLike)
    )
    return [text for text in texts if _EXTENSION.search(text)]


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]
