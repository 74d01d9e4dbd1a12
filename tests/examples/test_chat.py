"""Chat templates. Each expected prompt is what transformers 5.27.1 gives."""

import json

import pytest

from examples.chat import as_chat

MESSAGE = "<é> & 'x'"
TOKEN = {"content": "<s>", "lstrip": False}
CASES = {
    "no tools": ("{{ tools is none }} {{ documents is none }}", {}, {}, "True True"),
    "a null token": ("[{{ bos_token }}]", {"bos_token": None}, {}, "[]"),
    "the older map": ("{{ bos_token }}", {"bos_token": "a"}, {"bos_token": TOKEN}, "<s>"),
    "the newer config": (
        "{{ bos_token }}",
        {"bos_token": "a", "added_tokens_decoder": {}},
        {"bos_token": TOKEN},
        "a",
    ),
    "tojson": ("{{ messages[0] | tojson }}", {}, {}, f'{{"role": "user", "content": "{MESSAGE}"}}'),
    "its arguments": (
        "{{ {'b': 1, 'a': 2} | tojson(indent=1, sort_keys=true) }}",
        {},
        {},
        '{\n "a": 2,\n "b": 1\n}',
    ),
    "generation": ("{% generation %}{{ messages[0].role }}{% endgeneration %}!", {}, {}, "user!"),
}


def write(folder, template, settings, older):
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": template})
    )
    (folder / "special_tokens_map.json").write_text(json.dumps(older))
    return folder


@pytest.mark.parametrize("name", CASES)
def test_the_prompt(folder, name):
    assert as_chat(write(folder, *CASES[name][:3]), MESSAGE) == CASES[name][3]


@pytest.mark.parametrize("name", CASES)
def test_the_prompt_where_transformers_is_installed(folder, name):
    load = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained
    tokenizer, turns = load(write(folder, *CASES[name][:3])), [{"role": "user", "content": MESSAGE}]
    assert tokenizer.apply_chat_template(turns, tokenize=False) == CASES[name][3]


def test_a_template_that_objects(folder):
    with pytest.raises(ValueError, match="failed: roles must alternate"):
        as_chat(write(folder, "{{ raise_exception('roles must alternate') }}", {}, {}), "a")
