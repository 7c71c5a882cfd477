"""Work out which datasets several dumps hold between them, and refuse any sample that is held twice."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from calib.core import shards
from calib.core.catalog import Catalog
from calib.core.dataset import DatasetInfo
from calib.core.errors import CalibError


@dataclass(frozen=True, eq=False)
class Piece:
    """The samples that one dump has of one dataset."""

    source: str
    """The dump, for messages."""
    dataset: DatasetInfo
    index: NDArray[np.int64]
    digest: NDArray[np.uint64]


def layout(catalog: Catalog, axes: bool = True) -> str:
    """A hash of what two recordings of a model must share for their statistics to add up row by row.

    Without `axes`, that leaves out the statistics of channels.
    """
    rows = [(*tensor.key, tensor.channel_axis if axes else None, tensor.mask_role) for tensor in catalog.tensors]
    return sha256(json.dumps(rows).encode()).hexdigest()


def common_axes(a: Catalog, b: Catalog) -> Catalog:
    """`a` with only the channel axes that `b` has too. A dump of format version 1 has those of layers' inputs alone."""
    tensors = [
        ours if ours.channel_axis == theirs.channel_axis else ours._replace(channel_axis=None, layer_input=False)
        for ours, theirs in zip(a.tensors, b.tensors, strict=True)
    ]
    return replace(a, tensors=tensors)


def join(pieces: Sequence[Piece]) -> tuple[list[DatasetInfo], list[int]]:
    """The merged dump's datasets, and each piece's position among them. The pieces' order has no bearing on either.

    Shards of the same data make one dataset. An iterable's identity says little, so pieces that cannot be shards of
    one job stay apart even where their identities are equal.
    """
    _refuse_repeats(pieces)
    groups: list[tuple[DatasetInfo, list[shards.Shard]]] = []
    positions = [0] * len(pieces)
    for at in sorted(range(len(pieces)), key=lambda at: _rank(pieces[at])):
        held = shards.held(pieces[at].dataset)
        whole = shards.holding(pieces[at].dataset, [shards.WHOLE])
        fitting = (
            position
            for position, (dataset, taken) in enumerate(groups)
            if (dataset.identity, dataset.options) == (whole.identity, whole.options)
            and not any(a.overlaps(b) for a in held for b in taken)
        )
        positions[at] = next(fitting, len(groups))
        if positions[at] == len(groups):
            groups.append((whole, []))
        groups[positions[at]][1].extend(held)
    return [shards.holding(*group) for group in groups], positions


def _rank(piece: Piece) -> tuple[object, ...]:
    return piece.dataset, piece.index[:1].tolist(), piece.digest.tobytes()


def _refuse_repeats(pieces: Sequence[Piece]) -> None:
    """Go by content, since the same data may come under two names or with two limits.

    Different data may share the odd sample, such as silence. Two pieces repeat each other when they agree at most of
    the indices that both have.
    """
    owner = np.repeat(np.arange(len(pieces)), [len(piece.index) for piece in pieces])
    index, digest = (np.concatenate([getattr(piece, name) for piece in pieces]) for name in ("index", "digest"))
    order = np.lexsort((digest, index))
    earlier, later = order[:-1], order[1:]
    same = (index[earlier] == index[later]) & (digest[earlier] == digest[later])
    for first, second in np.unique(np.stack([owner[earlier[same]], owner[later[same]]], axis=1), axis=0).tolist():
        a, b = pieces[first], pieces[second]
        common, in_a, in_b = np.intersect1d(a.index, b.index, assume_unique=True, return_indices=True)
        repeated = common[a.digest[in_a] == b.digest[in_b]]
        if 2 * len(repeated) > len(common):
            raise _twice(a, b, f"{len(repeated):,} of the same samples of {a.dataset.name}, from sample {repeated[0]}")
    empty: dict[DatasetInfo, Piece] = {}
    for piece in pieces:
        if not len(piece.index) and empty.setdefault(piece.dataset, piece) is not piece:
            raise _twice(empty[piece.dataset], piece, f"the same empty shard of {piece.dataset.name}")


def _twice(a: Piece, b: Piece, what: str) -> CalibError:
    return CalibError(f"{a.source} and {b.source} hold {what}: give each shard once, or it would count twice")
