"""A mock H100. It shows crashes, launches, synchronisations, alignment and host time, but no values and no GPU time.

[MOCK_RANKS=2] python -m tests.mock_gpu.probe [--config RECIPE] [--backends ddp,zero2] [any setting]
"""

import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


def mock_environment(folder):
    """Builds the mock in `folder`, and returns the variables under which a process takes it for a GPU."""
    groups = re.findall(r"^([A-Z]+)\n((?:  .*\n)+)", (HERE / "functions.txt").read_text(), re.MULTILINE)
    (folder / "functions.h").write_text(
        "".join(f"{kind}({name})\n" for kind, names in groups for name in names.split())
    )
    headers, library = Path(find_spec("triton").origin).parent / "backends/nvidia/include", folder / "libcuda.so.1"
    flags = ["-w", "-shared", "-fPIC", f"-I{headers}", f"-I{folder}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["gcc", *flags, HERE / "cuda.c", "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library)
    return {
        **{
            name: value
            for name, value in os.environ.items()
            if name not in ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET")
        },
        **dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "PYTORCH_KERNEL_CACHE_PATH"), str(folder)),
        "LD_PRELOAD": str(library),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cuda",
    }
