import json
from dataclasses import replace

import pytest
import transformers
from tiny import BLOCKS, CHAT_TEMPLATE, MERGES, WINDOW, tiny_adapter, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, processors

from mapdiff.errors import Refusal, naming_options


def chat(*contents):
    roles = ("user", "assistant")
    return json.dumps([{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)])


def save_template(folder, template):
    (folder / "post" / "chat_template.jinja").write_text(template)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("chat", "<s>user: A?</s>assistant: B.</s>user: No!</s>assistant:"),
        ("plain", "<s>User: A?\nAssistant: B.\nUser: No!\nAssistant:"),
        ("raw", "<s>A? B.\nNo!"),
        ("Q: {prompt}\nA:", "<s>Q: A?\nA: B.\nQ: No!\nA:"),
        ("<s>Q: {question}\nA: {answer}</s>", "<s>Q: A?\nA: B.</s>\n<s>Q: No!\nA:"),
        ('{"q": {prompt}}\n', '<s>{"q": A?}\nB.\n{"q": No!}\n'),
    ],
)
def test_a_prompt_has_one_bos_and_ends_where_the_answer_begins(saved, pair_in, template, expected):
    prompter = pair_in(saved("llama"), template=template).prompter
    ids = prompter.encode(chat("A?", "B.", "No!"))
    assert prompter.tokenizer.decode(ids) == prompter.shown(chat("A?", "B.", "No!")) == expected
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
    with pytest.raises(Refusal, match='pre has no chat template. Set template = "plain"'):
        _ = pair_in(folder, template="pre_chat").prompter
    (folder / "post" / "chat_template.jinja").unlink()
    with pytest.raises(Refusal, match="Neither.*Give --template plain"), naming_options():
        _ = pair_in(folder, template="chat").prompter
    assert pair_in(folder).prompter.template == "plain"


def test_a_templates_default_system_message_is_used_unless_the_prompt_has_its_own(folder, pair_in):
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    save_template(folder, "{% if messages[0].role != 'system' %}[system]Default{% endif %}" + turns)
    prompter, own = pair_in(folder).prompter, [{"role": "system", "content": "Own"}, *json.loads(chat("A?"))]
    assert prompter.text(prompter.encode(chat("A?"))) == "[system]Default[user]A?"
    assert prompter.text(prompter.encode(json.dumps(own))) == "[system]Own[user]A?"


@pytest.mark.parametrize("saved_as", ["tokenizer", "chat_template.jinja", "tokenizer_config.json"])
def test_the_default_format_is_posts_template_and_else_pres(folder, pair_in, saved_as):
    tiny_adapter(folder / "pre", folder / "adapter")
    assert pair_in(folder, post="adapter").prompter.format_name == "pre’s chat template"
    template = "Q {{ messages[0].content }} A"
    if saved_as == "tokenizer":
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder / "adapter")
    else:
        content = json.dumps({"chat_template": template}) if saved_as.endswith("json") else template
        (folder / "adapter" / saved_as).write_text(content)
    assert pair_in(folder, post="adapter").prompter.shown(chat("Hi")) == "Q Hi A"
    assert (
        pair_in(folder, post="adapter", template="pre_chat").prompter.shown(chat("Hi")).endswith("assistant:")
    )


def test_full_weights_without_a_tokenizer_take_pres(folder, pair_in):
    expected = pair_in(folder).prompter.encode(chat("Hi"))
    for path in [*folder.glob("post/tokenizer*"), folder / "post" / "chat_template.jinja"]:
        path.unlink()
    assert pair_in(folder).prompter.encode(chat("Hi")) == expected


def test_posts_template_is_written_with_its_own_tokens_and_its_closing_tag_ends_an_answer(folder, pair_in):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|end|>"])
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ eos_token }}", "<|end|>\n")
    tokenizer.save_pretrained(folder / "post")
    closing = len(tokenizer) - 1
    pair = replace(pair_in(folder), probes=(chat("Hi"),))
    assert closing in pair.prompter.encode(chat("Hi")) and pair.prompter.stop_tokens() == {0, closing}
    with pytest.raises(Refusal, match=r"token '<\|end\|>', for which post has no embedding"):
        _ = pair.checkpoints


@pytest.mark.parametrize(
    ("template", "alone", "with_a_rows"),
    [
        ("chat", "<s>system: S</s>user: A?</s>assistant:", "system: S\n\nOwn</s>"),
        ("plain", "<s>System: S\nUser: A?\nAssistant:", "System: S\n\nOwn\n"),
        ("raw", "<s>S\n\nA?", "S\n\nOwn\n\nA?"),
        ("[{system}] {prompt}:", "<s>[S] A?:", "[S\n\nOwn] A?"),
    ],
)
def test_the_system_prompt_reaches_the_models_in_every_format(saved, pair_in, template, alone, with_a_rows):
    prompter = pair_in(saved("llama"), template=template, system="S").prompter
    own, same = ([{"role": "system", "content": text}, *json.loads(chat("A?"))] for text in ("Own", "S"))
    assert prompter.shown(chat("A?")) == prompter.shown(json.dumps(same)) == alone
    assert with_a_rows in prompter.shown(json.dumps(own))


@pytest.mark.parametrize(
    ("turns", "lost"),
    [("messages if m.role != 'system'", "the system prompt"), ("messages[-1:]", "the system")],
)
def test_a_template_that_silently_drops_a_turn_is_refused(folder, pair_in, turns, lost):
    save_template(folder, CHAT_TEMPLATE.replace("in messages", f"in {turns}"))
    assert pair_in(folder).prompter.check_prompts({"p": chat("Hi")}, 6)
    with pytest.raises(Refusal, match=f"leaves out {lost}.*'p'.*another --template"), naming_options():
        pair_in(folder, system="Be brief.").prompter.check_prompts({"p": chat("Hi")}, 6)


def byte_fallback_tokenizer():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("tokenizer", [tiny_tokenizer, byte_fallback_tokenizer])
def test_a_character_that_the_limit_cuts_is_not_text(saved, pair_in, tokenizer):
    prompter = pair_in(saved("llama")).prompter
    vars(prompter)["widest_tokenizer"] = tokenizer()
    text = "xሰላ😀"
    tokens = prompter.widest_tokenizer.encode(text, add_special_tokens=False)
    for length in range(len(tokens) + 1):
        assert prompter.text(tokens[:length]) == text.encode()[:length].decode(errors="ignore")
