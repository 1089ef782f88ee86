"""`mapdiff check`: every fault at once, sizes without downloads, and bounds that a real run keeps."""

import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from mock_hub import serving
from saes.examples import random_sae
from saes.test_other_formats import write_study_folder
from studies import bundle_study, edit_plan, mapdiff, refusal, tiny_study
from tiny import tiny_adapter

from mapdiff.cli.costs import Model
from mapdiff.errors import Refusal
from mapdiff.record.run import Run
from mapdiff.runner.preflight import preflight
from mapdiff.runner.study import Study
from mapdiff.runner.workload import judge_calls
from mapdiff.saes.formats import sae_files

PIN, MEGABYTE = "0" * 40, 10**6
# Qwen2.5-7B's published shape, which has 7.61 billion parameters.
SEVEN_B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
SEVEN_B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": False}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "home") as running:
        yield running


@pytest.fixture
def study(tmp_path, server):
    return tiny_study(tmp_path)


def on_hub(server, name, files):
    return {"model": f"org/{name}", "revision": server.add("model", f"org/{name}", files)}


def test_everything_that_is_missing_is_listed_at_once(study, tmp_path, monkeypatch):
    monkeypatch.setenv("MAPDIFF_PUBLIC_DATA", str(tmp_path))
    gone = {name: {"model": f"org/{name}", "revision": PIN} for name in ("pre", "post", "nli", "embedder")}
    edit_plan(
        study,
        data={"prompts": "gone.csv"},
        checkpoints={"pre": gone["pre"], "post": gone["post"], "device": "cuda"},
        instrument={"nli": gone["nli"], "validate_first": True, "sources": ["circa", "evouna"]},
        saes={
            "embedder": gone["embedder"],
            "context": {"repo": "org/sae", "revision": PIN},
            "answer": "nowhere",
        },
    )
    faults = re.findall(r"^ ?\d+\. (.*)", refusal("check", study), re.M)
    wanted = [
        "CUDA",
        "gone.csv",
        "org/sae",
        "nowhere",
        "circa_data",
        "TQ.json",
        *(g["model"] for g in gone.values()),
    ]
    assert [sum(word in fault for fault in faults) for word in wanted] == [1] * len(faults)


def test_sizes_come_without_any_weights_being_downloaded(study, server, tmp_path):
    models = {name: on_hub(server, name, {"": tmp_path / name}) for name in ("pre", "post", "nli")}
    models["post"] = on_hub(
        server, "post", {"model.safetensors": bytes(3 * MEGABYTE), "other.bin": bytes(MEGABYTE)}
    )
    files = sae_files(random_sae())
    files["cfg.json"] += b" " * MEGABYTE
    sae = {"repo": "org/sae", "revision": server.add("dataset", "org/sae", files)}
    edit_plan(
        study,
        checkpoints={"pre": models["pre"], "post": models["post"]},
        instrument={"nli": models["nli"]},
        saes={"embedder": models["nli"], "context": sae},
    )
    printed = mapdiff("check", study)
    assert re.search(r"download +3\.0 MB  org/post@", printed)
    assert re.search(r"download +1\.0 MB  org/sae@\w+\n", printed)
    assert re.search(r"disk +4\.\d MB  for downloads", printed)
    assert not [path for path in server.sent if path.endswith(".safetensors")]
    with pytest.raises(Refusal, match="reads width 5"):  # a run fetches it before any work
        preflight(Study(study))
    again = refusal("check", study)
    assert "reads width 5" in again
    assert re.search(r"org/sae@\w+ \(1\.0 MB is cached\)", again)
    assert re.search(r"disk +3\.\d MB  for downloads", again)


def test_what_the_machine_lacks_fails_a_check_and_a_run_but_not_a_seal(study, tmp_path, monkeypatch):
    edit_plan(study, checkpoints={"device": "cuda"})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert re.search(
        r"1\. This work asks for CUDA.*2\. The disk of elsewhere",
        refusal("check", study, "--out", "elsewhere"),
        re.S,
    )
    assert re.search("Note: .*asks for CUDA.*Sealed the plan", mapdiff("lock", study), re.S)
    assert "asks for CUDA" in refusal("run", study)


def test_without_models_no_cuda_weights_or_judge_are_asked_for(study, tmp_path):
    edit_plan(study, checkpoints={"device": "cuda"})
    shutil.rmtree(tmp_path / "nli")
    (tmp_path / "post/model.safetensors").unlink()
    assert preflight(Study(study), needs_models=False).widths == {"context": 16, "answer": 16}
    with pytest.raises(Refusal, match="3 things need mending"):
        preflight(Study(study))


