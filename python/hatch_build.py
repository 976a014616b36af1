"""Compiles the rank's library and the rankmesh command into the wheel."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GoBuild(BuildHookInterface):  # type: ignore[type-arg]  # their number depends on the version
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        module = Path(self.root).parent
        if not (module / "go.mod").exists():
            raise RuntimeError("rankmesh builds only inside a checkout of its whole repository")
        if shutil.which("go") is None:
            raise RuntimeError("building rankmesh needs Go and a C compiler on PATH; a wheel installs without them")
        self._out = tempfile.TemporaryDirectory()
        library, command = Path(self._out.name, "librankmesh.so"), Path(self._out.name, "rankmesh")
        if version == "editable":
            library = Path(self.root, "src", "rankmesh", library.name)
        else:
            build_data["force_include"][str(library)] = f"rankmesh/{library.name}"

        def build(package: str, output: Path, *flags: str, cgo: str) -> None:
            arguments = ["go", "build", "-trimpath", "-ldflags=-s -w", *flags, "-o", str(output), package]
            subprocess.run(arguments, cwd=module, env=os.environ | {"CGO_ENABLED": cgo}, check=True)

        build("./python/librankmesh", library, "-buildmode=c-shared", cgo="1")
        build("./cmd/rankmesh", command, cgo="0")
        library.with_suffix(".h").unlink()
        build_data["shared_scripts"][str(command)] = command.name
        # ctypes loads the library, so one wheel serves every Python 3.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._out.cleanup()
