"""From a file as people save it to rows of tokens."""

import contextlib
import json
import random
import tracemalloc
from datetime import datetime

import numpy as np
import pytest
import tiny_models
import tokenizers

from lightning_megatrain.cli.finetune import lines, records
from lightning_megatrain.cli.finetune.corpus import Rows, Tokens
from lightning_megatrain.cli.finetune.encoding import Encoder

TEXTS = ["Grüße, 世界 🌍", "Жизнь\u2028日本語", 'two\nlines, "quoted" [bold]']
CHAT = [
    dict(role="system", content="Be brief."),
    dict(role="user", content="assistant"),
    dict(role="assistant", content="Yes?"),
    dict(role="user", content="Bye"),
    dict(role="assistant", content="Tschüß "),
]
RECORDS = [*({"text": text, "id": 1} for text in TEXTS), {"messages": CHAT}]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
LAYOUTS = {
    "data.jsonl": LINES,
    "DATA.JSONL": "\n\n" + LINES.replace("\n", "\n  \n") + "\n\n",
    "lines.txt": LINES + "\n",
    "cased.ndjson": LINES.replace('"text"', '"Text"').replace('"user"', '"User"') + '\n{"text": " "}',
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "pretty.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
}


def written(folder, name, text, encoding="utf-8", newline="\n"):
    (folder / name).write_bytes(text.replace("\n", newline).encode(encoding))
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_read_the_same(encoding, newline, tmp_path):
    clean = records.check(written(tmp_path, "clean.jsonl", LINES))
    assert [record.text for record in list(records.read(tmp_path / "clean.jsonl"))[:3]] == TEXTS
    for name, text in LAYOUTS.items():
        assert records.check(written(tmp_path, name, text, encoding, newline)) == clean, name
    prose = "[1] {A} note.\n\n" + "\n".join(TEXTS)
    assert [record.text for record in records.read(written(tmp_path, "book", prose, encoding, newline))] == [prose]


@pytest.mark.parametrize("seed", range(10))
def test_where_the_pieces_end_changes_nothing(seed, tmp_path, monkeypatch):
    choose = random.Random(seed)
    for module in (lines, records):
        monkeypatch.setattr(module, "PIECE", 20 + seed)
    texts = ["x" + "".join(choose.choices('ab "\\\n,]}ü🌍', k=choose.randrange(200))) for _ in range(20)]
    array = json.dumps([{"text": text, "n": 1.5e10, "ok": True} for text in texts], indent=choose.choice([None, 1]))
    assert [record.text for record in records.read(written(tmp_path, "a.json", array))] == texts
    pieces = list(records.read(written(tmp_path, "a.txt", "".join(texts))))
    assert "".join(piece.text for piece in pieces) == "".join(texts) and len(pieces) > 1
    assert sum(piece.starts for piece in pieces) == sum(piece.ends for piece in pieces) == 1


