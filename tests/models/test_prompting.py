import json

import pytest
import transformers
from tiny import BLOCKS, MERGES, WINDOW, tiny_tokenizer
from tokenizers import processors

from mapdiff.errors import Refusal


def chat(*contents):
    roles = ("user", "assistant")
    return json.dumps([{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)])


def save_template(folder, template):
    (folder / "pre" / "chat_template.jinja").write_text(template)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("chat", "<s>user: A?</s>assistant: B.</s>user: No!</s>assistant:"),
        ("plain", "<s>User: A?\nAssistant: B.\nUser: No!\nAssistant:"),
    ],
)
def test_a_prompt_has_one_bos_and_ends_where_the_answer_begins(saved, pair_in, template, expected):
    prompter = pair_in(saved("llama"), template=template).prompter
    ids = prompter.encode(chat("A?", "B.", "No!"))
    assert prompter.tokenizer.decode(ids) == expected
    assert prompter.check_prompts({"p": chat("A?", "B.", "No!")}, 8) == [len(ids)]


def test_a_tokenizer_that_appends_its_eos_does_not_end_the_plain_prompt_with_it(folder, pair_in):
    expected = pair_in(folder, template="plain").prompter.encode(chat("Is </s> text?"))
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 0)]
    )
    tokenizer.save_pretrained(folder / "pre")
    prompter = pair_in(folder, template="plain").prompter
    assert prompter.tokenizer("a")["input_ids"][-1] == 0
    assert prompter.encode(chat("Is </s> text?")) == expected and 0 not in expected


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day(folder, pair_in):
    save_template(folder, "Today is {{ strftime_now('%d %b %Y') }}. {{ messages[0].content }}")
    prompter = pair_in(folder).prompter
    assert prompter.text(prompter.encode(chat("Hi"))) == "Today is 01 Jan 2025. Hi"


def test_both_checkpoints_stop_at_the_end_tokens_of_either(folder, pair_in):
    transformers.GenerationConfig(eos_token_id=[5, 6]).save_pretrained(folder / "post")
    prompter = pair_in(folder).prompter
    assert prompter.stop_tokens(False) == {0, 5, 6}
    assert prompter.stop_tokens(True) == {0, 5, 6, prompter.tokenizer("\n")["input_ids"][-1]}


def test_a_layer_out_of_range_is_refused(saved, pair_in):
    assert pair_in(saved("gpt2"), layer=BLOCKS - 1).prompter.encode(chat("Hi"))
    with pytest.raises(Refusal, match="Layer 3 is out of range.*between 0 and 2"):
        pair_in(saved("gpt2"), layer=BLOCKS).prompter.encode(chat("Hi"))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_prompt_and_its_answer_must_fit_the_window(saved, pair_in, architecture):
    pair = pair_in(saved(architecture))
    room = WINDOW - 6 - len(pair.prompter.encode(chat("")))
    longest = chat("x" * room)
    assert pair.prompter.check_prompts({"full": longest}, 6) == [WINDOW - 6]
    assert pair.capture(["full"], [pair.prompter.encode(longest)])["tokens_pre"].min() >= 0
    with pytest.raises(Refusal, match="'over' has 251 tokens.*window of 256"):
        pair.prompter.check_prompts({"over": chat("x" * (room + 1))}, 6)


def test_tokenizers_with_other_ids_are_refused(folder, pair_in):
    tiny_tokenizer(MERGES[::-1]).save_pretrained(folder / "post")
    with pytest.raises(Refusal, match="tokenizers of pre and post differ"):
        pair_in(folder).prompter.encode(chat("Hi"))


def test_tokenizers_that_split_a_prompt_differently_are_refused(folder, pair_in):
    path = folder / "post" / "tokenizer.json"
    content = json.loads(path.read_text())
    del content["model"]["merges"][0]
    path.write_text(json.dumps(content))
    with pytest.raises(Refusal, match="split prompt 'b' differently"):
        pair_in(folder).prompter.check_prompts({"a": chat("Hi"), "b": chat("cab")}, 6)


def test_models_of_different_shapes_are_refused(folder, pair_in):
    transformers.AutoConfig.from_pretrained(folder / "post", hidden_size=32).save_pretrained(folder / "post")
    with pytest.raises(Refusal, match="differ in hidden_size: 16 and 32"):
        pair_in(folder).prompter.encode(chat("Hi"))


def test_a_missing_or_rejecting_chat_template_is_refused(folder, pair_in):
    save_template(folder, "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(Refusal, match="rejects prompt 'p': Roles must alternate"):
        pair_in(folder).prompter.check_prompts({"p": chat("Hi")}, 6)
    (folder / "pre" / "chat_template.jinja").unlink()
    with pytest.raises(Refusal, match='no chat template. Set template = "plain"'):
        pair_in(folder).prompter.check_prompts({"p": chat("Hi")}, 6)


def test_a_templates_default_system_message_is_used_unless_the_prompt_has_its_own(folder, pair_in):
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    save_template(folder, "{% if messages[0].role != 'system' %}[system]Default{% endif %}" + turns)
    prompter, own = pair_in(folder).prompter, [{"role": "system", "content": "Own"}, *json.loads(chat("A?"))]
    assert prompter.text(prompter.encode(chat("A?"))) == "[system]Default[user]A?"
    assert prompter.text(prompter.encode(json.dumps(own))) == "[system]Own[user]A?"
