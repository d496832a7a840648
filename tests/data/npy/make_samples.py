"""Writes the .npy files of this folder with NumPy itself. npy_test.cpp expects their values."""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent


def write(name, array, version=None):
    with (FOLDER / f"{name}.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version)


cube = np.arange(60).reshape(3, 4, 5)
write("version1", cube.astype("<f8"), (1, 0))
write("version2", cube.astype("<f4"), (2, 0))
write("version3", cube.astype("<f2"), (3, 0))
write("fortran", np.asfortranarray(cube.astype("<f8")))
write("big_endian", cube.astype(">f4"))
write("fortran_big_endian", np.asfortranarray(cube.astype(">f8")))
write("complex", np.array([1 + 2j, -3 + 0.5j], ">c16"))
write("scalar", np.array(-1234567890123, ">i8"))
write("flags", np.array([True, False, True]))
write("empty", np.zeros((0, 3)))
write("structured", np.zeros(2, [("x", "<f8"), ("id", "<i4")]))
write("text", np.array(["ab"]))
