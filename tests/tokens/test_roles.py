"""Whose each character of a rendered conversation is, under templates of every habit."""

import itertools
import json

import pytest

from activation_client.core.layout import ROLES
from activation_server.sources.conversations import Conversation
from activation_server.tokens.chat_template import ChatTemplate
from tests.tokens.conversations import TOKENIZER, calling, talk

EACH = "{%% for m in %s %%}<{{ m.role }}>\n{{ %s }}\n{%% endfor %%}"
PADDED = talk("\nuser ", " é 漢\n", system="be\nkind")
THINKING = talk("q", '<think>\nso\n</think>\n\n"It is" 42.')


def labelled(jinja, messages):
    """The runs of characters that are not the template's, and whether it left anything out."""
    template, conversation = ChatTemplate(TOKENIZER, jinja), Conversation(messages)
    text, roles, is_whole, *_ = template.label(conversation, template.render(conversation))
    runs = itertools.groupby(zip(roles, text, strict=True), lambda pair: ROLES[pair[0]])
    return [(role, "".join(each for _, each in run)) for role, run in runs if role != "template"], not is_whole


@pytest.mark.parametrize(
    ("template", "messages", "expected", "is_shortened"),
    [
        (EACH % ("messages", "m.content"), PADDED, ["be\nkind", "\nuser ", " é 漢\n"], False),
        (EACH % ("messages", "m.content | trim"), PADDED, ["be\nkind", "user", "é 漢"], False),
        (EACH % ("messages[1:] + messages[:1]", "m.content"), talk("a", "a", system="a"), "aaa", False),
        ("<system>user a\n" + EACH % ("messages", "m.content"), talk("a", "user"), ["a", "user"], False),
        (EACH % ("messages", "m.content | tojson"), talk('a "b"\nc'), ['a \\"b\\"\\nc'], False),
        (EACH % ("messages", "m.content | tojson(ensure_ascii=true)"), talk("é"), ["\\u00e9"], False),
        (EACH % ("messages", "m.content | upper"), talk("aß"), ["ASS"], False),
        (EACH % ("messages", "m.content ~ ('!' if 'z' in m.content)"), talk("z", "y"), "zy", False),
        (EACH % ("messages", "m.content ~ (' yes' if m.content == 'z')"), talk("z", "y"), "zy", False),
        (EACH % ("messages", "m.content | length ~ ':' ~ m.content"), talk("a b", "c"), ["a b", "c"], False),
        (EACH % ("messages", "m.content if m.content in 'ab' else raise_exception('')"), talk("a"), "a", False),
        (EACH % ("messages", "m.content.split('</think>')[-1].lstrip()"), THINKING, ["q", '"It is" 42.'], True),
        (
            EACH % ("messages", "m.content.replace('</think>', '</think>')"),
            THINKING,
            ["q", THINKING[1]["content"]],
            False,
        ),
        (EACH % ("messages", "m.content.split(', ')[0]"), talk("one two, three"), ["one two"], True),
        (EACH % ("messages", "m.content"), talk("a !~80417~1~ b !~80417~77~ c", "d"), None, False),
        (EACH % ("messages", "m.content"), [*talk("q"), calling(("f", {"a": 1}))], "q", True),
        (EACH % ("messages if m.role != 'system'", "m.content"), talk("q", system="s"), "q", True),
    ],
)
def test_a_messages_text_is_found_under_any_template(template, messages, expected, is_shortened):
    roles = [each["role"] for each in messages if each["role"] != "system" or "!= 'system'" not in template]
    roles = roles[1:] + roles[:1] if "[1:]" in template else roles
    expected = expected or [each["content"] for each in messages]
    assert labelled(template, messages) == (list(zip(roles, expected, strict=False)), is_shortened)


def with_calls(call):
    """A template that writes each call so, and repeats the function's name in the header of the tool's turn."""
    return (
        "{% set ns = namespace(name='') %}{% for m in messages %}<turn {{ m.role }}"
        "{% if m.role == 'tool' %} from {{ ns.name }}{% endif %}>{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}{% set ns.name = f.name %}"
        f"<call>{call}</call>{{% endfor %}}</turn>{{% endfor %}}"
    )


TAGS = "{{ f.name }}{% for k, v in f.arguments.items() %}<arg {{ k }}>{{ v }}</arg>{% endfor %}"
SORTED = "{{ f.name }}({% for k, v in f.arguments | dictsort %}{{ k }}={{ v | tojson }};{% endfor %})"
TYPED = (
    "{{ f.name }}{% for k, v in f.arguments.items() %} {{ k }}:{{ 'flag' if v is boolean else 'other' }}={{ v }}"
    "{% endfor %}"
)
NAME_LAST = "{% for k, v in f.arguments.items() %}{{ k }}={{ v }} {% endfor %}to {{ f.name }}"
NESTED = {"a": 'x {"y"\n', "b": {"c": [1, None], "d": [True]}}


@pytest.mark.parametrize(
    ("call", "arguments", "expected"),
    [
        (TAGS, {"port": "Oban", "days": 7}, "tides<arg port>Oban</arg><arg days>7"),
        (TAGS, {"days": 1}, "tides<arg days>1"),
        (TAGS, {"on": False, "at": -1.25}, "tides<arg on>False</arg><arg at>-1.25"),
        (TAGS, {"tags": []}, "tides<arg tags>[]"),
        (TAGS, {"note": ""}, "tides<arg note>"),
        (TAGS, {}, "tides"),
        (TAGS, '{"days": 7}', "tides<arg days>7"),
        (SORTED, {"day_count": True, "day": "Mon"}, 'tides(day="Mon";day_count=true;)'),
        (TYPED, {"a": True, "b": 7}, "tides a:flag=True b:other=7"),
        (NAME_LAST, {"days": 7}, "days=7 to tides"),
        ("{{ f | tojson }}", NESTED, f'tides", "arguments": {json.dumps(NESTED)}'),
        ("{{ f | tojson }}", {}, 'tides", "arguments": {}'),
        ("{{ f.name }} {{ f.arguments }}", NESTED, f"tides {NESTED}"),
        ("{{ f.name }} {{ f.arguments | tojson(indent=2) }}", NESTED, f"tides {json.dumps(NESTED, indent=2)}"),
        ("{{ f.name + ' ' + f.arguments }}", '{"days":7}', 'tides {"days":7}'),
        ("{{ f.name + ' ' + f.arguments }}", {"days": 7}, 'tides {"days": 7}'),
    ],
)
def test_a_call_is_the_assistants_from_its_name_to_the_end_of_its_arguments(call, arguments, expected):
    messages = [*talk("Go."), calling(*[("tides", arguments)] * 2), {"role": "tool", "content": "{}"}, *talk("Hm")]

    runs = [("user", "Go."), *[("assistant", expected)] * 2, ("tool", "{}"), ("user", "Hm")]
    assert labelled(with_calls(call), messages) == (runs, False)
