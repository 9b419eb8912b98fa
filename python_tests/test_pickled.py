import argparse
import collections
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch

from knnmt.errors import ModelError
from knnmt.models.pickled import Foreign, read_checkpoint

both_formats = pytest.mark.parametrize("zipped", [True, False])


def save(value, path, zipped):
    torch.save(value, path, _use_new_zipfile_serialization=zipped)
    return path


@both_formats
def test_tensors_match_torch(tmp_path, zipped):
    base = torch.randn(6, 5, generator=torch.Generator().manual_seed(0)) * 50
    tensors = collections.OrderedDict(
        whole=base,
        transposed=base.T,
        sliced=base[2:, 1::2],
        parameter=torch.nn.Parameter(base + 1),
        scalar=base[1, 1],
        empty=torch.zeros(0, 3),
    )
    for dtype in ["half", "double", "bfloat16", "long", "int", "short", "int8", "uint8", "bool"]:
        tensors[dtype] = base.abs().to(getattr(torch, dtype))
    tensors["tied"] = base.detach()

    read = read_checkpoint(save(tensors, tmp_path / "model.pt", zipped))

    assert list(read) == list(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(read[name], tensor.detach().double().numpy())
        assert read[name].shape == tensor.shape and read[name].flags.aligned
    assert read["tied"] is read["whole"]


@both_formats
def test_configurations_become_dicts(tmp_path, zipped):
    args = argparse.Namespace(arch="transformer", lr=[0.5], loss=np.float64(1.5), name="Grüße")
    path = save({"args": args, "optimizer": torch.ones(2)}, tmp_path / "model.pt", zipped)
    assert read_checkpoint(path, keys=["args", "cfg"]) == {"args": vars(args)}


@both_formats
def test_a_foreign_callable_never_runs(tmp_path, zipped):
    marker = tmp_path / "ran"

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    path = save({"extra": MakesFolder(), "weight": torch.ones(2)}, tmp_path / "model.pt", zipped)
    read = read_checkpoint(path)

    assert not marker.exists()
    assert isinstance(read["extra"], Foreign) and read["weight"].tolist() == [1, 1]
    torch.load(path, weights_only=False)
    assert marker.exists()  # so the file does run it when unpickled in the ordinary way


def test_a_named_module_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "plugin_of_checkpoint.py").write_text("def setup(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"cplugin_of_checkpoint\nsetup\n)R.")

    assert read_checkpoint(tmp_path / "model.pt") == Foreign("plugin_of_checkpoint.setup")
    assert "plugin_of_checkpoint" not in sys.modules


@both_formats
def test_a_cut_file_is_refused(tmp_path, zipped):
    path = save({"weight": torch.ones(500)}, tmp_path / "model.pt", zipped)
    whole = path.read_bytes()
    for size in [0, 3, 100, len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ModelError, match="not a whole PyTorch checkpoint"):
            read_checkpoint(path)


def test_a_tensor_cannot_reach_outside_its_storage(tmp_path):
    path = save(torch.ones(7), tmp_path / "model.pt", True)
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(tmp_path / "bad.pt", "w") as bad:
        for name in archive.namelist():
            bad.writestr(name, b"\0" * 8 if name.endswith("data/0") else archive.read(name))
    with pytest.raises(ModelError):
        read_checkpoint(tmp_path / "bad.pt")


def test_other_files_are_refused(tmp_path):
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(ModelError, match="did not write it"):
        read_checkpoint(tmp_path / "plain.pkl")
    with pytest.raises(ModelError, match="No such file"):
        read_checkpoint(tmp_path / "absent.pt")
