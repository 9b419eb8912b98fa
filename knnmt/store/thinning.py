"""Makes a store smaller, by dropping the entries that it misses least.

Each entry serves as a query whose right answer is its own token, and which its neighbours and the
model answer together. The entries whose loss costs those answers least go first: near-duplicates,
most entries of frequent tokens, and those that the model gets right, unless they hold off a
neighbour that would mislead it.
"""

import re
from collections.abc import Iterator
from itertools import islice, tee
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnmt.engine import Force
from knnmt.errors import InputError, StoreError
from knnmt.models.spec import Floats
from knnmt.store.build import Progress, no_progress
from knnmt.store.database import connect, reporting, snapshot
from knnmt.store.datastore import Datastore
from knnmt.store.encoder import Encoder
from knnmt.store.generation import Generation, read_ids
from knnmt.store.rows import LIVE, select
from knnmt.store.segments import NO_PAIR, Entries, as_segment

Mask = NDArray[np.bool_]

_NEIGHBORS, _PROBES = 16, 4
_BLOCK = 8192
_PAIRS_AT_ONCE = 512
# Distances are in units of the rule's scale. A vote is (distance + _SOFTENING) ** -_POWER.
_POWER, _SOFTENING = 4, 0.2
_MODEL_DISTANCE = 1.5  # the model votes like a neighbour this far away
# An entry answers its own query from this share of the distance to the nearest other pair.
_OWN_DISTANCE_SHARE, _FARTHEST = 0.8, 2.0
_ROUND_SHARE = 0.12  # of the entries go in one round
_POOL = 2  # they come from the cheapest this many times as many
# Added to the model's probability, or the tokens that it finds absurd would take all the room.
_PROBABILITY_FLOOR = 0.05
_UNKNOWN_PROBABILITY = 0.5  # the model's, for an entry that has no text


class Queries(NamedTuple):
    """A row for each entry."""

    neighbors: NDArray[np.int32]  # [entries, k]
    votes: Floats  # [entries, k]: negative for another token, and 0 for none
    own_votes: Floats  # 0 for a removed entry
    model_probs: Floats  # of the entry's token


def thin(store: Datastore, size: int | str, progress: Progress | None = None) -> None:
    """Keeps this many entries. All pairs stay as exact matches, and `rebuild` undoes it."""
    present = store.info()["entries"]
    if (entries := count_entries(size, present)) >= present:
        return
    store.maintain()
    generation, progress = store.generation(), progress or no_progress
    if any(shard.frozen for shard in generation.manifest.shards):
        raise StoreError(
            f'"{store.path}" keeps only short codes, and thinning needs its keys. '
            "Rebuild or import it with --key-dtype int8 first."
        )
    with reporting(store.path):
        model_probs = score_entries(store, generation, progress)
    progress("Comparing", 0, None)
    keep = eliminate(*survey(store, generation, model_probs), entries)
    progress("Indexing", 0, None)
    keep_only(store, generation, keep)


def count_entries(size: int | str, present: int) -> int:
    """`size` is a whole number, or a share of the `present` entries such as "50%"."""
    text = str(size).strip()
    if re.fullmatch(r"\d{1,18}|\d{1,3}(,\d{3}){1,5}", text) and (
        count := int(text.replace(",", ""))
    ):
        return count
    if re.fullmatch(r"\d*\.?\d+ ?%", text) and 0 < (share := float(text[:-1])) <= 100:
        return max(1, round(present * share / 100))
    raise InputError(
        f"entries: expected a whole number from 1 up, or a share such as 50%, got {size!r:.40}."
    )


def survey(store: Datastore, generation: Generation, model_probs: Floats) -> tuple[Queries, Mask]:
    """What `eliminate` needs for any size: the queries, and the entries of corrections."""
    pairs = _column(generation, "pairs")
    with reporting(store.path), connect(store.path) as database:
        corrections = read_ids(database, f"SELECT id FROM pairs WHERE correction AND {LIVE}")
        held_out = store._get_encoder().held_out(database)
    queries = _queries(generation, model_probs)
    # A later calibration uses these, and would trust entries too far that were kept for them.
    calibrating = np.isin(pairs, [pair for each in held_out for pair in each.exclude])
    if calibrating.mean() < 0.25:
        queries.votes[calibrating] = 0
    return queries, np.isin(pairs, corrections)


def eliminate(queries: Queries, corrected: Mask, entries: int) -> Mask:
    # A correction contradicts its neighbours, as a mistake does.
    protected = corrected & (2 * corrected.sum() <= entries)
    keep = queries.own_votes > 0
    while (size := int(keep.sum())) > entries:
        count = max(1, int(size * _ROUND_SHARE))
        candidates = np.flatnonzero(keep & ~protected)
        order = np.argsort(removal_costs(queries, keep)[candidates], kind="stable")
        pool = candidates[order[: _POOL * count]]
        keep[_without_stand_ins(queries, keep, pool)[: min(count, size - entries)]] = False
    return keep


def _without_stand_ins(queries: Queries, keep: Mask, pool: NDArray[Any]) -> NDArray[Any]:
    """Two duplicates are each cheap to drop, but not both: of those, leaves only the cheaper."""
    ranks = np.full(len(keep), len(pool), np.int32)
    ranks[pool] = np.arange(len(pool))
    neighbors = queries.neighbors[pool]
    agreeing = keep[neighbors] & (queries.votes[pool] > 0)
    stand_ins = neighbors[np.arange(len(pool)), agreeing.argmax(axis=1)]
    return pool[~agreeing.any(axis=1) | (ranks[stand_ins] > ranks[pool])]


