import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from s3_server import bucket, s3_server  # noqa: F401 (fixtures)

from pcmil.cluster.mlflow_setup import configure_mlflow
from pcmil.errors import EncoderError
from pcmil.features.weights import find_weights

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # Tests never use the developer's own cluster or tracking server.
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
        os.environ.pop(name, None)
    configure_mlflow()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in (item for item in items if item.path.parent.name == "slow"):
        item.add_marker("slow")
    # The longest file starts first, so that the other process runs the rest beside it.
    items.sort(key=lambda item: item.path.name != "test_whole_runs.py")


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def samples():
    """Real files that cannot be redistributed. docs/architecture.md says what they are."""
    if "PCMIL_TEST_DATA" not in os.environ:
        pytest.skip("PCMIL_TEST_DATA does not name the folder of real sample files")
    return Path(os.environ["PCMIL_TEST_DATA"]) / "data"


@pytest.fixture(scope="session")
def hub_weights():
    def find(name):
        try:
            return find_weights(name)
        except EncoderError:
            pytest.skip(f"the weights of {name} cannot be downloaded here")

    return find


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Random ResNet-18 weights in a local file, so that most tests need no network."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model("resnet18", zero_init_last=False)
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    safetensors.torch.save_file(network.state_dict(), path)
    return path


@pytest.fixture(scope="module")
def ray_cluster():
    """One embedded Ray for a whole file of tests."""
    from pcmil.cluster.session import ray_session

    with ray_session(gpus=0):
        yield


@pytest.fixture(scope="module")
def chromium():
    """For one file only, since Playwright keeps an event loop running in this thread."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def browser(chromium):
    """A Playwright page that can open local files and nothing else: `goto(path.as_uri())`.

    Any other request is blocked. It goes in `browser.problems`, as do script errors and breaches
    of the page's policy, and the test fails if any is left there.
    """
    context = chromium.new_context(offline=True, viewport={"width": 1280, "height": 800})
    page, problems = context.new_page(), []

    def screen(route, request):
        if request.url.startswith("file:") and request.is_navigation_request():
            route.continue_()
        else:
            problems.append(f"requested {request.url}")
            route.abort()

    context.route("**/*", screen)
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda line: problems.append(line.text) if line.type == "error" else None)
    page.set_default_timeout(15_000)
    page.problems = problems
    yield page
    context.close()
    assert not problems


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command in this process. Return its exit status, stdout and stderr."""
    from pcmil.cli.main import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["pcmil", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code or 0, *capsys.readouterr())

    return run
