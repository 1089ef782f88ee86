import numpy as np
import pytest
from tiny import tiny_pair

from mapdiff.models.decoding import Stop
from mapdiff.models.pair import NO_TOKEN, Pair, unpadded
from mapdiff.models.turn_end import TurnEnd
from mapdiff.plan.schema import Checkpoints, Generation


@pytest.mark.parametrize(
    ("written", "first_line", "kept", "cut_off"),
    [
        ("a|\n|User|a", True, "a", False),
        ("English|.|\n|\n|Question|a", True, "English.", False),
        ("a|.\n| |a", True, "a.\n", False),
        ("a|\n|<end>", True, "a", False),
        ("\n|a|<end>", True, "\na", False),
        ("\n|User|:", True, "", False),
        ("a| User|<end>", True, "a User", False),
        ("a|\n|a|\n|User|:", False, "a\na", False),
        ("a|\n|User| guide|<end>", False, "a\nUser guide", False),
        ("a|\n|\n|Ass|istant|:", False, "a", False),
        ("a|\n|Ass|ume|<end>", False, "a\nAssume", False),
        ("a|\n|a|a|a|a", False, "a\naaaa", True),
        ("To find it, we need to add.|\n|1.|\n|9|<end>", True, "To find it, we need to add.\n1.\n9", False),
        ("**Steps:**|\n|a|\n|User|:", True, "**Steps:**\na", False),
        ("Let's see.|\n|a|a|a|a", True, "Let's see.\naaaa", True),
    ],
)
def test_an_answer_runs_to_its_point_and_only_the_limit_cuts_it_off(written, first_line, kept, cut_off):
    assert answer_in(written, first_line=first_line) == (kept, cut_off)


@pytest.mark.parametrize(
    ("written", "kept", "cut_off"),
    [
        ("Yes|,| sure|.| It| is", "Yes, sure.", False),
        ("Yes|.| Sure|!| It| is", "Yes. Sure!", False),
        ("It| is| 3|.|5|%", "It is 3.5%", True),
        ("Ask| old| Dr|.| No|<end>", "Ask old Dr. No", False),
        ("Say| “|no|.”| Then| go", "Say “no.”", False),
        ("No| full| stop|\n|at| all", "No full stop", False),
        ("One| two| three:\n|four| five| six", "One two three:\n", False),
        ("It| never| comes| to| an| end", "It never comes to an end", True),
    ],
)
def test_an_answer_can_end_with_the_first_sentence_that_reaches_a_length(written, kept, cut_off):
    assert answer_in(written, sentence_at=3) == (kept, cut_off)


def answer_in(written, **rules):
    """What is kept of the tokens between the bars, and whether a limit of 6 cut it off."""
    texts = ["<end>", *written.split("|")]
    turn = TurnEnd(lambda ids: "".join(texts[at] for at in ids), ["User:", "Assistant:"], **rules)
    stop, answer = Stop(frozenset({0}), turn), []
    for text in texts[1:]:
        if not stop.extends(answer, texts.index(text)):
            break
    length, cut = stop.kept(answer, 6)
    return "".join(texts[token] for token in answer[:length]), cut


@pytest.mark.parametrize(("period", "at_loops", "kept"), [(5, True, 48), (5, False, 100), (100, True, 100)])
def test_an_answer_that_loops_is_cut_off_early_if_asked_and_never_counts_as_ended(period, at_loops, kept):
    stop = Stop(frozenset(), TurnEnd(str, [], at_loops=at_loops))
    answer = []
    while len(answer) < 100 and stop.extends(answer, len(answer) % period):
        pass
    assert stop.kept(answer, 100) == (kept, True)


@pytest.mark.parametrize("plain", [False, True])
def test_generation_ends_at_a_second_line_and_keeps_the_states_of_the_first(tmp_path, monkeypatch, plain):
    tiny_pair(tmp_path)
    settings = Checkpoints(pre={"model": "pre"}, post={"model": "post"}, layer=1, template="plain")
    unlimited = Pair(settings, Generation(max_tokens=12), 0, tmp_path, plain=plain)
    one_line = Pair(settings, Generation(max_tokens=12, stop_at_newline=True), 0, tmp_path, plain=plain)
    prompts = [[1, 40 + n, 50 + n] for n in range(8)]
    whole = unlimited.greedy(unlimited.checkpoints["pre"], prompts)
    answer = next(tokens for tokens in whole.answers if len(tokens) > 4 and len(set(tokens[:4])) == 4)
    row = whole.answers.index(answer)
    texts = ["\n" if token == answer[2] else "a" for token in range(len(one_line.prompter.tokenizer))]
    monkeypatch.setattr(one_line.prompter, "_decode", lambda ids: "".join(texts[at] for at in ids))
    trace = one_line.greedy(one_line.checkpoints["pre"], prompts)
    padded = one_line.tokens(trace)[row]
    assert unpadded(padded) == answer[:2] and padded[-1] == NO_TOKEN
    np.testing.assert_allclose(trace.tokens[row], whole.tokens[row][:2], atol=1e-5)


ALPACA = "Below is a task.\n\n### Instruction\n{prompt}\n\n### Response:\n"
TAGGED = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}<|assistant|>\n"
LABELLED = "{% for m in messages %}## {{ m.role }}: {{ m.content }}\n\n{% endfor %}## assistant:"


@pytest.mark.parametrize(
    ("template", "answer", "rest"),
    [
        (ALPACA, "One.\n\nTwo.", "\n\n### Instruction\nMore"),
        (ALPACA, "One.\n### Instructions\nTwo.", "\n### Response:\nMore"),
        (ALPACA, "See ### Response: above", "\nBelow is a task.\n"),
        ("{prompt}\n### Response:\n{response}\n### End", "One.", "\n### End"),
        ("USER: {prompt} ASSISTANT:", "A SUPERUSER: yes", " USER: More"),
        ("[INST] {prompt} [/INST]", "One.", "[INST] More"),
        ("Put it in <b> tags: {prompt}\n", "<b>One</b>", ""),
        ('"{prompt}"\n', 'One.\n"Two"', ""),
        ("raw", "One.\nUser: Two", ""),
        (TAGGED, "One.\nTwo.", "<|end|>\nMore"),
        (LABELLED, "One.\n## Two", "\n\n## user: More"),
    ],
)
def test_an_answer_ends_where_its_format_ends_a_turn(folder, pair_in, template, answer, rest):
    if "{%" in template:
        (folder / "post" / "chat_template.jinja").write_text(template)
        template = "chat"
    prompter = pair_in(folder, template=template).prompter
    stop = Stop(prompter.stop_tokens(), prompter.turn_end(Generation()))
    written = []
    for token in prompter.tokenizer.encode(answer + rest, add_special_tokens=False):
        if not stop.extends(written, token):
            break
    length, cut_off = stop.kept(written, len(written))
    assert prompter.tokenizer.decode(written[:length]) == answer and cut_off == (not rest)
    assert "More" not in prompter.tokenizer.decode(written)


def test_a_sampled_id_that_the_tokenizer_lacks_is_kept_and_has_no_text(folder, pair_in):
    prompter = pair_in(folder, template="plain").prompter
    turn = prompter.turn_end(Generation(stop_at_newline=True))
    letter, line_break = prompter.tokenizer.encode("x\n", add_special_tokens=False)
    padding = len(prompter.tokenizer) + 5
    assert not turn.stops([letter, line_break], padding)
    assert turn.stops([padding, letter, line_break, padding], letter)
    assert turn.kept([letter, padding], 6) == (2, False) and prompter.text([letter, padding]) == "x"
