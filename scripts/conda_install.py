"""Installs packages from conda-forge into a folder: conda_install.py FOLDER PACKAGE...

It stands in for conda itself, which Debian does not package. See `conda_install` in common.sh.
"""

import asyncio
import sys

import rattler


async def install(folder: str, packages: list[str]) -> None:
    host = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=host)
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2:]))
