from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import networks
from fw_plugins import LoadedModel, load_data
from models import linear_problem

CLEAN = "mass,width,kind\n1.5,-20,cat\n0.25,1300.5,dog\n3,7,cat\n"
SAVED = {
    "clean": CLEAN,
    "byte-order mark, CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "title": "Pets, by kind of owner,,\n\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "spaces, empty column": CLEAN.replace(",", " , ").replace("\n", ",\n"),
    "row numbers": ',mass,width,Kind\n0,"1,5",-20,cat\n1,"0,25","1300,5",dog\n2,3,7,cat',
}


def written(folder, text, encoding="utf-8"):
    (folder / "table.csv").write_bytes(text.encode(encoding))
    return folder / "table.csv"


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(tmp_path, form):
    data = load_data(written(tmp_path, SAVED[form]), label="kind")
    assert [(x.tolist(), y) for x, y in data] == [([1.5, -20], 0), ([0.25, 1300.5], 1), ([3, 7], 0)]
    assert data.class_names == {0: "cat", 1: "dog"}
    assert data.scale("range").by_name == {"mass": 2.75, "width": 1320.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("kind", "kinds"), "Did you mean kinds"),
        ("", "no samples"),
        (CLEAN.replace("0.25", ""), "'mass' has '' in line 3"),
        (CLEAN.replace("-20", "n/a"), "'width' has 'n/a' in line 2"),
        (CLEAN.replace("dog", ""), "label is missing in line 3"),
        (CLEAN.replace("1300.5", "1,300"), "Line 3 .* has 4 cells"),
        (CLEAN.replace("1300.5", '"1,300"'), "'1,300', in line 3 .* thousands"),
        ("mass;kind\n1.300;cat\n7;dog\n", "'1.300', in line 2 .* thousands"),
        (CLEAN.replace("width", "mass"), "two columns named 'mass'"),
        (CLEAN.replace("dog", "bär"), "not UTF-8"),
    ],
)
def test_an_unclear_file_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load_data(written(tmp_path, text, "cp1252"), label="kind")


@pytest.mark.parametrize(("suffix", "scale"), [("csv", "range"), ("parquet", None)])
def test_eps_in_the_features_units_or_ranges(command, suffix, scale):
    model, x, y = linear_problem(shape=(4,), count=20)
    x = (x - 0.5) * torch.tensor([100, 10, 40, 5]) + 0.5
    y = model(x).argmax(1)
    torch.save(model.state_dict(), "weights.pt")
    Path("net.py").write_text(
        "from torch.nn import *\ndef build(): return Sequential(Flatten(), Linear(4, 2))"
    )
    table = pd.DataFrame(x.numpy(), columns=list("abcd")).assign(id="p1", sick=y.numpy() == 1)
    getattr(table, f"to_{suffix}")(f"table.{suffix}")
    eps, units = (0.1, x.amax(0) - x.amin(0)) if scale else (2, 1)
    flags = ["--model", "net.py:build", "--weights", "weights.pt", "--data", f"table.{suffix}"]
    flags += ["--label", "sick", "--ignore", "id", "--eps", eps, "--effort", "quick"]
    code, printed, error = command("evaluate", *flags, *(["--scale", scale] if scale else []))
    assert code == 0, error
    reach = eps * (model[1].weight.diff(dim=0) * units).abs().sum()
    exact = float((model(x).diff().abs() > reach).float().mean())
    assert 0 < exact < 1
    assert [line.split()[3] for line in printed.splitlines() if "robust at" in line] == [
        f"{exact:.2%}"
    ]


@pytest.mark.parametrize("name", ["photos/{}.png", "{}.png", "{}", r"photos\{}.png"])
def test_a_list_of_image_files(tmp_path, name):
    pixels = np.random.default_rng(0).integers(256, size=(3, 4, 4, 3), dtype=np.uint8)
    (tmp_path / "photos").mkdir()
    for number, one in enumerate(pixels):
        Image.fromarray(one).save(tmp_path / "photos" / f"00{number}.png")
    rows = [f"{name.format(f'00{number}')};{label}" for number, label in ((2, 1), (0, 2), (1, 1))]
    path = written(tmp_path, "\n".join(["file;label", *rows]))
    images = tmp_path / "photos" if name == "{}" else None
    x, y = zip(*load_data(path, networks.colours(), images=images), strict=True)
    assert torch.equal(torch.stack(x), torch.tensor(pixels[[2, 0, 1]]).permute(0, 3, 1, 2) / 255)
    assert y == (1, 2, 1)
    (tmp_path / "photos" / "001.png").unlink()
    with pytest.raises(ValueError, match=r"line 4 .* is nowhere"):
        load_data(path, images=images)


