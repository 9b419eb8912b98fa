"""A real two-node Ray cluster on loopback, against the same work done in one process."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from ipaddress import ip_address

import numpy as np
import psutil
import pytest
from store_helpers import assert_entries_match_pairs, build, make_pairs, quick_engine

from bench.cluster import local_cluster
from knnmt import Datastore, DeviceError, InputError, KnnmtError, StoreError, Translator
from knnmt.distributed import ClusterTranslator
from knnmt.distributed.cluster import ray
from knnmt.engine import Force

pytestmark = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="Ray's programs would inherit the sanitizer"
)

PAIRS = make_pairs(400)
LINES = [source for source, _ in make_pairs(270, seed=1)]
ONE_CORE = {"device": "cpu", "threads": 1}


class Interrupted(Exception):
    pass


@pytest.fixture(scope="module")
def engine(tiny_model):
    yield from quick_engine(tiny_model)


@pytest.fixture(scope="module")
def cluster():
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook  # Ray replaces both
    with local_cluster(2) as running:
        yield running
    signal.signal(signal.SIGTERM, handler)
    sys.excepthook = hook


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, cluster, engine):
    """Its build loses a worker, is interrupted, loses a finished piece, and is resumed."""
    path, resumed_at = tmp_path_factory.mktemp("cluster") / "store", []

    def interrupt(stage, done, total):
        if stage == "Encoding" and done > len(PAIRS) // 2:
            raise Interrupted

    def note(stage, done, total):
        resumed_at.extend([done] if stage == "Encoding" else [])

    settings = {"model": engine, "ray": cluster.address, "shards": 2, **ONE_CORE}
    with cluster.killing("encode_piece") as killed, pytest.raises(Interrupted):
        Datastore.build(path, PAIRS, progress=interrupt, **settings)
    assert killed
    with pytest.raises(StoreError, match="has not finished"):
        Datastore(path)
    checkpoint = (path / "building" / "checkpoint.json").read_text()
    shutil.rmtree(next(each for each in path.glob("building/segment-*") if each.name in checkpoint))
    store = Datastore.build(path, PAIRS, progress=note, **settings)
    assert len(PAIRS) // 3 < resumed_at[0] <= len(PAIRS) // 2
    return store


@pytest.fixture
def copy(sharded, engine, tmp_path):
    sharded.backup(tmp_path / "copy")
    with Datastore(tmp_path / "copy") as store:
        store.use_engine(engine)
        yield store


def column(store, name):
    return np.concatenate([columns[name] for columns in store.generation().columns])


def assert_same_neighbors(held, whole):
    keys = column(whole, "keys")[::99] * column(whole, "scales")[::99, None]
    for k, nprobe in (16, None), (700, 1):  # the second finds too few
        found, expected = (each.memory().search(keys, k, nprobe) for each in (held, whole))
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)
    assert (expected[2] == -1).any()


def test_a_troubled_build_has_the_entries_of_a_local_one(sharded, engine, tmp_path):
    local = build(tmp_path / "local", PAIRS, engine)
    assert list(sharded.pairs()) == list(local.pairs())
    for name in ("keys", "scales", "values", "pairs", "positions"):
        np.testing.assert_array_equal(column(sharded, name), column(local, name))
    first, second = sharded.generation().manifest.shards
    assert first.index and second.index and 0.8 < first.entries / second.entries < 1.25
    assert sharded.memory().rule.temperature == local.memory().rule.temperature  # entries seen
    assert len(list((sharded.path / "parts").iterdir())) == 4
    sharded.verify()


def test_a_rebuild_on_the_cluster_makes_one_shard_of_short_codes(copy, cluster, engine):
    store = Datastore.rebuild(copy.path, model=engine, key_dtype="none", ray=cluster.address)
    (shard,) = store.generation().manifest.shards
    assert shard.frozen and not shard.apart and not list(store.path.rglob("keys.npy"))
    assert_entries_match_pairs(store, engine.model)


def test_shards_stay_apart_through_edits_and_compaction(copy, engine):
    built = copy.generation().manifest.shards
    copy.remove(PAIRS[:3])
    copy.add(make_pairs(200, seed=2))
    copy.add(make_pairs(200, seed=3))
    *kept, added = copy.generation().manifest.shards
    assert kept == built and not added.apart
    assert_entries_match_pairs(copy, engine.model)
    copy.compact()
    shards = copy.generation().manifest.shards
    assert built[1] in shards and built[0] not in shards and copy.info()["dead_entries"] == 0
    copy.remove(PAIRS[::4])  # enough for re-indexing to start by itself
    copy.maintain()
    assert [each.apart for each in copy.generation().manifest.shards] == [True, True, False]
    assert copy.info()["dead_entries"] == 0
    assert_entries_match_pairs(copy, engine.model)


def test_actors_find_what_the_whole_does_through_edits_and_losses(
    copy, cluster, engine, monkeypatch, capsys
):
    held = Datastore(copy.path, ray=cluster.address)
    assert_same_neighbors(held, copy)
    copy.remove([*PAIRS[:10], *PAIRS[-10:]])
    copy.add(make_pairs(5, seed=2))
    monkeypatch.setattr("knnmt.distributed.shards._INLINE_BYTES", 70)  # as if all were large
    assert_same_neighbors(held, copy)

    source, target = [5, 6, 1], [7, 8, 9, 1]
    nearest = next(engine.run([Force(source, target, memory=copy.memory(), scores=True)])).entries
    exclude = sorted(set(copy.generation().read("pairs", nearest).ravel().tolist()))
    requests = [
        Force(source, target, memory=each.memory(), scores=True, exclude=exclude)
        for each in (held, copy)
    ]
    ours, theirs = engine.run(requests)
    np.testing.assert_array_equal(ours.entries, theirs.entries)
    assert not np.isin(ours.entries, nearest).any()

    holders = cluster.running("ray::_Holder")
    assert len({each.ppid() for each in holders}) == len(holders) == 2  # one on each node
    holders[0].kill()
    assert_same_neighbors(held, copy)

    ray.kill(next(iter(held.holders.actors.values())))  # for good
    with Translator(store=held, **ONE_CORE) as translator:
        with pytest.raises(StoreError, match="lost a shard"):
            for _ in range(1000):  # the kill takes a moment
                translator.translate(LINES[:1], max_length=2)
        assert translator.translate(LINES[:1], max_length=2, stores=[copy])
    assert not capsys.readouterr().out  # where Ray would report the losses


def test_a_damaged_shard_is_named(copy, cluster):
    record = copy.generation().manifest.shards[0]
    (copy.path / "parts" / record.segments[0].name / "values.npy").write_bytes(b"")
    with pytest.raises(StoreError, match=r"values\.npy has 0 bytes"):
        Datastore(copy.path, ray=cluster.address).memory()


def test_workers_translate_as_one_process_does(sharded, cluster):
    lines = [*LINES, "", PAIRS[0][0]]
    options = {"sampling": True, "max_length": 3}  # each line's draws depend on its number
    with Translator(store=sharded.path, **ONE_CORE) as local:
        expected = local.translate(lines, **options)
    with ClusterTranslator(ray=cluster.address, store=sharded.path) as spread:
        with cluster.killing("translate_chunk") as killed:
            assert list(spread.stream(lines, **options)) == expected
        assert killed
        assert spread.translate([PAIRS[0][0]]) == [PAIRS[0][1]]
        with pytest.raises(InputError, match="Line 201: expected text"):
            spread.translate([*[""] * 200, None])


def knnmt(*arguments, text=""):
    command = [sys.executable, "-m", "knnmt", *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)


def test_the_commands(cluster, tiny_t5, tmp_path):
    (tmp_path / "pairs.tsv").write_text("".join(f"{s}\t{t}\n" for s, t in PAIRS[:2]))
    model = "--model", tiny_t5, "--from=en", "--to=de"
    given = "--store", tmp_path / "s", "--ray", cluster.address
    assert "2 pairs" in knnmt("build", *model, *given, tmp_path / "pairs.tsv").stderr
    done = knnmt("translate", *given, text=f"{LINES[0]}\n{PAIRS[1][0]}\n")
    with Translator(store=tmp_path / "s", **ONE_CORE) as local:
        assert done.stdout.splitlines() == [*local.translate(LINES[:1]), PAIRS[1][1]]
    assert "ran to the limit" in done.stderr  # a worker's warning


def test_what_cannot_run_is_refused(sharded, cluster, engine, tmp_path, monkeypatch):
    def attempt(**settings):
        Datastore.build(tmp_path / "s", PAIRS, model=engine, **{"ray": cluster.address} | settings)

    for settings, kind, message in [
        ({"threads": 2}, InputError, "no node of the cluster has 2"),
        ({"device": "tpu"}, InputError, "device: expected"),
        ({"shards": 0}, InputError, "shards: expected"),
        ({"ray": None, "shards": 2}, InputError, "only a build on a cluster"),
        *[({"device": "cuda"}, DeviceError, "no GPU")] * ("GPU" not in ray.cluster_resources()),
    ]:
        with pytest.raises(kind, match=message):
            attempt(**settings)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(InputError, match="this process is on the cluster"):
            attempt(ray=address)
        monkeypatch.setattr(ray, "is_initialized", lambda: False)
        with pytest.raises(KnnmtError, match="No Ray cluster answers"):
            attempt(ray=address)
        with pytest.raises(InputError, match="expected HOST:PORT"):
            attempt(ray="local")
    assert not (tmp_path / "s").exists()


def test_the_cluster_keeps_to_loopback(sharded, cluster):
    assert not ray._private.auto_init_hook.enable_auto_connect
    ends = []
    for process in cluster.running(""):
        try:
            assert "dashboard.py" not in " ".join(process.cmdline())  # it runs the usage statistics
            ends += [end for each in process.net_connections() for end in (each.laddr, each.raddr)]
        except psutil.NoSuchProcess:
            continue
    addresses = {ip_address(end.ip.removeprefix("::ffff:")) for end in ends if end}
    assert addresses and all(address.is_loopback for address in addresses)
