"""Install vLLM's own wheel in a new environment, without its CUDA packages, so that it runs on a CPU.

It cannot share our environment, since it needs an older llguidance.
"""

import re
import subprocess
import sys
import venv
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Each of these would bring a CUDA build of torch with it.
WITHOUT_DEPENDENCIES = [
    "vllm==0.36.0",
    "xgrammar==0.2.9",
    "compressed-tensors==0.20.1",
    "apache-tvm-ffi==0.1.11",
    "triton==3.9.0",
]
LEFT_OUT = re.compile(
    r"torch|pynv|flashinfer|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming"
    r"|xgrammar|compressed-tensors|apache-tvm-ffi",
    re.IGNORECASE,
)


def install(folder):
    venv.create(folder, with_pip=True, clear=True)
    pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--no-deps", *WITHOUT_DEPENDENCIES], check=True)
    (vllm,) = distributions(name="vllm", path=[*map(str, folder.glob("lib/*/site-packages"))])
    needed = [line for line in vllm.requires if "extra ==" not in line and not LEFT_OUT.match(line)]
    constraints = ["--constraint", ROOT / "constraints.txt", "--no-warn-conflicts"]
    subprocess.run([*pip, *constraints, "torch", "loguru", *needed], check=True)


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
