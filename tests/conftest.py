import gc
import os
import socket
import sys
import tempfile
import uuid
from types import SimpleNamespace

import fsspec.config
import pytest
from hypothesis import settings

# Before jax is imported: two CPU devices, so that every run is data-parallel, and no cloud probing.
os.environ["JAX_PLATFORMS"] = os.environ.get("VIT_JAX_TEST_PLATFORM", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share one GPU.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
# Compiling takes far longer than running these small models.
_ON_CPU = os.environ["JAX_PLATFORMS"] == "cpu"
_FOR_GPU = "" if _ON_CPU else " --xla_gpu_deterministic_ops --xla_gpu_enable_triton_gemm=false"
os.environ.setdefault("XLA_FLAGS", f"--xla_backend_optimization_level=0{_FOR_GPU}")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MPLBACKEND"] = "agg"
for _name in ("SLURM_STEP_NUM_TASKS", "TFDS_DATA_DIR"):
    os.environ.pop(_name, None)
_data_cache = tempfile.TemporaryDirectory(prefix="vit-jax-tests-")
os.environ["VIT_JAX_CACHE"] = _data_cache.name
# Many tests compile the same step. Workers and subprocesses inherit this one fresh cache.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="vit-jax-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.3"

gc.set_threshold(50_000)  # As the commands do. Tracing makes many objects, and little garbage.
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

REAL_VIT = "google/vit-base-patch16-224"


def pytest_addoption(parser):
    parser.addoption("--turn", metavar="N/OF", help="keep every OF-th slow test, from the N-th on")


def pytest_collection_modifyitems(config, items):
    if config.option.turn:
        turn, turns = map(int, config.option.turn.split("/"))
        slow = [item for item in items if item.get_closest_marker("slow")]
        waiting = {item for place, item in enumerate(slow) if (place - turn) % turns}
        items[:] = [item for item in items if item not in waiting]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ValueError as error:
        if not _ON_CPU and "does not divide the 1 device" in str(error):
            pytest.skip("needs two devices")
        raise


@pytest.fixture(autouse=True)
def no_network(request, monkeypatch):
    """Fails any test that tries to leave this machine, even if the error is swallowed."""
    attempts = []

    def guarded(original, host_of):
        def call(*args, **kwargs):
            host = host_of(*args)
            if host not in (None, "127.0.0.1", "::1", "localhost"):
                attempts.append(host)
                raise OSError(f"A test tried to reach {host}.")
            return original(*args, **kwargs)

        return call

    if not request.node.get_closest_marker("hub"):
        connect = guarded(socket.socket.connect, lambda _, a: a[0] if type(a) is tuple else None)
        monkeypatch.setattr(socket.socket, "connect", connect)
        monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda h, *_: h))
    yield
    assert not attempts


@pytest.fixture
def from_hub():
    import vit_jax
    from vit_jax.weights.hub import Repository

    def fetch(name):
        try:
            Repository(name, on_hub=True).require("model.safetensors")
        except vit_jax.UserError as error:
            pytest.skip(f"The hub is out of reach: {error}")
        return name

    return fetch


@pytest.fixture
def real_vit(from_hub):
    return from_hub(REAL_VIT)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Class folders of reddish, greenish and bluish photos. `test/` lacks the first class."""
    from helpers import write_class_folders

    root = tmp_path_factory.mktemp("colours")
    write_class_folders(root / "train", {"blue": 8, "green": 8, "red": 8})
    write_class_folders(root / "test", {"green": 3, "red": 4}, seed=1)
    return root


@pytest.fixture(scope="session")
def trained(tmp_path_factory, colours):
    """A finished workdir. Tests must not change it."""
    from helpers import train_tiny

    workdir = tmp_path_factory.mktemp("trained")
    train_tiny(workdir, colours)
    return workdir


@pytest.fixture(scope="session", autouse=True)
def bucket_server(tmp_path_factory):
    """Always there, so that no test and no process of a test can take gs:// to the real cloud."""
    from bucket_server import serve

    assert "gcsfs" not in sys.modules
    with serve(tmp_path_factory.mktemp("buckets")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        fsspec.config.set_conf_env(fsspec.config.conf)
        yield server


@pytest.fixture
def bucket(bucket_server):
    """An empty bucket: its `url`, the `folder` that holds its objects, and the `server`."""
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    (bucket_server.root / name).mkdir()
    yield SimpleNamespace(
        url=f"gs://{name}", folder=bucket_server.root / name, server=bucket_server
    )
    bucket_server.refused = ()
