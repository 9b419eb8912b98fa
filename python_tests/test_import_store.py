"""Stores written as the other toolkits write them, with keys hooked out of transformers."""

import json
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import faiss
import numpy as np
import pytest
import torch
import transformers as tf
from faiss.contrib.ondisk import merge_ondisk
from safetensors.numpy import load_file, save_file
from tiny_models import SENTENCES, make_t5

from knnmt.engine import Engine, Force, Search
from knnmt.errors import InputError, StoreError
from knnmt.models import load_model
from knnmt.options import Options
from knnmt.store import Datastore
from knnmt.store.importers import import_store

PAIRS = list(zip(SENTENCES[1:4], SENTENCES[4:7], strict=True))
NEAREST = Options(beam=1, exact=True, k=1, knn_temperature=10.0, knn_weight=0.99, max_length=200)


def capture(model):
    """Each type of key for PAIRS, and the values."""
    network = tf.AutoModelForSeq2SeqLM.from_pretrained(model.name).eval()
    decoder = network.get_decoder()
    last = decoder.block[-1] if hasattr(decoder, "block") else decoder.layers[-1]
    inner = last.layer[2].DenseReluDense if hasattr(decoder, "block") else last.fc1
    seen = {"ffn_input": [], "layer_output": [], "final": []}
    inner.register_forward_pre_hook(lambda _, given: seen["ffn_input"].append(given[0]))
    network.lm_head.register_forward_pre_hook(lambda _, given: seen["final"].append(given[0]))
    last.register_forward_hook(
        lambda _, given, out: seen["layer_output"].append(out[0] if isinstance(out, tuple) else out)
    )
    sources = model.tokenizer.encode_sources([source for source, _ in PAIRS])
    targets = model.tokenizer.encode_targets([target for _, target in PAIRS])
    with torch.no_grad():
        for source, target in zip(sources, targets, strict=True):
            network(input_ids=torch.tensor([source]), labels=torch.tensor([target]))
    keys = {name: torch.cat(states, 1)[0].numpy() for name, states in seen.items()}
    values = np.concatenate(targets)
    return SimpleNamespace(model=model, keys=keys, values=values, sources=sources, targets=targets)


@pytest.fixture(scope="module")
def t5(tiny_model):
    return capture(tiny_model)


@pytest.fixture(scope="module")
def marian(make_family):
    """Post-norm, and its eos is token 0."""
    return capture(make_family("marian").model)


def padded(array, rows=9):
    """As left by a --dstore-size that was typed too large."""
    return np.concatenate([array, np.zeros((rows, *array.shape[1:]), array.dtype)])


def make_index(keys, ids, factory="IVF2,Flat", metric=faiss.METRIC_L2):
    index = faiss.index_factory(keys.shape[1], factory, metric)
    index.train(keys)
    index.add_with_ids(keys, np.asarray(ids, np.int64))
    return index


def write_paper(folder, keys, values, types=("f4", "i8")):
    keys.astype(types[0]).tofile(folder / "law_keys.npy")
    values.astype(types[1]).tofile(folder / "law_vals.npy")
    return folder / "law"


def write_paper_fp16(folder, keys, values):
    write_paper(folder, keys, values, ("f2", "i2"))
    return folder / "law_keys.npy"


def write_knn_box(folder, keys, values, **extras):
    keys.astype("f2").tofile(folder / "keys.npy")
    values.astype("i8").tofile(folder / "vals.npy")
    infos = {
        "keys": {"name": "keys", "shape": keys.shape, "dtype": str(np.float16)},
        "vals": {"name": "vals", "shape": values.shape, "dtype": str(int)},
        **extras,
    }
    (folder / "config.json").write_text(json.dumps({"data_list": [*infos], "data_infos": infos}))
    faiss.write_index(make_index(keys, range(len(keys))), str(folder / "keys.faiss_index"))
    return folder


def write_transformers(folder, keys, values):
    name = f"t5_{len(keys)}_{keys.shape[1]}"
    keys.astype("f2").tofile(folder / f"dstore_{name}_keys.npy")
    values.astype("i4").tofile(folder / f"dstore_{name}_vals.npy")
    faiss.write_index(make_index(keys, range(len(keys))), str(folder / f"index_{name}.indexed"))
    return folder


def stored_values(store):
    return np.concatenate([columns["values"] for columns in store.generation().columns])


def assert_recites_its_targets(path, captured):
    """Random weights give the right tokens only if keys, values and key type all came across."""
    store = Datastore(path)
    assert sorted(stored_values(store)) == sorted(captured.values)
    with closing(
        Engine(store.load_model(), precision="float32", threads=1, key=store.key)
    ) as engine:
        requests = [Search(source, NEAREST, store.memory()) for source in captured.sources]
        assert [list(best.tokens) for (best,) in engine.run(requests)] == captured.targets