def removal_costs(queries: Queries, keep: Mask) -> Floats:
    """How much the queries' summed -log p would rise if each entry alone were dropped."""
    costs, model_vote = np.zeros(len(keep), np.float32), _vote(np.float32(_MODEL_DISTANCE))
    for start in range(0, len(keep), _BLOCK):
        rows = slice(start, start + _BLOCK)
        neighbors = queries.neighbors[rows]
        signed = queries.votes[rows] * keep[neighbors]
        votes, right_votes = np.abs(signed), np.maximum(signed, 0)
        # p = right / total
        right = right_votes.sum(axis=1) + model_vote * queries.model_probs[rows] + 1e-9
        total = votes.sum(axis=1) + model_vote
        own = queries.own_votes[rows] * keep[rows]
        costs[rows] += np.log(total / right * (right + own) / (total + own))
        rest_of_total = np.maximum(1 - votes / (total + own)[:, None], 1e-6)
        rest_of_right = np.maximum(1 - right_votes / (right + own)[:, None], 1e-6)
        np.add.at(costs, neighbors.ravel(), np.log(rest_of_total / rest_of_right).ravel())
    return costs


def keep_only(store: Datastore, generation: Generation, keep: Mask) -> None:
    """Drops the others from the store as it is now, which may have been edited meanwhile."""
    pairs = _column(generation, "pairs")
    dropped = np.sort(_places(pairs, _column(generation, "positions"))[~keep & (pairs != NO_PAIR)])
    dropped = np.append(dropped, np.iinfo(np.int64).max)
    imported, seen = keep[pairs == NO_PAIR], 0  # these are known only by their order

    def selection(block: Entries) -> Mask:
        nonlocal seen
        places = _places(block["pairs"], block["positions"])
        kept = dropped[np.searchsorted(dropped, places)] != places
        rows = np.flatnonzero(block["pairs"] == NO_PAIR)
        kept[rows] = imported[seen : seen + len(rows)]
        seen += len(rows)
        return kept

    store.thin(selection)


def _vote(distances: Any) -> Floats:
    return (distances + np.float32(_SOFTENING)) ** np.float32(-_POWER)


def _column(generation: Generation, name: str) -> NDArray[np.int32]:
    return np.concatenate([columns[name] for columns in generation.columns])


def _places(pairs: Any, positions: Any) -> NDArray[np.int64]:
    return np.asarray(pairs, np.int64) << 32 | positions


def _queries(generation: Generation, model_probs: Floats) -> Queries:
    memory = generation.memory
    values, pairs = _column(generation, "values"), _column(generation, "pairs")
    shape = len(values), _NEIGHBORS
    neighbors, votes = np.empty(shape, np.int32), np.empty(shape, np.float32)
    own_votes, first = np.empty(len(values), np.float32), 0
    for segment in map(as_segment, generation.columns):
        for start in range(0, len(segment), _BLOCK):
            keys = segment.float_keys(slice(start, start + _BLOCK))
            rows = np.arange(first, first := first + len(keys))
            distances, tokens, found = memory.search(keys, _NEIGHBORS, _PROBES)
            distances /= np.float32(memory.rule.scale)
            distances[found == rows[:, None]] = np.inf
            neighbors[rows] = np.maximum(found, 0)
            agrees = tokens == values[rows, None]
            signs = np.where(agrees, 1, -1)
            votes[rows] = _vote(distances) * signs
            distances[(pairs[found] == pairs[rows, None]) & (pairs[found] != NO_PAIR)] = np.inf
            nearest = np.minimum(distances.min(axis=1), _FARTHEST)
            own_votes[rows] = _vote(nearest * _OWN_DISTANCE_SHARE)
    removed = np.isin(pairs, generation.removed)
    votes[removed] = own_votes[removed] = 0
    return Queries(neighbors, votes, own_votes, model_probs + np.float32(_PROBABILITY_FLOOR))


def score_entries(store: Datastore, generation: Generation, progress: Progress) -> Floats:
    """What the model alone makes of each entry's token."""
    places = _places(_column(generation, "pairs"), _column(generation, "positions"))
    order = np.argsort(places, kind="stable")
    places = places[order]
    probs = np.full(len(places), _UNKNOWN_PROBABILITY, np.float32)
    encoder = store._get_encoder()
    ahead, behind = tee(_sentences(store, encoder, progress))
    traces = encoder.engine.run(request for _, request in ahead)
    for (place, _), trace in zip(behind, traces, strict=True):
        here = slice(*np.searchsorted(places, [place, place + len(trace.model_log_probs)]))
        probs[order[here]] = np.exp(trace.model_log_probs[places[here] - place])
    return probs


def _sentences(
    store: Datastore, encoder: Encoder, progress: Progress
) -> Iterator[tuple[int, Force]]:
    """Each stored sentence's first place, and the request that scores it."""
    with snapshot(store.path) as (database, manifest):
        rows, done = select(database, f"{LIVE} ORDER BY id"), 0
        while chunk := list(islice(rows, _PAIRS_AT_ONCE)):
            for row, sentences in zip(chunk, encoder.tokenize(chunk), strict=True):
                place = int(_places(row.id, 0))
                for sentence in sentences:
                    if encoder.fits(sentence):
                        yield place, Force(sentence.source, sentence.target, scores=True)
                    place += len(sentence.target)
            done += len(chunk)
            progress("Scoring", done, manifest.pair_rows)