@pytest.mark.parametrize("ending", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip"])
def test_a_compressed_file(tmp_path, ending):
    path = tmp_path / f"table.{ending}"
    pd.DataFrame({"a": [1.5, 2], "label": [1, 0]}).to_csv(path, sep=";")
    assert [(x.item(), y) for x, y in load_data(path)] == [(1.5, 1), (2, 0)]
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(ValueError, match="cannot be read"):
        load_data(path)


@pytest.mark.parametrize(
    "files",
    [
        {"part-0.parquet": [0], "part-1.parquet": [1, 2]},
        {"year=2020/part-0.parquet": [0], "year=2021/part-0.parquet": [1, 2]},
        {"train.parquet": [3], "test.parquet": [0, 1, 2]},
        {"train/0000.parquet": [3], "test/0000.parquet": [0], "test/0001.parquet": [1, 2]},
        {"split=train/a.parquet": [3], "split=test/a.parquet": [0, 1, 2]},
    ],
)
def test_a_folder_of_parquet_files(tmp_path, files):
    table = pd.DataFrame({"a": [0.5, 1.5, 2.5, 3.5], "label": [1, 0, 1, 0]})
    for name, rows in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        table.iloc[rows].to_parquet(tmp_path / name, index=False)
    (tmp_path / "_SUCCESS").touch()
    assert [(x[0].item(), y) for x, y in load_data(tmp_path)] == [(0.5, 1), (1.5, 0), (2.5, 1)]


def test_a_coordinate_is_not_the_label(tmp_path):
    path = written(tmp_path, "x,y,z,activity\n1,0,3,1\n4,1,6,0\n")
    with pytest.raises(ValueError, match=r"'y' .* coordinate.*--label"):
        load_data(path)
    assert load_data(path, label="activity").labels == [1, 0]
    assert load_data(written(tmp_path, "x1,x2,y\n1,2,0\n3,4,1\n")).labels == [0, 1]


def test_a_column_of_splits_keeps_the_training_rows_out(tmp_path):
    path = written(tmp_path, "a,split,label\n1,train,0\n2,test,1\n3,train,1\n")
    assert [x.item() for x, _ in load_data(path)] == [2]
    assert [x.item() for x, _ in load_data(path, split="train")] == [1, 3]


def test_a_missing_label_names_the_last_column_of_a_wide_table(tmp_path):
    names = [*(f"measurement_{number}" for number in range(99)), "risk"]
    pd.DataFrame(np.eye(100), columns=names).to_csv(tmp_path / "wide.csv", index=False)
    with pytest.raises(ValueError, match=r"measurement_21, 77 more, risk\."):
        load_data(tmp_path / "wide.csv")


@pytest.mark.parametrize("form", ["${}", "{} €", "{}%", "1\N{NO-BREAK SPACE}{}", "1'{}"])
def test_formatted_amounts_are_not_taken_for_categories(tmp_path, form):
    amounts = [form.format(number) for number in (100, 250, 300)]
    table = pd.DataFrame({"amount": amounts, "label": [0, 1, 0]})
    table.to_csv(tmp_path / "loans.csv", index=False)
    with pytest.raises(ValueError, match=r"'amount' has .* in line 2 .* like 1234\.5"):
        load_data(tmp_path / "loans.csv")
    table.assign(rate=["5%", "7%", "5%"]).to_csv(tmp_path / "loans.csv")
    model = LoadedModel(torch.nn.Linear(2, 2), columns=["rate_5%", "rate_7%"])
    data = load_data(tmp_path / "loans.csv", model, ignore=["amount"])
    assert [row.tolist() for row, _ in data] == [[1, 0], [0, 1], [1, 0]]
