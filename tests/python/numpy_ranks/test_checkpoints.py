import gc
import weakref

import meshard
import numpy as np
import pytest

WHOLE = np.arange(35.0).reshape(7, 5)


class Run:
    """State of every kind."""

    def __init__(self, context, split):
        mesh = meshard.Mesh(context, {"x": -1})
        self.field = meshard.DistTensor(mesh, WHOLE.shape, "float64", split)
        self.time, self.particles, self.note = np.array(0.0), np.empty((0, 3)), b""
        self.state = meshard.StateDict(context.world)
        self.state.add("model", "field", self.field)
        self.state.add("run", "time", self.time)
        self.state.add_rows("run", "particles", lambda: self.particles, self.resize)
        self.state.add_extra("run", "note", lambda: self.note, self.set_note, per_rank=True)

    def resize(self, rows):
        self.particles = np.empty((rows, 3))

    def set_note(self, note):
        self.note = note

    def advance(self, rank, time):
        self.field.local.numpy()[:] = time * WHOLE[self.field.box.slices]
        self.time[...], self.note = time, b"rank %d" % rank
        self.particles = np.full((rank, 3), float(time))

    def check(self, rank, time):
        np.testing.assert_array_equal(self.field.local.numpy(), time * WHOLE[self.field.box.slices])
        np.testing.assert_array_equal(self.particles, np.full((rank, 3), time), strict=False)
        assert (self.time, self.note, len(self.particles)) == (time, b"rank %d" % rank, rank)


@pytest.mark.parametrize("in_background", [False, True])
def test_loads_with_another_split(context, folder, in_background):
    saved, loaded = Run(context, "x,-"), Run(context, "-,x")
    saved.advance(context.rank, 2)
    if in_background:
        pending = meshard.save_async(saved.state, folder / "a", files={"notes.txt": "é"})
        saved.advance(context.rank, 3)
        del saved
        pending.wait()
    else:
        meshard.save(saved.state, str(folder / "a"), files={"notes.txt": "é"})
    meshard.load(loaded.state, folder / "a")
    loaded.check(context.rank, 2)
    assert (folder / "a" / "notes.txt").read_text(encoding="utf-8") == "é"


def test_a_series_resumes_from_its_newest_step(context, folder):
    run, series = Run(context, "x,-"), meshard.Series(folder, keep=1)
    assert series.resume(run.state) is None
    for step in (1, 2):
        run.advance(context.rank, step)
        series.save_async(run.state, step)
    resumed = Run(context, None)
    assert series.resume(resumed.state) == 2
    resumed.check(context.rank, 2)
    assert not series.path_of(1).exists()


def test_renames_maps_and_narrows(world, folder):
    state, transposed = meshard.StateDict(world), np.zeros((5, 7), "float32")
    state.add("model", "old", WHOLE)
    state.add("model", "other", WHOLE)
    meshard.save(state, folder / "a", narrow={"model": np.float16})
    first = meshard.list_tensors(folder / "a", world)[0]
    assert (first.name, first.shape, first.dtype) == ("old", (7, 5), "float16")

    state = meshard.StateDict(world)
    state.add("model", "new", transposed)
    report = meshard.load(
        state,
        folder / "a",
        strict=False,
        rename=lambda name: name.replace("old", "new"),
        mappings=[meshard.Mapping(["new"], transpose=True)],
    )
    np.testing.assert_array_equal(transposed, WHOLE.T)
    assert (report.missing, report.unexpected) == ([], ["other"])


def test_opens_a_checkpoint_of_the_first_format(world, data):
    folder = data / "checkpoint-v1"
    stored = [t for t in meshard.list_tensors(folder) if t.section == "model"]
    info = next(t for t in stored if t.dtype == "float32" and t.shape)
    state, values = meshard.StateDict(world), np.full(info.shape, np.nan, "float32")
    state.add("model", info.name, values)
    meshard.load(state, folder, filter=lambda name: name == info.name)
    assert np.isfinite(values).all()


def test_an_exception_in_a_callback_reaches_all_ranks(world, folder):
    def get():
        if world.rank == 0:
            raise ValueError("the loader is closed")
        return b""

    state = meshard.StateDict(world)
    state.add_extra("run", "loader", get, print)
    with pytest.raises(meshard.Error, match="ValueError: the loader is closed"):
        meshard.save(state, folder / "a")
    assert not (folder / "a").exists()


def test_an_object_that_owns_its_state_dict_is_freed(context):
    reference = weakref.ref(Run(context, "x,-"))
    gc.collect()
    assert reference() is None


def test_refusals(world, folder, refused):
    state = meshard.StateDict(world)
    with pytest.raises(TypeError, match="'step' is a int, but a load must be able to write"):
        state.add("run", "step", 3)
    state.add("run", "table", np.frombuffer(bytes(8)))
    meshard.save(state, folder / "a")
    with refused("a state's array is read-only"):
        meshard.load(state, folder / "a")
    if world.size > 1:
        state.add("run", "seed", np.array(world.rank))
        with refused("seed", "mismatch"):
            meshard.save(state, folder / "b")
