"""Where the tests' vLLM is, and how it runs."""

import sys
from pathlib import Path

PROGRAMS = Path(sys.prefix) / "vllm/bin"
# With these, vLLM starts as few processes as it can, and talks to no other host.
SETTINGS = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Its threads spin while they wait, and would take the cores from the tests beside it.
    "OMP_NUM_THREADS": "1",
    # Compiling its Python again would take most of each start.
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
