import shutil
import socket
import threading
from types import SimpleNamespace

import pytest
import uvicorn

from tests.making import tiger, wait_until
from tests.servers import free_ports


@pytest.fixture
def served(trained, tmp_path, monkeypatch):
    """`tiger serve` on a thread, for a run that has got to step 3. `go_on` gives it step 6, and prunes step 0."""
    run, later = tmp_path / "<b>run", trained / "checkpoints/00000006"
    shutil.copytree(trained, run, ignore=shutil.ignore_patterns("mlflow", later.name))
    servers, (port,) = [], free_ports(1)
    monkeypatch.setattr(uvicorn, "Server", lambda c, real=uvicorn.Server: servers.append(real(c)) or servers[0])
    monkeypatch.setattr("tiger_gan.pipeline.inference.serving.steps.FRESH_SECONDS", 0)
    (thread := threading.Thread(target=tiger, args=("serve", run, "--port", port), daemon=True)).start()
    wait_until(lambda: (servers and servers[0].started) or not thread.is_alive())
    (listener,) = servers[0].servers[0].sockets
    assert (listener.family, listener.getsockname()) == (socket.AF_INET, ("127.0.0.1", port))

    def go_on():
        shutil.copytree(later, run / "new").rename(run / "checkpoints" / later.name)
        shutil.rmtree(run / "checkpoints/00000000")

    yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, run=run, go_on=go_on)
    servers[0].should_exit = True
    thread.join()