@pytest.mark.parametrize("name", ["t5", "marian"])
@pytest.mark.parametrize(
    ("write", "key"),
    [
        (write_paper, "ffn_input"),
        (write_paper, "final"),
        (write_paper_fp16, "ffn_input"),
        (write_knn_box, "final"),
        (write_transformers, "ffn_input"),
    ],
)
def test_the_key_type_is_found_and_unfilled_rows_go(request, tmp_path, name, write, key):
    captured = request.getfixturevalue(name)
    origin = write(tmp_path, padded(captured.keys[key]), padded(captured.values))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    imported = import_store(tmp_path / "new", origin, captured.model)
    assert (imported.store.key, imported.dropped, imported.has_keys) == (key, 9, True)
    assert_recites_its_targets(tmp_path / "new", captured)
    assert all(path.read_bytes() == data for path, data in before.items())


@pytest.mark.parametrize("name", ["t5", "marian"])
@pytest.mark.parametrize(
    ("write", "key"), [(write_knn_box, "final"), (write_transformers, "ffn_input")]
)
def test_a_store_whose_keys_were_deleted(request, tmp_path, name, write, key):
    captured = request.getfixturevalue(name)
    origin = write(tmp_path, padded(captured.keys[key]), padded(captured.values))
    next(tmp_path.glob("*keys.npy")).unlink()
    imported = import_store(tmp_path / "new", origin, captured.model)
    assert (imported.store.key, imported.dropped, imported.has_keys) == (key, 9, False)
    assert_recites_its_targets(tmp_path / "new", captured)


def test_a_merged_index_whose_ids_are_tokens_outlives_its_files(tmp_path, t5):
    built, keys = tmp_path / "built", t5.keys["ffn_input"]
    built.mkdir()
    index = make_index(keys, t5.values)
    faiss.write_index(index, str(built / "shard"))
    index.reset()
    merge_ondisk(index, [str(built / "shard")], str(built / "merged.ivfdata"))
    faiss.write_index(index, str(built / "merged.index"))
    moved = built.rename(tmp_path / "moved")

    import_store(tmp_path / "new", moved / "merged.index", t5.model)
    (moved / "merged.ivfdata").write_bytes(b"cut")
    assert_recites_its_targets(tmp_path / "new", t5)
    with pytest.raises(InputError, match="cut short"):
        import_store(tmp_path / "other", moved / "merged.index", t5.model)


@pytest.mark.parametrize("factory", ["IVF2,PQ8x4np", "PCA16,IVF2,PQ8x4np"])
def test_short_codes_give_the_neighbours_that_faiss_gives(tmp_path, t5, factory):
    keys = t5.keys["ffn_input"]
    index = make_index(keys, range(len(keys)), factory)
    faiss.write_index(index, str(tmp_path / "anywhere.index"))
    origin = write_paper(tmp_path, keys, t5.values)
    (tmp_path / "law_keys.npy").unlink()
    with pytest.raises(InputError, match="--faiss-index"):
        import_store(tmp_path / "new", origin, t5.model)
    with pytest.raises(InputError, match="row numbers, not tokens"):
        import_store(tmp_path / "new", tmp_path / "anywhere.index", t5.model)

    store = import_store(
        tmp_path / "new", origin, t5.model, faiss_index=tmp_path / "anywhere.index"
    )
    options = Options(exact=True, k=4, knn_temperature=10.0, knn_weight=0.5, nprobe=2)
    request = Force(t5.sources[0], t5.targets[0], options, store.store.memory(), scores=True)
    with closing(Engine(t5.model, precision="float32", threads=1)) as engine:
        (trace,) = engine.run([request])
    faiss.extract_index_ivf(index).nprobe = 2
    distances, rows = index.search(keys[: len(t5.targets[0])], 4)
    np.testing.assert_allclose(trace.distances, distances, rtol=1e-3, atol=1e-3)
    clear = distances[:, 1] - distances[:, 0] > 0.01
    np.testing.assert_array_equal(trace.tokens[clear, 0], t5.values[rows[clear, 0]])


