"""Opens exports with VTK's XDMF reader, and compares their values. Takes the meshard command."""

import json
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal, assert_equal
from vtkmodules.util import numpy_support
from vtkmodules.vtkCommonCore import vtkVersion
from vtkmodules.vtkIOXdmf2 import vtkXdmfReader

DATA = Path(__file__).parents[1] / "data"
KINDS = {"f": "F", "i": "I", "u": "U", "c": "C"}

to_numpy: Any = numpy_support.vtk_to_numpy  # VTK gives it no types.


def export(path: Path, *flags: str) -> Any:
    output = path.parent / "view.xmf2"
    command = [sys.argv[1], "export", str(path), "-o", str(output), *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    reader = vtkXdmfReader()
    reader.SetFileName(str(output))
    reader.UpdateInformation()
    return reader


def grids_of(reader: Any, time: float = 0) -> list[Any]:
    reader.UpdateTimeStep(time)
    data = reader.GetOutputDataObject(0)
    if data.IsA("vtkDataSet"):
        return [data]
    return [data.GetBlock(block) for block in range(data.GetNumberOfBlocks())]


def values_of(grid: Any, name: str) -> Any:
    return to_numpy(grid.GetPointData().GetArray(name))


def positions_of(grid: Any) -> Any:
    return to_numpy(grid.GetPoints().GetData())


def write_safetensors(path: Path, arrays: dict[str, Any], gap: int = 0) -> Path:
    """The arrays follow a tensor of `gap` bytes, which takes no room on the disk."""
    header = {"gap": {"dtype": "F8_E5M2", "shape": [gap], "data_offsets": [0, gap]}}
    end = gap
    for name, array in arrays.items():
        dtype = f"{KINDS[array.dtype.kind]}{8 * array.itemsize}"
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(gap, 1)
        file.writelines(array.tobytes() for array in arrays.values())
    return path


def check_one_step(series: Path) -> None:
    flags = ["--vector", "wind", "--origin", "-1,2,3.1", "--spacing", "0.1,0.2,0.3"]
    cube, plane = grids_of(export(series / "step-10", *flags))
    assert_equal(cube.GetDimensions(), (4, 3, 2))
    assert_equal((cube.GetOrigin(), cube.GetSpacing()), ((-1, 2, 3.1), (0.1, 0.2, 0.3)))
    assert_array_equal(values_of(cube, "u"), 1000 + np.arange(24))
    assert_array_equal(values_of(cube, "wind"), 1000.25 + np.arange(72).reshape(24, 3))
    assert_equal(plane.GetDimensions(), (5, 7, 1))
    assert_array_equal(values_of(plane, "plane"), 1000 + np.arange(35))


def check_series(series: Path) -> None:
    reader = export(series, "--points", "state", "--columns", "1:4", "--time", "time")
    times = reader.GetOutputInformation(0).Get(reader.GetExecutive().TIME_STEPS())
    assert_equal(times, (1.25, 2.5, 3.75))
    for step, count in (30, 7), (20, 0), (10, 5):
        cube, _, *points = grids_of(reader, step / 8)
        assert_array_equal(values_of(cube, "u"), 100 * step + np.arange(24))
        assert_equal(len(points), min(count, 1))
        rows = 100 * step + 0.5 + np.arange(6 * count).reshape(count, 6)
        for grid in points:
            assert_array_equal(positions_of(grid), rows[:, 1:4])
            assert_array_equal(values_of(grid, "state_5"), rows[:, 5])
            assert_array_equal(values_of(grid, "id"), 100 * step + np.arange(count))

    reader = export(series, "--only", "wind", "--components", "wind")
    for step in 10, 30:
        (grid,) = grids_of(reader, step)
        assert_array_equal(values_of(grid, "wind_1"), 100 * step + 36.25 + np.arange(36))

    reader = export(series, "--only", "id", "--points", "state")
    for step, count in (10, 5), (20, 0), (30, 7):
        assert_equal(sum(grid.GetNumberOfPoints() for grid in grids_of(reader, step)), count)


def check_dtypes_beyond_4_gib(folder: Path) -> None:
    arrays = {
        name: np.array([np.iinfo(name).min, 7, np.iinfo(name).max], name)
        for name in ("i1", "u1", "i2", "u2", "i4", "u4", "i8")
    }
    arrays['<"ρ" & v>'] = np.array([0.1, -2, 1e300])  # noqa: RUF001
    waves = np.array([1 + 2j, 3 - 4j, 5j], "c8")
    path = write_safetensors(folder / "large.safetensors", arrays | {"waves": waves}, gap=5 << 30)
    (line,) = grids_of(export(path))
    for name, array in arrays.items():
        assert_array_equal(values_of(line, name), array, name)
    assert_array_equal(values_of(line, "waves"), [[1, 2, 0], [3, -4, 0], [0, 5, 0]])


def check_points(folder: Path) -> None:
    x, y, z = table = np.arange(12).reshape(3, 4) / 7
    arrays = {"x": x, "y": y, "z": z, "xy": table[:2].T, "v": -table.T}
    path = write_safetensors(folder / "points.safetensors", arrays)
    flat = np.stack([x, y, 0 * z], axis=1)
    for names, expected in ("x,y,z", table.T), ("x,y", flat), ("xy", flat):
        (points,) = grids_of(export(path, "--points", names))
        assert_array_equal(positions_of(points), expected, names)
        assert_array_equal(values_of(points, "v"), -table.T, names)


def check_npy(folder: Path) -> None:
    (cube,) = grids_of(export(Path(shutil.copy(DATA / "npy/big_endian.npy", folder))))
    assert_array_equal(values_of(cube, "big_endian"), np.arange(60))


def main() -> None:
    with tempfile.TemporaryDirectory(suffix=" R&D é") as name:
        folder = Path(name)
        series = shutil.copytree(DATA / "series", folder / "run")
        check_one_step(series)
        check_series(series)
        check_dtypes_beyond_4_gib(folder)
        check_points(folder)
        check_npy(folder)
    print(f"VTK {vtkVersion.GetVTKVersion()} read all exports with the right values.")


if __name__ == "__main__":
    main()
