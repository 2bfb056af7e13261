import json
import math
import os
import shutil
import zipfile
from unittest import mock

import pytest

from capkit.data.dataset import read_dataset
from capkit.data.split_record import record_splits
from capkit.errors import CapkitError, UnavailableError
from capkit.metrics import java
from capkit.tasks.compare import compare
from capkit.tasks.evaluate import evaluate

REFERENCES = {1: ["A dog runs on the grass.", "a brown dog"], 2: ["Two red buses in town"], 3: ["A man with a hat"]}
NO_REFERENCES = {image_id: [] for image_id in REFERENCES}
RESULTS = {1: "a dog runs on grass", 2: "two buses in town", 3: "a man with a"}


@pytest.fixture
def run_eval(cli, tmp_path, monkeypatch):
    """Run `eval --results` in `tmp_path`, on a small COCO file."""
    monkeypatch.chdir(tmp_path)

    def run(*options, results=RESULTS, references=REFERENCES, name="captions_val2014.json"):
        images = [{"id": key, "file_name": f"{key}.jpg"} for key in references]
        annotations = [{"image_id": key, "caption": text} for key, texts in references.items() for text in texts]
        entries = [{"image_id": key, "caption": text} for key, text in results.items()]
        (tmp_path / name).write_text(json.dumps({"images": images, "annotations": annotations}))
        (tmp_path / "results.json").write_text(json.dumps(entries))
        return cli("eval", name, "--results", "results.json", *options)

    return run


@pytest.fixture
def summary_of(run_eval):
    return lambda *options, **inputs: json.loads(run_eval("--no-meteor", "--json", *options, **inputs).succeeded())