def with_vocabulary(folder, size):
    make_t5(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["shared.weight"] = np.resize(tensors["shared.weight"], (size, 32))
    save_file(tensors, folder / "model.safetensors")
    return load_model(folder, "en", "de")


@pytest.mark.parametrize(
    ("write", "size"),
    [
        (write_paper, 70_000),
        (write_knn_box, 70_000),
        (write_transformers, 70_000),
        (write_paper_fp16, 65_536),
    ],
)
def test_large_token_ids_survive(tmp_path, t5, write, size):
    model = with_vocabulary(tmp_path / "model", size)
    values = size - 1 - 200 * np.arange(len(t5.values)) % 40_000
    origin = write(tmp_path, t5.keys["ffn_input"], values)
    store = import_store(tmp_path / "new", origin, model).store
    np.testing.assert_array_equal(stored_values(store), values)
    request = Force(t5.sources[0], t5.targets[0], NEAREST, store.memory(), scores=True)
    with closing(Engine(model, precision="float32", threads=1)) as engine:
        (trace,) = engine.run([request])
    np.testing.assert_array_equal(trace.tokens[:, 0], values[: len(t5.targets[0])])


def test_ids_that_16_bits_have_lost_are_refused(tmp_path, t5):
    origin = write_paper_fp16(tmp_path, t5.keys["ffn_input"], t5.values)
    with pytest.raises(InputError, match="above 65,535 were lost"):
        import_store(tmp_path / "new", origin, with_vocabulary(tmp_path / "model", 70_000))


def test_keys_that_come_from_no_norm_need_their_name(tmp_path, t5):
    origin = write_transformers(tmp_path, t5.keys["layer_output"], t5.values)
    with pytest.raises(InputError, match="--key"):
        import_store(tmp_path / "new", origin, t5.model)
    import_store(tmp_path / "new", origin, t5.model, key="layer_output")
    assert_recites_its_targets(tmp_path / "new", t5)


def test_the_wrong_model_or_key_type_is_refused(tmp_path, t5, marian):
    origin = write_paper(tmp_path, t5.keys["ffn_input"], t5.values)
    other = load_model(make_t5(tmp_path / "other", seed=1), "en", "de")
    for model, key, message in [
        (other, None, "the model that the store was built with"),
        (marian.model, None, "keys of width 24"),
        (t5.model, "final", "ffn_input, not final"),
        (t5.model, "last", "expected one of"),
    ]:
        with pytest.raises(InputError, match=message):
            import_store(tmp_path / "new", origin, model, key=key)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "write", [write_paper, write_paper_fp16, write_knn_box, write_transformers]
)
@pytest.mark.parametrize("file", ["*keys.npy", "*vals.npy"])
@pytest.mark.parametrize("kept", [0, -24])
def test_a_cut_file_is_refused_and_leaves_nothing(tmp_path, t5, write, file, kept):
    origin = write(tmp_path, t5.keys["ffn_input"], t5.values)
    path = next(tmp_path.glob(file))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"\.npy"):
        import_store(tmp_path / "new", origin, t5.model)
    assert not (tmp_path / "new").exists()


def test_what_cannot_be_imported_is_named(tmp_path, t5):
    keys = t5.keys["final"]
    for name in ("merged", "two", "zeros", "empty"):
        (tmp_path / name).mkdir()
    write_knn_box(tmp_path / "merged", keys, t5.values, merge_weights={})
    write_paper(tmp_path / "two", keys, t5.values)
    write_transformers(tmp_path / "two", keys, t5.values)
    write_paper(tmp_path / "zeros", 0 * keys, 0 * t5.values)
    dot = make_index(keys, t5.values, metric=faiss.METRIC_INNER_PRODUCT)
    faiss.write_index(dot, str(tmp_path / "dot"))
    (tmp_path / "text").write_text("Save the document.")
    for name, message in {
        "merged": "greedy-merge",
        "two": "several stores",
        "zeros": "only zeros",
        "empty": "neither",
        "absent": "no folder",
        "dot": "L2",
        "text": "as a Faiss index",
    }.items():
        with pytest.raises(InputError, match=message):
            import_store(tmp_path / "new", tmp_path / name, t5.model)
    with pytest.raises(StoreError, match="other files"):
        import_store(tmp_path / "merged", tmp_path / "merged", t5.model)


def test_the_command_saves_the_papers_rule(tmp_path, t5):
    write_knn_box(tmp_path, padded(t5.keys["final"]), padded(t5.values))

    def knnmt(*arguments, text=""):
        command = [sys.executable, "-m", "knnmt", *arguments, "--store", tmp_path / "new"]
        return subprocess.run(command, input=text, capture_output=True, text=True, check=True)

    model = "--model", t5.model.name, "--from", "en", "--to", "de"
    rule = "--k", "1", "--knn-temperature", "10", "--knn-weight", "0.99"
    told = knnmt("import", tmp_path, *model, *rule).stderr
    assert f"from knn-box: {len(t5.values)} entries, final keys" in told
    assert "9 unfilled" in told
    source, target = PAIRS[0]
    search = "--exact", "--beam", "1", "--precision", "float32"
    assert knnmt("translate", *search, text=source).stdout == f"{target}\n"
