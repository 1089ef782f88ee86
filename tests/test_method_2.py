"""The whole of method 2, on tiny models and on a simulated bundle."""

import json

import numpy as np
import pandas as pd
import pytest
import transformers
from studies import claims, copy_of, edit_plan, exploratory, finish, mapdiff, refusal, unfinished_copy_of
from worlds import world

from mapdiff.models.pair import Pair
from mapdiff.store.run import Run
from validation.method2.re_encoded import permute_states


def gates(run):
    return {gate["id"]: gate["passed"] for gate in json.loads((run / "claims.json").read_text())["gates"]}


def like(run, folder, post=None, **tables):
    mapdiff("init", folder / "study", "--like", run.parent / "study", "--post", post or run.parent / "post")
    edit_plan(folder / "study", **tables)
    return folder / "study", folder / "run"


def test_the_run_has_the_contracts_names_and_verifies(swapped_run):
    run = Run(swapped_run)
    assert list(run.ledger.stages())[1:4] == ["capture", "judge", "swap"]
    for part, split in {"development": "discovery", "heldout": "heldout"}.items():
        answers = pd.read_parquet(swapped_run / f"answers/swapped-{part}.parquet")
        ids = run.table("plan/prompts.jsonl").set_index("split").id[split]
        wanted = {(id_, *both) for id_ in ids for both in (("pre", "post"), ("post", "pre"))}
        assert set(zip(answers.id, answers.reader, answers.writer, strict=True)) == wanted
    pairs = pd.read_csv(swapped_run / "tables/relationships.csv")
    assert {"context_name", "answer_name", "writer_low", "reader_high"} <= set(
        pairs
    ) and pairs.writer.notna().any()
    assert {"account", "direct", "account_without_maps", "prompt_ngrams"} <= set(
        run.table("tables/state_baselines.csv").predictor
    )
    assert claims(swapped_run)["restore"]["n"] > 0 and len(claims(swapped_run)) == 6
    assert "under method 2" in mapdiff("verify", swapped_run)


def test_reader_and_writer_add_up_to_the_change(swapped_run):
    run = Run(swapped_run)
    effects = run.table("tables/swap_behavior.csv").set_index("effect").value
    assert effects["reader"] + effects["writer"] == pytest.approx(effects["total"])
    assert run.table("tables/swap_states.csv").share.sum() == pytest.approx(1)


def test_each_edit_stands_beside_its_ceilings_and_the_exact_checks_hold(swapped_run):
    run = Run(swapped_run)
    assert run.table("tables/reversal.csv").groupby("claim").edit.agg(list).to_dict() == {
        "intervention": ["undo", "fixed_text_change", "true_change", "pre_writer"],
        "restore": ["restore", "whole_context", "pre_reader"],
    }
    for name in ("ordinary_tasks", "restore_tasks"):
        assert set(run.table(f"tables/{name}.csv").query("margin == 0").status) == {"pass"}


def test_restore_adds_pres_codes_less_posts_with_controls_of_the_same_norm(
    swapped_run, tmp_path, monkeypatch
):
    from mapdiff.saes.formats import load_sae

    (study, run), seen, edited = unfinished_copy_of(swapped_run, tmp_path), [], Pair.edited
    monkeypatch.setattr(Pair, "edited", lambda *given: seen.append(given[2::2]) or edited(*given))
    (run / "rows/restore.parquet").unlink()
    mapdiff("run", study, "--out", run)
    (ids, (_, _, real, *controls, whole)), stored = seen[0], Run(run)
    rows = pd.Index(stored.table("plan/prompts.jsonl").query("split == 'heldout'").id).get_indexer(ids)
    pre, post = (stored.arrays("states/heldout.safetensors")[f"context_{c}"][rows] for c in ("pre", "post"))
    sae, features = (
        load_sae(run / "saes/context"),
        stored.table("frozen/restore.csv").query("control == 0").context_feature,
    )
    wanted = (sae.encode(pre) - sae.encode(post))[:, features].toarray() @ sae.decoder[features]
    np.testing.assert_allclose(real.vectors, wanted, atol=1e-4)
    np.testing.assert_allclose(whole.vectors, pre - post, atol=1e-5)
    assert not real.onward and not whole.onward and len(controls) == 2
    for control in controls:
        assert not np.allclose(control.vectors, wanted, atol=1e-2)
        np.testing.assert_allclose(*(np.linalg.norm(v, axis=1) for v in (control.vectors, wanted)), atol=1e-4)


def test_a_re_encoded_model_fails_the_hybrid_gate_and_gets_method_1s_test(swapped_run, tmp_path):
    """Post computes the same function as pre, with its residual stream permuted."""
    model = transformers.AutoModelForCausalLM.from_pretrained(swapped_run.parent / "pre")
    permute_states(model)
    model.save_pretrained(tmp_path / "post")
    transformers.AutoTokenizer.from_pretrained(swapped_run.parent / "pre").save_pretrained(tmp_path / "post")
    margins = {"loss_margin": 0.5, "degenerate_margin": 0.05, "variance_margin": 0.15}
    run = Run(
        finish(*like(swapped_run, tmp_path, tmp_path / "post", swap=margins, intervention={"arms": []}))
    )
    assert run.table("answers/heldout.parquet").groupby("id").tokens.nunique().max() == 1
    assert gates(swapped_run)["hybrid_validity"] and not gates(run.folder)["hybrid_validity"]
    assert (
        run.json("frozen/test.json")["slope"] == "adjusted"
        and run.table("answers/swapped-heldout.parquet").empty
    )
    assert run.table("tables/relationships.csv").writer.isna().all() and "verifies" in mapdiff(
        "verify", run.folder
    )


