"""Print the versions that the kit's environment imports."""

import platform
from importlib.metadata import version

PACKAGES = ("sglang-patchkit", "sglang", "torch", "triton", "transformers")

if __name__ == "__main__":
    versions = [f"{name} {version(name)}" for name in PACKAGES]
    print(f"Python {platform.python_version()}", *versions, sep=", ")