@pytest.fixture
def make_set(sample_photos, tmp_path):
    """Make a data set of red, blue and yellow squares under the given names. Each has a caption of its own."""

    def make(*names):
        folder = tmp_path / "set"
        rows = []
        for index, name in enumerate(names):
            colour = ["red", "blue", "yellow"][index % 3]
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(sorted(sample_photos.glob(f"*{colour}.png"))[index // 3], folder / name)
            rows.append(json.dumps({"file_name": name, "text": f"a {colour} square on grey {'x' * index}"}))
        (folder / "metadata.jsonl").write_text("\n".join(rows))
        return folder

    return make


# Scoring results


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_published_results_get_their_published_scores():
    from tests.support import SHARED

    folder = SHARED / "metric-check"
    if not folder.is_dir():
        pytest.skip("needs the real data beside the checkout")
    evaluation = evaluate(folder / "references.json", results=folder / "results.json")
    assert evaluation.scores == pytest.approx(json.loads((folder / "expected.json").read_text()), abs=1e-4)
    assert evaluation.cider_interval == pytest.approx((136.0, 140.4), abs=0.05)


def test_the_summary_says_what_was_computed(summary_of):
    summary = summary_of()
    assert list(summary) == ["scores", "skipped", "cider_interval", "bad_endings", "repetitions", "photos", "signature"]
    assert list(summary["scores"]) == ["BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L", "CIDEr"]
    assert summary["bad_endings"] == pytest.approx(100 / 3)
    assert summary["signature"].startswith("cider:CIDEr-D|scale:100|tokenizer:ptb|")


def test_the_function_returns_what_the_command_prints(run_eval, capsys):
    printed = run_eval("--no-meteor").succeeded()
    evaluation = evaluate("captions_val2014.json", results="results.json", meteor=False)
    assert f"{evaluation}\n" == printed
    assert {row.image_id: row.caption for row in evaluation.per_photo} == RESULTS
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n", "\u2028"])
def test_a_line_break_in_a_caption_changes_no_score(summary_of, line_break):
    assert summary_of(results=RESULTS | {1: RESULTS[1].replace(" ", line_break)}) == summary_of()


def test_repeated_words_are_scored_as_written(summary_of):
    plain = summary_of()
    repeated = summary_of(results=RESULTS | {2: " ".join([RESULTS[2]] * 3)})
    assert repeated["scores"]["CIDEr"] < plain["scores"]["CIDEr"]
    assert plain["repetitions"] == 0
    assert repeated["repetitions"] == pytest.approx(100 / 3)


def test_a_result_for_a_photo_that_the_data_set_leaves_out_is_no_error(summary_of):
    assert summary_of(references=REFERENCES | {4: []}, results=RESULTS | {4: "a blur"}) == summary_of()


def test_results_that_cannot_be_scored_get_a_message(run_eval):
    run_eval(results={1: "a dog"}).refused("at least two photos")
    run_eval(results=RESULTS | {9: "a dog"}).refused("captions for 9")
    run_eval("--split=all", results={1: "a dog", 2: "a bus"}).refused("no caption for 3")
    run_eval(results=dict.fromkeys(RESULTS, "一只狗在草地上跑")).refused("results.json", "segmented")


def test_references_without_spaces_are_scored_letter_by_letter(cli, summary_of):
    references = {1: ["犬が芝生を走る"], 2: ["二台の赤い車です"]}
    results = {1: "猫が芝生を走る", 2: "二台の赤い車です"}
    summary = summary_of(references=references, results=results)
    assert summary["scores"]["BLEU-1"] == pytest.approx(100 * 14 / 15)
    assert "units:letters" in summary["signature"]
    comparison = compare("results.json", "results.json", "captions_val2014.json", meteor=False)
    assert comparison.rows[0].metrics["CIDEr"].mean == pytest.approx(summary["scores"]["CIDEr"])
    assert "units:letters" in comparison.signature

    by_words = summary_of(references={1: ["犬 が 走る"], 2: ["赤い 車"]}, results={1: "猫 が 走る", 2: "赤い 車"})
    assert by_words["scores"]["BLEU-1"] == pytest.approx(100 * 4 / 5)
    assert "units" not in by_words["signature"]


def test_results_whose_id_and_file_name_disagree_are_refused(cli, run_eval, tmp_path):
    expected = run_eval("--no-meteor").succeeded()
    entries = [{"image_id": 4 - key, "file_name": f"{key}.jpg", "caption": text} for key, text in RESULTS.items()]
    (tmp_path / "results.json").write_text(json.dumps(entries))
    command = ["eval", "captions_val2014.json", "--results=results.json", "--no-meteor"]
    cli(*command).refused("1.jpg has the id of 3.jpg", "--columns results.image=")
    assert cli(*command, "--columns=results.image=file_name").succeeded() == expected


def test_columns_reach_eval_and_compare(cli, tmp_path):
    table = tmp_path / "set.csv"
    table.write_text("Bild,Inhalt\na.jpg,a red bus in a town\nb.jpg,two dogs on the grass\n")
    results = tmp_path / "results.json"
    results.write_text(json.dumps({"a.jpg": "a red bus in a town", "b.jpg": "two dogs on the grass"}))
    options = ["--no-meteor", "--json", "--columns=image=Bild,caption=Inhalt"]
    assert json.loads(cli("eval", table, "--results", results, *options).succeeded())["scores"]["CIDEr"] == 1000
    assert json.loads(cli("compare", results, results, "--data", table, *options).succeeded())["photos"] == 2


def test_word_categories_in_generated_and_reference_captions(summary_of, tmp_path):
    (tmp_path / "my.dic").write_text("%\n1\tsocial\n2\tanimal\n%\nman\t1\ndog*\t2\t1")
    shares = summary_of("--lexicon=my.dic")["word_categories"]
    assert shares["generated"] == pytest.approx({"social": 100 * 2 / 13, "animal": 100 / 13})
    assert shares["reference"] == pytest.approx({"social": 100 * 3 / 19, "animal": 100 * 2 / 19})


# Java


def test_without_java_meteor_is_skipped_and_not_zero(run_eval, monkeypatch):
    monkeypatch.setenv("PATH", "")
    summary = json.loads(run_eval("--json").succeeded())
    assert "METEOR" not in summary["scores"]
    assert list(summary["skipped"]) == ["METEOR"]


def test_when_java_fails_the_other_scores_are_printed_and_the_status_is_1(run_eval, monkeypatch):
    monkeypatch.setattr(java, "_require_on_path", lambda metric: None)
    monkeypatch.setitem(java.SCORERS, "METEOR", mock.Mock(side_effect=UnavailableError("out of heap")))
    outcome = run_eval("--json")
    assert outcome.status == 1
    assert json.loads(outcome.out)["skipped"] == {"METEOR": "out of heap"}
    assert "CIDEr" in json.loads(outcome.out)["scores"]


def test_what_spice_lacks_is_said_before_a_model_is_loaded(cli, sample_photos, sample_export):
    with mock.patch("capkit.evaluation.scoring.load_model") as load:
        cli("eval", sample_photos, "--model", sample_export, "--spice").refused("SPICE needs")
    load.assert_not_called()


# Options and outputs


@pytest.mark.parametrize(
    "option",
    [
        *("--model=run", "--features=store.h5", "--runtime=onnx", "--device=cpu", "--precision=fp32", "--beam=0"),
        *("--batch=2", "--weights=siglip", "--trust-engines", "--fps=1", "--overwrite", "--results=other.json"),
    ],
)
def test_an_option_that_results_cannot_use_is_refused(run_eval, option):
    run_eval("--no-meteor", option).refused(option.partition("=")[0])


@pytest.mark.parametrize("option", ["--report=a", "--per-image=a", "--lexicon=a", "--spice", "--json", "--split=val"])
def test_an_option_that_a_submission_without_references_cannot_use_is_refused(run_eval, tmp_path, option):
    outcome = run_eval("--submission=mine.zip", option, references=NO_REFERENCES, name="image_info_test2014.json")
    outcome.refused(f"Leave out {option.partition('=')[0]}")
    assert not (tmp_path / "mine.zip").exists()


def test_the_test_servers_zip(run_eval, tmp_path):
    options = ["--no-meteor", "--submission=mine.zip"]
    run_eval(*options).succeeded()
    run_eval(*options, references=NO_REFERENCES, name="image_info_test2014.json").succeeded()
    run_eval(*options).refused("already holds", "--overwrite")
    with zipfile.ZipFile(tmp_path / "mine.zip") as archive:
        assert archive.namelist() == ["captions_val2014_mine_results.json", "captions_test2014_mine_results.json"]
        assert json.loads(archive.read(archive.namelist()[1]))[0] == {"image_id": 1, "caption": RESULTS[1]}


def test_the_report_keeps_captions_as_text_and_overwrites_nothing(run_eval, tmp_path):
    options = ["--no-meteor", "--report=report.html"]
    run_eval(*options, results=RESULTS | {1: "a dog runs on the grass <script>"}).succeeded()
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    run_eval(*options).refused("--overwrite")


@pytest.mark.parametrize("output", ["save_results", "per_image", "report", "submission"])
def test_no_output_lands_on_an_input(
    make_set, sample_export, sample_model, sample_weights, sample_store, tmp_path, output
):
    folder = make_set("a.png", "b.png")
    model = shutil.copytree(sample_model, tmp_path / "model")
    export = shutil.copytree(sample_export, tmp_path / "export")
    weights = shutil.copytree(sample_weights, tmp_path / "weights")
    store = shutil.copy(sample_store, tmp_path / "features.h5")
    mine = tmp_path / "mine"
    mine.write_text("mine")
    for target, arguments in [
        (folder / "metadata.jsonl", {}),
        (folder / "b.png", {}),
        (mine, {"results": mine}),
        (mine, {"lexicon": mine}),
        (store, {"features": store}),
        (model / "config.json", {"model": [sample_model, model]}),
        (export / "fp32/step.onnx", {"model": export}),
        (weights / "config.json", {"model": model, "weights": weights}),
    ]:
        with pytest.raises(CapkitError, match="is an input"):
            evaluate(folder, **arguments, **{output: target}, overwrite=True)


def test_two_outputs_cannot_share_a_file(run_eval):
    run_eval("--save-results=out", "--per-image=./out").refused("--save-results and --per-image")


# Scoring a model

NAMES = {
    "same file names": ["monday/001.png", "monday/002.png", "tuesday/001.png", "tuesday/002.png"],
    "same names at two depths": ["001.png", "002.png", "more/001.png", "more/002.png"],
    "coco names": ["000000000003.png", "000000000001.png", "=1+1, café.png"],
}


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
@pytest.mark.parametrize("layout", ["coco", "jsonl", "csv"])
def test_what_caption_writes_is_scored_as_the_model_is(cli, make_set, sample_export, monkeypatch, names, layout):
    folder = make_set(*names)
    out = folder.parent / f"out.{'json' if layout == 'coco' else layout}"
    monkeypatch.chdir(folder if layout == "jsonl" else folder.parent)
    cli("caption", os.path.relpath(folder), "--model", sample_export, "--format", layout, "--out", out).succeeded()
    monkeypatch.chdir(sample_export)
    expected = evaluate(folder, sample_export, split="all", meteor=False)
    assert evaluate(folder, results=out, meteor=False).per_photo == expected.per_photo


def test_one_folders_captions_are_never_scored_against_anothers(make_set, tmp_path):
    folder = make_set(*NAMES["same file names"])
    (folder / "monday/captions.csv").write_text("image,caption\n001.png,a red square\n002.png,a blue square")
    results = tmp_path / "tuesday.json"
    results.write_text(json.dumps({str(path): "a square" for path in (folder / "tuesday").iterdir()}))
    with pytest.raises(CapkitError, match="not the same file"):
        evaluate(folder / "monday/captions.csv", results=results, meteor=False)


@pytest.mark.parametrize("style", [[], ["--style=sentence"]])
def test_a_models_own_sidecars_are_no_references_after_a_copy(cli, make_set, sample_export, style):
    folder = make_set("a.png", "b.png", "c.png")
    (folder / "metadata.jsonl").unlink()
    cli("caption", folder, "--model", sample_export, "--sidecar", *style).succeeded()
    (folder / ".capkit-sidecars").unlink()
    cli("eval", folder, "--model", sample_export, "--split=all", "--no-meteor").refused("this model's own captions")


def test_a_model_may_repeat_the_sidecars_of_the_set_that_it_learned(make_set, sample_export, tmp_path):
    folder = make_set("red.png", "blue.png", "yellow.png")
    (folder / "metadata.jsonl").unlink()
    for colour in ("red", "blue", "yellow"):
        (folder / f"{colour}.txt").write_text(f"a {colour} square on grey")
    model = shutil.copytree(sample_export, tmp_path / "model")
    record_splits(model, read_dataset(folder))
    assert evaluate(folder, model, split="all", meteor=False).scores["BLEU-1"] == pytest.approx(100)


def test_a_verbatim_model_is_scored_by_letters_as_in_training(make_set, sample_export, tmp_path):
    folder = make_set("red.png", "blue.png")
    rows = [{"file_name": f"{colour}.png", "text": f"a {colour} square on grey 四角い"} for colour in ("red", "blue")]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = shutil.copytree(sample_export, tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["model"]["verbatim"] = True
    (model / "manifest.json").write_text(json.dumps(manifest))
    brevity_penalty = math.exp(1 - 8 / 5)  # five words, of five words and three letters
    assert evaluate(folder, model, split="all", meteor=False).scores["BLEU-1"] == pytest.approx(100 * brevity_penalty)


def test_unreadable_photos_are_named_together_and_give_no_score(cli, make_set, sample_export, tmp_path):
    folder = make_set("a.png", "b.png", "c.png", "d.png")
    (folder / "a.png").write_text("damaged")
    (folder / "d.png").write_text("damaged")
    outcome = cli("eval", folder, "--model", sample_export, "--split=all", "--no-meteor")
    outcome.refused("a.png", "d.png", "Nothing was scored")
    assert outcome.out == ""
    cli("caption", folder, "--model", sample_export, "--out", tmp_path / "out.jsonl")
    outcome = cli("eval", folder, "--results", tmp_path / "out.jsonl", "--no-meteor")
    outcome.refused("an error in place of a caption for a.png, d.png")


def test_a_name_that_is_not_utf8_reaches_every_output(cli, sample_photos, sample_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    for stem, colour in ((os.fsdecode(b"caf\xe9"), "red"), ("b", "blue")):
        shutil.copy(next(sample_photos.glob(f"*{colour}.png")), f"set/{stem}.png")
        (tmp_path / f"set/{stem}.txt").write_text(f"a {colour} square")
    outputs = ["--report=report.html", "--per-image=each.jsonl", "--save-results=saved.json"]
    cli("eval", "set", "--model", sample_export, "--split=all", "--no-meteor", *outputs).succeeded()
    cli("caption", "set", "--model", sample_export, "--out=captions.csv").succeeded()
    page = (tmp_path / "report.html").read_text()
    assert r"caf\udce9.png" in page
    assert page.count("<img") == 2
    for results in ("saved.json", "each.jsonl", "captions.csv"):
        assert evaluate("set", results=results, meteor=False).photos == 2


def test_the_model_comes_from_the_environment_and_is_named(cli, run_eval, sample_photos, sample_export, monkeypatch):
    monkeypatch.setenv("CAPKIT_MODEL", str(sample_export))
    outcome = cli("eval", sample_photos, "--no-meteor")
    assert "runtime:onnx" in outcome.succeeded()
    assert str(sample_export) in outcome.err
    monkeypatch.setenv("CAPKIT_MODEL", "nowhere")
    run_eval("--no-meteor").succeeded()


def test_photos_that_a_model_trained_on_are_not_scored_as_test(make_set, sample_export, tmp_path):
    folder = make_set(*(f"{index}.png" for index in range(12)))
    table = folder / "metadata.jsonl"
    rows = [json.loads(line) for line in table.read_text().splitlines()]

    def write_splits(first_test_row):
        splits = ["val"] * 2 + ["train"] * (first_test_row - 2) + ["test"] * (len(rows) - first_test_row)
        table.write_text("\n".join(json.dumps(row | {"split": name}) for row, name in zip(rows, splits, strict=True)))

    write_splits(first_test_row=9)
    trained = shutil.copytree(sample_export, tmp_path / "trained")
    record_splits(trained, read_dataset(folder))
    write_splits(first_test_row=6)
    assert [row.image for row in evaluate(folder, trained, meteor=False).per_photo] == ["9.png", "10.png", "11.png"]
    assert evaluate(folder, sample_export, meteor=False).photos == 6
    assert compare(sample_export, trained, folder, meteor=False).photos == 3


def test_an_export_features_an_ensemble_and_results_get_one_score(
    cli, sample_photos, sample_export, sample_model, sample_store, sample_weights, tmp_path
):
    on_features = ["--model", sample_model, "--features", sample_store]
    sources = [
        ["--model", sample_export, "--save-results", tmp_path / "saved.json"],
        [*on_features, "--runtime=torch"],
        [*on_features, "--model", sample_model],
        ["--results", tmp_path / "saved.json"],
    ]
    summaries = [cli("eval", sample_photos, *source, "--no-meteor", "--json").succeeded() for source in sources]
    first, *others = (json.loads(summary)["scores"] for summary in summaries)
    assert first["CIDEr"] > 100
    assert others == [first] * 3
    cli("eval", sample_photos, *on_features, "--weights", sample_weights).refused("Leave out --weights")


@pytest.mark.parametrize(
    ("option", "name"), [("--save-results", "r.csv"), ("--per-image", "r.parquet"), ("--report", "r.pdf")]
)
def test_a_name_that_promises_another_format_is_refused(run_eval, tmp_path, option, name):
    run_eval("--no-meteor", option, name).refused(f"{option} writes", "Give it a name that ends in")
    assert not (tmp_path / name).exists()


def test_an_empty_caption_is_named(run_eval):
    assert "empty caption for 2.jpg" in run_eval("--no-meteor", results=RESULTS | {2: " "}).err


@pytest.mark.parametrize("ending", ["parquet", "csv"])
def test_what_caption_writes_scores_as_the_model_does(cli, make_set, sample_export, tmp_path, ending):
    folder = make_set("a/1.png", "b/1.png", "carriage\rreturn.png")
    cli("caption", folder, "--model", sample_export, "--out", tmp_path / f"out.{ending}").succeeded()
    from_file = evaluate(folder, results=tmp_path / f"out.{ending}", meteor=False)
    assert from_file.scores == evaluate(folder, sample_export, split="all", meteor=False).scores