def test_a_site_that_cannot_move_behavior_fails_its_gate(swapped_run, tmp_path):
    """Only the head differs, so no state at the block does, and there is nothing there to undo."""
    model = transformers.AutoModelForCausalLM.from_pretrained(swapped_run.parent / "pre")
    model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)
    model.save_pretrained(tmp_path / "post")
    transformers.AutoTokenizer.from_pretrained(swapped_run.parent / "pre").save_pretrained(tmp_path / "post")
    run = finish(
        *like(swapped_run, tmp_path, tmp_path / "post", intervention={"arms": ["undo"], "doses": []})
    )
    assert not gates(run)["undo_sensitivity"] and "undo_sensitivity" in claims(run)["intervention"]["reason"]
    assert (
        claims(run)["intervention"]["verdict"] == "gate_failed"
        and claims(run)["restore"]["verdict"] == "not_run"
    )
    assert Run(run).table("tables/swap_states.csv").set_index("term").share["writer"] == pytest.approx(
        1, abs=1e-3
    )


def test_garbage_in_heldout_prompts_changes_nothing_before_the_freeze(swapped_run, tmp_path):
    copy_of(swapped_run, tmp_path)
    prompts = pd.read_json(tmp_path / "prompts.jsonl", lines=True, dtype=str)
    rows = prompts.split == "heldout"
    prompts.loc[rows, "prompt"] = [f"garbage {'x' * number}" for number in range(rows.sum())]
    prompts.to_json(tmp_path / "prompts.jsonl", orient="records", lines=True)
    study, run = like(tmp_path / "run", tmp_path / "other")
    mapdiff("lock", study)
    mapdiff("run", study, "--out", run, "--until", "freeze")
    made = {
        name: hash_
        for name, hash_ in Run(run).ledger.files().items()
        if not name.startswith(("plan", "seals"))
    }
    assert "tables/names.csv" in made and made.items() <= Run(swapped_run).ledger.files().items()


def test_an_interrupted_swap_resumes_to_the_same_answers(swapped_run, tmp_path, monkeypatch):
    study, run = like(swapped_run, tmp_path, checkpoints={"batch_size": 32})
    calls, swapped = [], Pair._swapped

    def failing(*given):
        calls.append(1)
        if len(calls) == 2:
            raise OSError("the device is gone")
        return swapped(*given)

    monkeypatch.setattr(Pair, "_swapped", failing)
    mapdiff("lock", study)
    with pytest.raises(OSError):
        mapdiff("run", study, "--out", run, "--until", "swap")
    mapdiff("run", study, "--out", run, "--until", "swap")
    again, first = (Run(own).table("answers/swapped-development.parquet") for own in (run, swapped_run))
    assert len(calls) == 3 + 1 and again.tokens.equals(first.tokens)


def test_a_reproduction_reuses_the_account_and_the_sealed_test(swapped_run, tmp_path):
    study, first = copy_of(swapped_run, tmp_path)
    assert "6 of 6 verdicts" in mapdiff("run", study, "--out", tmp_path / "again", "--reuse", first)
    assert not exploratory(tmp_path / "again")


def test_a_bundle_gets_the_account_and_keeps_the_adjusted_test(account_run):
    run, planted = Run(account_run), set(world(0, planted=2).planted)
    replicated, account = (
        run.table("tables/relationships.csv").query("replicated"),
        run.table("tables/account.csv"),
    )
    assert set(zip(replicated.context_feature, replicated.answer_feature, strict=True)) == planted
    assert planted <= set(zip(account.context_feature, account.answer_feature, strict=True))
    verdicts = {name: claim["verdict"] for name, claim in claims(account_run).items()}
    assert verdicts["relationships_replicate"] == verdicts["predicts_behavior"] == "supported"
    assert verdicts["intervention"] == verdicts["restore"] == "not_run" and len(gates(account_run)) == 3
    assert replicated.writer.isna().all() and run.table("tables/shared_map_control.csv").replicated.sum() == 0


@pytest.mark.parametrize(
    ("change", "lost"), [({"claims": {"restore": 0.01}}, {"restore"}), ({"names": {"terms": 2}}, set())]
)
def test_an_amendment_touches_only_its_own_claims(account_run, tmp_path, change, lost):
    study, run = unfinished_copy_of(account_run, tmp_path)
    edit_plan(study, **change)
    mapdiff("amend", study, "--reason", "second thoughts")
    assert exploratory(finish(study, run)) == lost


def test_a_sealed_study_keeps_its_method_and_method_1_has_none_of_these_keys(bundle_run, tmp_path):
    study, _ = copy_of(bundle_run, tmp_path)
    edit_plan(study, method=2)
    assert "keeps its method" in refusal("amend", study, "--reason", "newer")
    edit_plan(study, method=1, swap={"enabled": True})
    assert "needs method = 2" in refusal("check", study)
