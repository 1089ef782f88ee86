import numpy as np
import pytest
from tiny import tiny_pair

from mapdiff.models.checkpoint import Stop
from mapdiff.models.pair import CUT, Pair, unpadded
from mapdiff.models.turn_end import TurnEnd
from mapdiff.plan.schema import Checkpoints, Generation

TEXTS = ["<end>", "a", " ", "\n", ".\n", "User", " User"]


@pytest.mark.parametrize(
    ("written", "first_line", "kept", "cut_off"),
    [
        ("a|\n|User|a", True, "a", False),
        ("a|\n|\n|a|a", True, "a", True),
        ("a|.\n|a", True, "a.\n", True),
        ("a|\n|<end>", True, "a", False),
        ("\n|a|<end>", True, "\na", False),
        ("\n|User", True, "", False),
        ("a| User|<end>", True, "a User", False),
        ("a|\n|a|\n|User", False, "a\na", False),
        ("a|\n|a|a|a|a", False, "a\naaaa", True),
    ],
)
def test_an_answer_is_cut_off_only_if_the_model_had_more_to_say(written, first_line, kept, cut_off):
    stop, answer = Stop(frozenset({0}), TurnEnd.of(TEXTS, plain=True, first_line=first_line)), []
    assert all(stop.extends(answer, TEXTS.index(text)) for text in written.split("|")) == (len(answer) == 6)
    length, cut = stop.kept(answer, 6)
    assert ("".join(TEXTS[token] for token in answer[:length]), cut) == (kept, cut_off)


@pytest.mark.parametrize("plain", [False, True])
def test_generation_marks_a_second_line_and_keeps_the_states_of_the_first(tmp_path, monkeypatch, plain):
    tiny_pair(tmp_path)
    settings = Checkpoints(pre={"model": "pre"}, post={"model": "post"}, layer=1, template="plain")
    old, new = (
        Pair(
            settings,
            Generation(max_tokens=12, stop_at_newline=line),
            0,
            tmp_path,
            plain=plain,
            whole_turns=line,
        )
        for line in (False, True)
    )
    prompts = [[1, 40 + n, 50 + n] for n in range(8)]
    whole = old.greedy(old.checkpoints["pre"], prompts)
    answer = next(own for own in whole.answers if len(own) > 4 and len(set(own[:4])) == 4)
    texts = ["\n" if token == answer[2] else "a" for token in range(len(new.prompter.tokenizer))]
    monkeypatch.setitem(vars(new.prompter), "token_texts", texts)
    trace, row = new.greedy(new.checkpoints["pre"], prompts), whole.answers.index(answer)
    assert unpadded(padded := new.tokens(trace)[row]) == answer[:2] and padded[-1] == CUT
    np.testing.assert_allclose(trace.tokens[row], whole.tokens[row][:2], atol=1e-5)