@pytest.mark.parametrize("stop", [{"stop_at_newline": True}, {"stop_at_sentence": 4}])
def test_a_stop_that_would_fall_within_skipped_reasoning_is_refused(study, stop):
    edit_plan(study, generation=stop)
    assert preflight(Study(study), needs_models=False)
    edit_plan(study, checkpoints={"thinking": "skip"})
    with pytest.raises(Refusal, match=f"generation.{next(iter(stop))} would end an answer within"):
        preflight(Study(study), needs_models=False)


def test_gpu_memory_counts_an_adapters_base_once_and_the_judge(study, tmp_path, monkeypatch):
    tiny_adapter(tmp_path / "pre", tmp_path / "adapter")
    for name in ("pre", "post"):
        transformers.Qwen2Config(**SEVEN_B).save_pretrained(tmp_path / name)
    judge = {"kind": "rubric", "judge": {"model": "../post"}, "dtype": "bfloat16"}
    edit_plan(study, instrument=False)  # so that the next does not keep the first instrument's keys
    (study / "prereg.toml").write_text((study / "prereg.toml").read_text().replace("instrument = false", ""))
    edit_plan(
        study, instrument=judge, checkpoints={"device": "cuda", "dtype": "bfloat16"}, pilot={"prompts": 10}
    )
    monkeypatch.setattr("mapdiff.runtime.cuda.cuda_error", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (40e9, 40e9))
    assert "weights take 45.7 GB, and the GPU has 40.0 GB free" in refusal("check", study)
    edit_plan(study, checkpoints={"post": {"model": "../adapter"}})
    printed = mapdiff("check", study)
    for words in ("30.5 GB of weights", "GPU time  about", "which are assumed", "pilot 20"):
        assert words in printed
    # 28 blocks at 1.5 ms, and two operations for each of 7.61 billion parameters at 200 TFLOPS.
    assert "42 ms a decoding step plus 0.076 ms a token" in printed


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("qwen2", SEVEN_B), ("gpt2", {}), ("gemma2", {}), ("mixtral", {}), ("qwen3_moe", {}), ("phi3", {})],
)
def test_parameters_are_counted_as_in_an_empty_model(kind, sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.device("meta"):
        wanted = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert Model(config, "float32").parameters == pytest.approx(wanted, rel=0.02)


def test_the_bounds_on_judge_calls_hold_for_a_real_run(finished_run):
    run, study = Run(finished_run), Study(finished_run.parent / "study")
    calls, edited = judge_calls(study), run.table("rows/intervention.parquet").query("task == 'pressure'")
    assert calls["answers"] == sum(
        len(run.table(f"judgments/{p}.parquet")) for p in ("development", "heldout")
    )
    is_single = edited.condition.str.startswith("single")
    singles = study.plan.relationships.most * edited.id.nunique()
    assert is_single.sum() <= singles
    assert (~is_single & (edited.condition != "pre")).sum() == calls["edits"] - singles  # pre's is stored


def test_a_bundles_saes_may_be_in_any_format_but_not_swapped(tmp_path):
    study, _ = bundle_study(tmp_path)
    widths, bundle = preflight(Study(study)).widths, tmp_path / "bundle"
    for kind in widths:
        shutil.rmtree(bundle / f"{kind}_sae")
        (bundle / f"{kind}_sae").mkdir()
        write_study_folder(bundle / f"{kind}_sae", widths[kind])
    assert "is for context states, and is given as the answer SAE" in refusal("check", study)
    shutil.rmtree(bundle / "answer_sae")
    (bundle / "answer_sae").mkdir()
    shapes = {"W_enc": (widths["answer"], 3), "W_dec": (3, widths["answer"]), "b_dec": widths["answer"]}
    state = {name: torch.ones(shape) for name, shape in (shapes | {"b_enc": 3, "threshold": 3}).items()}
    torch.save(state, bundle / "answer_sae/ae.pt")
    (bundle / "answer_sae/config.json").write_text('{"trainer": {"dict_class": "JumpReluAutoEncoder"}}')
    assert "is ready" in mapdiff("check", study)
    assert {"answer/ae.pt", "context/sae_weights.safetensors"} <= Study(study).seal.inputs["saes"].keys()


def test_a_volume_takes_both_the_downloads_and_the_run():
    show = "--eval=show: ; @echo $$HF_HUB_CACHE $$HF_XET_CACHE $(RUN)"
    make = ["make", "--silent", "-C", Path(__file__).parents[2], show, "show", "STUDY=a/b/", "VOLUME=/big"]
    printed = subprocess.run(make, capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["/big/huggingface/hub", "/big/huggingface/xet", "/big/runs/b"]
