import pytest

from atoll import InputError
from atoll.coral.utils.dataset import read_label_file
from atoll.labels import parse_labels


@pytest.mark.parametrize(
    "text",
    [
        "cat\nsea lion\nélan\n",
        "\ufeffcat\r\nsea lion \r\nélan\r\n\r\n",
        'cat\n"sea lion"\nélan',
        '"0","cat"\n1;"sea lion"\n2,élan',
        "cat\rsea lion\rélan",
        "0 cat\n1  sea lion\n2\télan",
        "\ufeff2:élan\r\n\r\n0: cat\r\n1,sea lion",
    ],
)
def test_spellings_of_one_file(text):
    assert parse_labels(text.encode(), "f") == {0: "cat", 1: "sea lion", 2: "élan"}


@pytest.mark.parametrize("names", [["7 up", "cola", "tea"], ["1", "2", "3"], ["a", "", "b"]])
def test_plain_names_keep_their_digits_and_places(names):
    assert parse_labels("\n".join(names).encode(), "f") == dict(enumerate(names))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "no labels"),
        ("a\nb".encode("utf-16"), "not UTF-8"),
        (b"0 a\n0 b", "line 2: class 0 is named twice"),
        (b"0 a\n1 b\nc", "line 3: 'c' has no number"),
    ],
)
def test_faulty_files(data, message):
    with pytest.raises(InputError, match=message):
        parse_labels(data, "f")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("map.csv", 'index,mid,display_name\n0,/m/1,no\n1,/m/2,"Child speech, kid"\n2,/m/3,7 up\n'),
        ("f", 'Classes;;\n\nLabel;ID;Count\nno;0;9\n"Child speech, kid";1;9\n7 up;2;9\n;;\n'),
        ("f", 'sep=,\n0,no,\n1,"Child speech, kid",\n2,7 up,\n,,'),
        ("f", 'id,name\n0,no\n1,"Child speech,\nkid"\n2,7 up'),
        ("f", "0\tno\t255\n1\tChild speech, kid\t3\n2\t7 up\t1"),
        ("f", '0E+00,no\n1.00E+00,"Child speech, kid"\n2e+00,7\xa0up'),
        ("f", '["no", "Child speech, kid", "7\xa0up"]'),
        ("f", "0,no\n1,Child speech, kid\n2,7 up"),
        ("f", "Nr;Bezeichnung\n0;no\n1;Child speech, kid\n2;7 up"),
        ("f", 'no,0\n7 up,2\n"Child speech, kid",1'),
        ("f", ',name\n0,no\n1,"Child speech, kid"\n2,7 up'),
        ("one.csv", 'name\nno\n"Child speech, kid"\n7 up'),
        ("data.yaml", "path: ../sets\nnc: 3\nnames:\n  0: no  # A word.\n  1: Child speech, kid\n  2: 7 up"),
        ("f", "train: images\nnames: [no, 'Child speech, kid', 7 up]"),
        ("config.json", '{"size": 2, "id2label": {"1": "Child speech, kid", "0": "no", "2": "7 up"}}'),
        ("f", '["no", "Child speech, kid", "7 up"]'),
        ("f", '{"no": 0, "Child speech, kid": 1, "7 up": 2}'),
        ("f", '{"0": ["n1", "no"], "1": ["n2", "Child speech, kid"], "2": ["n3", "7 up"]}'),
        ("f", "{0: 'no',\n 1: 'Child speech, kid',\n 2: '7 up'}"),
    ],
)
def test_tables_and_structured_files(name, text):
    assert parse_labels(text.encode(), name) == {0: "no", 1: "Child speech, kid", 2: "7 up"}


@pytest.mark.parametrize("names", [["tench, Tinca tinca", "stingray"], ["label", "value"], ["[PAD]", "a;b"]])
def test_a_list_is_not_taken_for_something_else(names):
    assert parse_labels("\n".join(names).encode(), "labels.txt") == dict(enumerate(names))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("f", "0,/m/1,cat\n1,/m/2,dog", "line 1: cannot tell which of"),
        ("f", "id,name\n0,cat\n1,dog, hound", "line 3: there are more cells"),
        ("f.json", '{"size": [1, 2], "kind": "vit"}', "no list of names"),
        ("f.csv", "id,name\n", "holds no labels"),
        ("f.csv", "n/a,cat\n1,dog\n2,eel", "line 1: 'n/a,cat' has no number"),
        ("f.json", '["a", ', "not valid JSON"),
        ("f.yaml", "names: [a, b", "not valid YAML"),
        ("f.yaml", "train: images", "no list of names"),
    ],
)
def test_what_is_unclear_is_named(name, text, message):
    with pytest.raises(InputError, match=message):
        parse_labels(text.encode(), name)


@pytest.mark.parametrize(
    ("text", "labels"), [("", {}), ("0 a\n0 b", {0: "b"}), ("0 a\n5: b\nc d", {0: "a", 5: "b", 2: "c d"})]
)
def test_the_pycoral_drop_in_refuses_no_text(tmp_path, text, labels):
    (path := tmp_path / "labels.txt").write_text(text)
    assert read_label_file(path) == labels
