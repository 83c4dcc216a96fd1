import csv

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from rag_circuits.core.errors import InputError
from rag_circuits.core.findings import CAUSES
from rag_circuits.report.detection import confusion
from rag_circuits.report.notebook import save_table
from rag_circuits.report.structure import radar, structure_table
from rag_circuits.report.style import CORRECT, WRONG, save_figure
from rag_circuits.stats.bootstrap import Estimate
from rag_circuits.tracing.structure import SIX, Metric


def synthetic(dataset="synthetic", n=120, effect=1.5, by_length=0.0):
    rng = np.random.default_rng(0)
    length = rng.normal(size=n)
    correct = rng.normal(size=n) + length > 0.5
    made = {m.name: m.direction * (effect * correct + by_length * length) + rng.normal(size=n) for m in SIX}
    sizes = {"answer_tokens": np.exp(3 + length / 2).round(), "prompt_tokens": rng.integers(500, 700, n)}
    names = {"model": "org/invented", "dataset": dataset, "id": range(n), "group": np.arange(n) // 2}
    return pd.DataFrame(names | sizes | made | {"correct": pd.array(correct, "boolean")})


def words(artist):
    return " ".join(" ".join(text.get_text() for text in artist.findobj(Text)).split())


def line(axes, name):
    [found] = [line for line in axes.lines if line.get_label() == name]
    return found


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_the_table_tells_an_effect_from_length():
    rows = pd.concat([synthetic("effect"), synthetic("length", effect=0, by_length=2)])
    effect, length = structure_table(rows, [SIX[0]]).itertuples()
    assert min(effect.auroc.low, effect.auroc_adjusted.low, length.auroc.low) > 0.5
    assert length.auroc_adjusted.low < 0.5 < length.auroc_adjusted.high
    assert length.rho_length.low > 0.7
    assert effect.correct.value == pytest.approx(synthetic().query("correct")["dag_l"].mean())
    assert effect.wrong.value == pytest.approx(synthetic().query("~correct")["dag_l"].mean())


def test_unlabelled_rows_and_missing_values_are_counted():
    rows = synthetic()
    rows.loc[:6, "correct"], rows.loc[10:11, "dag_l"] = pd.NA, np.nan
    found = structure_table(rows, ["dag_l"]).iloc[0]
    assert (found.n_correct + found.n_wrong, found.n_unlabelled) == (113, 7)
    assert (found.auroc.n, found.auroc.missing) == (111, 2)
    shown = words(radar(rows))
    assert f"org/invented {found.n_correct} correct, {found.n_wrong} wrong, 7 unlabelled" in shown
    assert "DAG-L ▲ higher 2 missing" in shown
    assert "MaxPR ▼ lower" in shown


def test_models_are_never_pooled_and_a_users_metric_joins():
    rows = pd.concat([synthetic(), synthetic().assign(model="other")]).assign(mine=lambda r: -r["dag_l"])
    table = structure_table(rows, [Metric("mine", "Mine", -1)])
    assert table[["model", "metric", "claimed"]].values.tolist() == [
        ["org/invented", "Mine", "lower"],
        ["other", "Mine", "lower"],
    ]
    assert all(area.n == 120 and area.high < 0.5 for area in table["auroc"])


@pytest.mark.parametrize(("adjusted", "column"), [(False, "auroc"), (True, "auroc_adjusted")])
def test_the_radar_draws_the_tables_numbers_on_a_fixed_scale(adjusted, column):
    [axes] = radar(synthetic(), adjusted=adjusted).axes
    areas = np.array([(a.value, a.low, a.high) for a in structure_table(synthetic())[column]])
    assert axes.get_ylim() == (25, 75)
    assert line(axes, "correct").get_ydata()[:-1] == pytest.approx(25 + 50 * areas[:, 0])
    assert line(axes, "wrong").get_ydata()[:-1] == pytest.approx(75 - 50 * areas[:, 0])
    assert np.array(axes.collections[0].get_segments())[..., 1] == pytest.approx(25 + 50 * areas[:, 1:])
    assert [line(axes, name).get_color() for name in ("correct", "wrong")] == [CORRECT, WRONG]


def test_there_is_a_panel_for_each_dataset_and_no_state_is_left():
    before = mpl.rcParams["axes.grid"], plt.get_fignums()
    figure = radar(pd.concat([synthetic(name, n=40) for name in ["a", "b", "c", "d $\\x$"]]), SIX[:3])
    assert [axes.get_title()[0] for axes in figure.axes] == list("abcd")
    assert (mpl.rcParams["axes.grid"], plt.get_fignums()) == before


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (pd.DataFrame(), "too few rows (0; 5 needed)"),
        (synthetic(n=1), "too few rows (1; 5 needed)"),
        (synthetic().assign(correct=None), "too few rows (0; 5 needed)"),
        (synthetic().assign(correct=False), "every row is in one class"),
    ],
)
def test_too_few_rows_give_the_reason(rows, reason, tmp_path):
    table = structure_table(rows)
    assert [str(cell) for cell in table["auroc"]] == [f"not estimable: {reason}"] * 6
    assert f"not estimable: {reason}" in words(radar(rows))
    assert all(reason in path.read_text() for path in save_table(table, tmp_path, "t"))