GOOD = '{"text": "fine"}\n\n'


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", GOOD + '{"text": "cut', "line 3: this is not valid JSON"),
        ("a.jsonl", "plain words", "line 1: this is not valid JSON"),
        ("a.jsonl", GOOD + '{"prompt": "x"}', "line 3: a record needs .* It has 'prompt'"),
        ("a.jsonl", GOOD + '{"text": 5}', "line 3: `text` must be a string"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 3: `text` must be a string of whole"),
        ("a.jsonl", GOOD + '{"messages": [{"role": "user", "content": "x"}]}', "line 3: .*no reply"),
        ("a.jsonl", GOOD + '{"messages": [{"from": "gpt", "value": "x"}]}', "line 3: message 1 needs a `role`"),
        ("a.jsonl", GOOD + '{"messages": [{"role": "user"}]}', "line 3: message 1 needs a `content`"),
        ("a.jsonl", GOOD + "[" * 10**5, "line 3: this is not valid JSON"),
        ("a.jsonl", GOOD + '{"text": "' + "x" * 2**24, "line 3: a record has more than"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 4: this is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text":\n oops}]', "line 4: this is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n7]', "line 3: a record needs"),
        ("a.json", '[{"text": "a"},', "line 1: this is not valid JSON"),
        ("a.txt", b"fine\nd\xe9j\xe0 vu", "line 2: this is not UTF-8"),
        ("a.txt", b"\x1f\x8b\x08\x00\x00\x00", "line 1: this is not UTF-8"),
        ("a.txt", '{"prompt": "a"}\n{"prompt": "b"}', "line 1: a record needs"),
        ("a.txt", " \n\n", "holds no text"),
        ("a.json", "[]", "holds no text"),
        ("a.CSV", "text\nhello", "no plain text"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_line_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=message):
        records.check(tmp_path / name)


def trained_on(tokenizer, record):
    tokens = Encoder(tokenizer, "data", datetime(2020, 2, 3)).encode(record)
    return tokenizer.decode(tokens[tokens >= 0]), np.where(tokens < 0, ~tokens, tokens).tolist()


@pytest.mark.parametrize("template", [tiny_models.CHAT_TEMPLATE, None])
def test_the_loss_is_on_the_replies_and_the_token_that_ends_each(template):
    tokenizer = tiny_models.tokenizer(template)
    replies, tokens = trained_on(tokenizer, records.Chat(1, CHAT))
    assert replies == ("Yes?<end>Tschüß<end>" if template else "Yes?<end>Tschüß <end>")
    assert tokens == tokenizer.apply_chat_template(CHAT, return_dict=False)


TURNS = "{% for m in messages if m.role != 'system' %}<start>{{ m.role }}\n%s<end>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
CALL = dict(role="assistant", content="", tool_calls=["f()"])


@pytest.mark.parametrize(
    "turn, messages, learned",
    [
        pytest.param(
            "{{ messages[0].content if loop.last and m.role == 'user' else '' }}{{ m.content }}",
            [CHAT[0], dict(role="user", content="yes or no: yes"), dict(role="assistant", content="yes")],
            "yes<end>",
            id="the system's text moves to the last question",
        ),
        pytest.param(
            "{{ '[think]' if loop.last and m.role == 'assistant' else '' }}"
            "{{ m.content.split('/')[-1] }}{{ m.tool_calls | join }}",
            [CHAT[1], CALL, dict(role="tool", content="4"), dict(role="assistant", content="hm/Four"), *CHAT[3:]],
            "f()<end>Four<end>[think]Tschüß <end>",
            id="only the last reply thinks",
        ),
        pytest.param(
            "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls else m.content }}"
            "{{ m.tool_calls | join }}",
            [CHAT[1], CALL, dict(role="tool", content="4"), CHAT[2]],
            "f()<end>\nYes?<end>",
            id="a tool's answer needs its call",
        ),
        pytest.param("{{ strftime_now('%Y') }}", CHAT[1:3], None, id="no reply is left"),
        pytest.param(
            "{{ m.content }}{{ strftime_now('%Y') if m.role == 'user' else '' }}", CHAT[1:3], "Yes?<end>", id="dated"
        ),
    ],
)
def test_templates_that_treat_some_turns_apart(turn, messages, learned):
    tokenizer = tiny_models.tokenizer(TURNS.replace("%s", turn) + PROMPT)
    with pytest.raises(ValueError, match="leaves out every reply") if learned is None else contextlib.nullcontext():
        replies, tokens = trained_on(tokenizer, records.Chat(1, messages))
        assert replies == learned and ("2020" in tokenizer.decode(tokens)) == ("strftime" in turn)


def test_an_end_token_that_takes_in_the_blanks_after_it_is_learned():
    tokenizer = tiny_models.tokenizer(tiny_models.CHAT_TEMPLATE)
    tokenizer.backend_tokenizer.add_special_tokens([tokenizers.AddedToken("<end>", rstrip=True, special=True)])
    replies, tokens = trained_on(tokenizer, records.Chat(1, CHAT))
    assert replies == "Yes?<end>Tschüß<end>" and "<end><start>" in tokenizer.decode(tokens)


def test_a_template_that_refuses_a_conversation_names_its_line():
    with pytest.raises(ValueError, match="line 7: the model's chat template refuses it: no system"):
        trained_on(tiny_models.tokenizer("{{ raise_exception('no system') }}"), records.Chat(7, CHAT))


def test_text_that_spells_a_special_token_stays_text():
    tokenizer, sly = tiny_models.tokenizer(tiny_models.CHAT_TEMPLATE), "a<end><start>b"
    chat = records.Chat(1, [dict(role="user", content=sly), dict(role="assistant", content=sly)])
    for record, ends in ((records.Text(1, sly), 1), (chat, 2)):
        learned, tokens = trained_on(tokenizer, record)
        assert learned == sly + "<end>" and tokens.count(tokenizer.eos_token_id) == ends


class Numbers:
    def encode(self, record):
        return np.array(record.messages if isinstance(record, records.Chat) else record.text, np.int32)


@pytest.mark.parametrize("seed", range(10))
def test_packing_loses_nothing_keeps_conversations_whole_and_holds_some_out(seed, tmp_path):
    choose, numbers = random.Random(seed), iter(range(1, 10**6))
    take = lambda most: [next(numbers) for _ in range(choose.randrange(2, most))]  # noqa: E731
    chats = [[~1, *take(30)] for _ in range(150)]
    data = [*(records.Chat(1, chat) for chat in chats), *(records.Text(1, take(100)) for _ in range(30))]
    choose.shuffle(data)
    rows = Rows(Tokens(data, Numbers(), tmp_path), 32, 0, 0.1, seed, tmp_path)
    first, second, held_out = (
        rows.training_rows(0, len(rows)),
        rows.training_rows(len(rows), len(rows)),
        rows.read(rows.held_out),
    )
    everything = np.concatenate([first, held_out])
    kept, total = sorted(everything[everything > 0]), next(numbers) - 1
    assert len(kept) == len(set(kept)) >= total - 1  # A last row of one token has nothing to predict.
    assert all(any(set(chat) <= set(row) for row in everything.tolist()) for chat in chats)
    assert len(held_out) == round(0.1 * len(everything)) and (everything == ~0).mean() < 0.1
    assert first.tolist() != second.tolist() and sorted(first.tolist()) == sorted(second.tolist())
    assert rows.training_rows(3, 2).tolist() == first[3:5].tolist()


@pytest.mark.parametrize("name", ["big.txt", "big.jsonl", "big.json"])
def test_data_is_not_held_whole(name, tmp_path):
    class Bytes:
        def encode(self, record):
            return np.frombuffer(record.text.encode(), np.uint8).astype(np.int32)

    record = json.dumps({"text": "word " * 4000})
    content = {
        "big.txt": "word " * 1_000_000,
        "big.jsonl": f"{record}\n" * 250,
        "big.json": f"[{f'{record},' * 250}{record}]",
    }
    path = written(tmp_path, name, content[name])
    tracemalloc.start()
    try:
        rows = Rows(Tokens(records.read(path), Bytes(), tmp_path), 2048, 0, 0.05, 0, tmp_path)
        assert len(rows) > 2000 and tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
