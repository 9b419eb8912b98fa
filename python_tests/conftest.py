import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiny_models import make_t5

from knnmt.models import load_model

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_generate_tests(metafunc):
    """A test or fixture that takes `device` runs on each device of this machine.

    Without a GPU, "cuda" is emulated, for all but the tests that would take too long.
    """
    if "device" in metafunc.fixturenames:
        from knnmt.engine import available_devices

        devices = available_devices()
        heavy = "t5_small" in metafunc.fixturenames or metafunc.definition.get_closest_marker(
            "heavy"
        )
        if "cuda" not in devices and not heavy:
            devices.append("cuda-emulated")
        metafunc.parametrize("device", devices, scope="session", indirect=True)


@pytest.fixture(scope="session")
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda-emulated" else request.param


@pytest.fixture(scope="session")
def cuda():
    """The device name "cuda", with the GPU or else the emulator behind it."""
    import emulated_gpu

    with emulated_gpu.installed_if_needed():
        yield "cuda"


@pytest.fixture(scope="session", autouse=True)
def hears_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def user_cache(tmp_path_factory):
    """Keeps tests, and the commands that they start, out of the real cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KNNMT_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the corpora in ../shared/data, which are not part of the repository")
    return SHARED_DATA


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    """The folder of a random-weight T5, English to German or French."""
    return make_t5(tmp_path_factory.mktemp("tiny-t5"))


@pytest.fixture(scope="session")
def tiny_model(tiny_t5):
    return load_model(tiny_t5, "en", "de")


@pytest.fixture(scope="session")
def t5_small():
    return load_model("google-t5/t5-small", "en", "de")


@pytest.fixture(scope="session")
def make_family(tmp_path_factory):
    """Gives the tiny checkpoint of a family in `tiny_families.MAKERS`, made on first use."""
    from tiny_families import MAKERS

    made = {}

    def make(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            tokenizer, generate = MAKERS[name](folder)
            made[name] = SimpleNamespace(
                name=name,
                folder=folder,
                tokenizer=tokenizer,
                generate=generate,
                model=load_model(folder, "en", "de"),
            )
        return made[name]

    return make