def test_one_constant_metric_leaves_a_gap_in_the_radar():
    [axes] = radar(synthetic().assign(dag_l=33)).axes
    assert "DAG-L: every value is 33" in words(axes)
    assert np.isnan(line(axes, "correct").get_ydata()[:-1]).tolist() == [True] + [False] * 5


@pytest.mark.parametrize("draw", [structure_table, radar])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (synthetic().drop(columns=["group", "max_pr"]), "lack these columns: group, max_pr"),
        (pd.concat([synthetic(), synthetic()]), "several rows for one model"),
        (synthetic().assign(correct="yes"), "true, false or missing"),
    ],
)
def test_unusable_rows_are_refused(draw, rows, message):
    with pytest.raises(InputError, match=message):
        draw(rows)


def test_a_radar_needs_three_axes():
    with pytest.raises(InputError, match="at least 3 metrics"):
        radar(synthetic(), SIX[:2])


def test_a_figure_is_saved_with_the_same_bytes_each_time(tmp_path, monkeypatch):
    saved = []
    for day in (1, 2):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", str(day * 86_400))
        paths = save_figure(radar(synthetic(), SIX[:3]), tmp_path, "figure.1")
        saved.append([path.read_bytes() for path in paths])
    assert paths == [tmp_path / "figures" / "figure.1.png", tmp_path / "figures" / "figure.1.pdf"]
    assert [content[:4] for content in saved[0]] == [b"\x89PNG", b"%PDF"]
    assert saved[0] == saved[1]


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "+44 20", "-3", "@home", "\t=2", "a,\r=b", "河"]
    frame = pd.DataFrame({"=text": texts, "number": -1.5, "mixed": [-2, "-2", None, pd.NA, np.nan, True, 0]})
    head, *body = read_csv(save_table(frame, tmp_path, "t")[0])
    assert head == ["'=text", "number", "mixed"]
    assert list(zip(*body, strict=True)) == [
        ("'=1+1", "'+44 20", "'-3", "'@home", "'\t=2", "a,\r=b", "河"),
        ("-1.5",) * 7,
        ("-2", "'-2", "", "", "", "True", "0"),
    ]


def test_estimates_are_numbers_in_csv_and_one_cell_in_latex(tmp_path):
    frame = pd.DataFrame(
        {"gain": [Estimate(-1 / 3, -0.5, 0.1, n=9), Estimate(reason="no rows")]}, index=["a", "b"]
    )
    spreadsheet, latex = save_table(frame, tmp_path, "t")
    found = pd.read_csv(spreadsheet, index_col=0)
    assert found.loc["a", ["gain", "gain_low", "gain_high", "gain_n"]].tolist() == pytest.approx(
        [-1 / 3, -0.5, 0.1, 9], rel=1e-12
    )
    assert found.loc["b", "gain_reason"] == "no rows"
    assert r"a & -0.33 {[}-0.50, 0.10] \\" in latex.read_text()


def test_latex_is_escaped(tmp_path):
    latex = save_table(pd.DataFrame({"a_b": ["50% & $1\n\\x{}"], "n": [2]}), tmp_path, "t")[1].read_text()
    assert latex.splitlines()[:5] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"a\_b & n \\",
        r"\midrule",
        r"50\% \& \$1 \textbackslash x\{\} & 2 \\",
    ]


def test_latex_keeps_what_pandas_would_leave_unescaped_and_repeated_headings(tmp_path):
    frame = pd.DataFrame([["[a] <b> |", None, 0.123456], ["*c", "d", np.nan]], columns=["x", "x", "p<1"])
    assert save_table(frame, tmp_path, "t")[1].read_text().splitlines()[2:6] == [
        r"x & x & p\textless{}1 \\",
        r"\midrule",
        r"{[}a] \textless{}b\textgreater{} \textbar{} & -- & 0.1235 \\",
        r"{*}c & d & -- \\",
    ]
    assert r"x & x & p\textless{}1 \\" in save_table(frame.head(0), tmp_path, "t")[1].read_text()
    assert r"\bottomrule" in save_table(pd.DataFrame(), tmp_path, "t")[1].read_text()


def test_a_confusion_matrix_has_no_empty_column_for_dropped_evidence(monkeypatch):
    monkeypatch.setitem(CAUSES, "evidence_dropped", "dropped")
    rows = pd.DataFrame({"truth": ["memory", "none"], "cause": ["unknown", "none"]})
    assert confusion(rows, "cause").shape == (2, len(CAUSES) - 1)
    assert confusion(rows.assign(cause="evidence_dropped"), "cause")["dropped"].tolist() == [1, 1]
