import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from mapdiff.data import bundle, limits
from mapdiff.data.bundle import REPLAYS, REQUIRED, STATES, check_states, prompts_file, read_states
from mapdiff.errors import Refusal

IDS = ["a", "b", "c", "d", "e"]


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(bundle, "CHUNK_VALUES", 8)


def write(folder, dtype="float32", names=REQUIRED, **changes):
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(size=(5, 3 if "context" in name else 4)).astype(dtype) for name in names}
    tensors = {name: value for name, value in (tensors | changes).items() if value is not None}
    save_file(tensors, folder / STATES, metadata={"layer": "3"})
    return tensors


def write_raw(folder, dtype, shape, data):
    header = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": [n * len(data), (n + 1) * len(data)]}
        for n, name in enumerate(REQUIRED)
    }
    text = json.dumps(header).encode()
    (folder / STATES).write_bytes(len(text).to_bytes(8, "little") + text + data * len(REQUIRED))


def spoilt(value, dtype="float32"):
    tensor = np.ones((5, 4), dtype)
    tensor[3, 1] = value
    return tensor


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("rows", [[4, 0, 3, 0], [1, 2, 3, 4, 4, -1], [True, False, False, True, True], []])
def test_chosen_rows_come_back_as_float32(tmp_path, dtype, rows):
    tensors = write(tmp_path, dtype, REQUIRED + REPLAYS)
    assert check_states(tmp_path, IDS) == {name: tensor.shape for name, tensor in tensors.items()}
    states = read_states(tmp_path, np.array(rows))
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(states[name], tensor[rows].astype(np.float32), strict=True)


def test_bfloat16_is_widened_exactly(tmp_path):
    write_raw(tmp_path, "BF16", [2, 2], np.array([0x3F80, 0xC049, 0x7F80, 0], "<u2").tobytes())
    assert read_states(tmp_path, np.array([0]))["answer_post"].tolist() == [[1.0, -3.140625]]
    with pytest.raises(Refusal, match=r"id 'b' \(index 1\)"):
        check_states(tmp_path, ["a", "b"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer_post": None}, "no tensor answer_post"),
        ({"answer_post": None, "anwser_post": spoilt(0)}, "Did you mean 'answer_post'"),
        ({"answer_pre_on_post_txt": spoilt(0)}, "Did you mean 'answer_pre_on_post_text'"),
        ({REPLAYS[0]: spoilt(0)}, f"lacks {REPLAYS[1]}"),
        ({"answer_post": spoilt(0)[:4]}, "answer_post has 4 rows, and there are 5 prompts"),
        ({"context_post": spoilt(0)}, "context_post has the width 4, and context_pre has 3"),
        ({"answer_pre": np.ones((5, 2, 4))}, r"shape \[5, 2, 4\]"),
        ({"answer_pre": np.ones((5, 0))}, r"shape \[5, 0\]"),
        ({"answer_pre": spoilt(0, "int32")}, "type I32"),
        ({"answer_pre": spoilt(np.nan)}, r"answer_pre is NaN.*id 'd' \(index 3\)"),
        ({"answer_post": spoilt(-np.inf, "float16")}, "answer_post is NaN.*id 'd'"),
        ({"answer_post": spoilt(1e300, "float64")}, "too large for float32 at id 'd'"),
        ({"context_pre": np.ones((5, limits.STATE_WIDTH + 1), "float16")}, "16,385 columns is over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors_are_refused(tmp_path, changes, message):
    write(tmp_path, **changes)
    with pytest.raises(Refusal, match=f"{STATES}.*{message}"):
        check_states(tmp_path, IDS)


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_file_is_refused(tmp_path, kept):
    write(tmp_path)
    (tmp_path / STATES).write_bytes((tmp_path / STATES).read_bytes()[:kept])
    with pytest.raises(Refusal, match="cut short"):
        check_states(tmp_path, IDS)


@pytest.mark.parametrize("name", ["states.pt", STATES])
def test_a_pickle_is_refused_with_the_remedy(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps({"context_pre": np.ones((5, 3))}))
    with pytest.raises(Refusal, match=f"{name}.*save_file"):
        check_states(tmp_path, IDS)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_states_must_fit_in_memory_as_float32(tmp_path, monkeypatch, dtype):
    tensors = write(tmp_path, dtype, REQUIRED + REPLAYS)
    memory = SimpleNamespace(total=4 * sum(tensor.size for tensor in tensors.values()))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert list(check_states(tmp_path, IDS)) == list(tensors)
    memory.total -= 1
    with pytest.raises(Refusal, match="as float32"):
        check_states(tmp_path, IDS)
    assert list(check_states(tmp_path, IDS, unused=1)) == list(tensors)


def test_states_beyond_memory_are_refused_from_the_header_with_both_sizes(tmp_path, monkeypatch):
    rows, width = 100_000, 4_096
    size = 2 * rows * width
    header = {
        name: {"dtype": "BF16", "shape": [rows, width], "data_offsets": [n * size, (n + 1) * size]}
        for n, name in enumerate(REQUIRED)
    }
    text = json.dumps(header).encode()
    with (tmp_path / STATES).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + len(REQUIRED) * size)  # a sparse file, which takes no disk
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=4 * 10**9))
    # There are too few ids, so any check of the rows would give another refusal.
    with pytest.raises(Refusal, match=r"take 6\.6 GB as float32.* allows 4\.0 GB of memory\. Use a sample"):
        check_states(tmp_path, IDS)


def test_a_bundle_has_exactly_one_prompts_file(tmp_path):
    with pytest.raises(Refusal, match="not a folder"):
        prompts_file(tmp_path / "gone")
    with pytest.raises(Refusal, match="has no prompts"):
        prompts_file(tmp_path)
    (tmp_path / "prompts.xlsx").touch()
    (tmp_path / "Prompts.CSV").touch()
    assert prompts_file(tmp_path).name == "Prompts.CSV"
    (tmp_path / "prompts.jsonl").touch()
    with pytest.raises(Refusal, match="Prompts.CSV and prompts.jsonl. Keep only one"):
        prompts_file(tmp_path)


def test_reading_a_bundle_does_not_import_torch(tmp_path):
    write(tmp_path)
    code = (
        "import sys, pathlib; from mapdiff.data import bundle, judgments, prompts;"
        "bundle.check_states(pathlib.Path(), 'abcde'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "False"
