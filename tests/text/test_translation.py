"""Training, translating and scoring, on a toy language."""

import io
import json
import shlex
import shutil

import jax
import numpy as np
import pytest
import sacrebleu
from helpers import ROOT, assert_close, assert_trees_close, metrics, snapshot
from text_helpers import WORDS, toy_pairs, train_toy, write_split

import seq2seq
import vit_jax
from seq2seq.main import main
from seq2seq.tasks.translation.scoring import score
from vit_jax.training.config import derive_schedule
from vit_jax.training.optim.optimizers import learning_rate
from vit_jax.training.task import create_task

SOURCES, TARGETS = map(list, zip(*toy_pairs(12, 2), strict=True))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    scored = {*toy_pairs(10, 1), *toy_pairs(12, 2)}
    pairs = [pair for pair in toy_pairs(500, 0) if pair not in scored][:400]
    write_split(folder, "train", [*pairs, ("dog " * 9, "Hund"), ("cat", " ")])
    write_split(folder, "val", toy_pairs(10, 1))
    return write_split(folder, "test_2016", toy_pairs(12, 2))


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    workdir = tmp_path_factory.mktemp("run")
    train_toy(workdir, corpus)
    return workdir


@pytest.fixture(scope="module")
def translator(run):
    return seq2seq.load(run)


def task(recipe, corpus, saved=None, **fields):
    return create_task(vit_jax.load_config(f"translate:{recipe}", dataset=corpus, **fields), saved)


@pytest.mark.long
def test_a_run_learns_and_logs_bleu_and_samples(run, translator):
    assert translator.translate(SOURCES) == TARGETS
    assert metrics(run, "eval/bleu") == [(400, pytest.approx(100))]
    assert metrics(run, "eval/count") == [(400, 10)]
    assert metrics(run, "eval/samples")[0][1].startswith(" -> ".join(toy_pairs(1, 1)[0]))
    assert json.loads((run / "config.json").read_text())["train_size"] == 402


@pytest.mark.long
def test_the_logged_loss_is_per_token(run, translator):
    sources, targets = map(translator.encode, zip(*toy_pairs(10, 1), strict=True))
    apply, losses = jax.jit(translator.model.apply), []
    for source, target in zip(sources, targets, strict=True):
        logits = apply(translator.variables, np.array([source]), np.array([[2, *target[:-1]]]))
        losses += list(-np.asarray(jax.nn.log_softmax(logits))[0, range(len(target)), target])
    assert_close(np.mean(losses), metrics(run, "eval/loss")[0][1])


def test_pairs_that_are_left_out_are_counted(corpus, capsys):
    task("rnn", corpus, max_length=8)
    log = capsys.readouterr().err
    assert "Left out 1 of 402 training pairs longer than max_length (8 tokens)" in log
    assert "Left out 1 of 402 training pairs with an empty side" in log


@pytest.mark.slow
def test_a_resume_is_bit_for_bit_and_uses_the_stored_vocabulary(run, corpus, tmp_path, monkeypatch):
    workdir = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "400")
    monkeypatch.delattr("vit_jax.data.text.vocabulary.Vocabulary.train")
    train_toy(workdir, corpus)
    assert_trees_close(vit_jax.read_variables(workdir), vit_jax.read_variables(run), 0)


@pytest.mark.slow
def test_a_translation_does_not_depend_on_its_batch(translator, capsys):
    unlike_training = ["dog", "cat cat cat", "big red dog eats big red cat", "runs 猫 eats"]
    alone = [translator.translate([each])[0] for each in unlike_training]
    assert translator.translate(unlike_training + SOURCES)[:4] == alone
    assert "never seen: line 4." in capsys.readouterr().err


@pytest.mark.long
def test_one_line_out_for_each_line_in(run, monkeypatch, capsys):
    text = f"\ufeff{SOURCES[0]}\r\n\r\n \t\r\n{SOURCES[1].replace(' ', chr(0x2028))}"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert main(["translate", str(run)]) == 0
    assert capsys.readouterr().out == f"{TARGETS[0]}\n\n\n{TARGETS[1]}\n"


@pytest.mark.long
def test_an_over_long_line_is_translated_in_parts_with_a_warning(translator, capsys):
    first, last = "dog cat runs eats red", "big red cat runs"
    whole, *parts = translator.translate([f"{first} {last}", first, last])
    assert whole == " ".join(parts)
    assert whole.endswith(" ".join(map(WORDS.get, last.split())))
    assert "translated in parts: line 1." in capsys.readouterr().err


@pytest.mark.long
def test_a_translation_that_reaches_the_limit_is_reported(translator, monkeypatch, capsys):
    monkeypatch.setattr(seq2seq.Translator, "_limit", lambda _, length: 3 if length < 8 else 58)
    assert translator.translate(["", SOURCES[0]])[1].count(" ") <= 1
    assert "unfinished: line 2." in capsys.readouterr().err


@pytest.mark.long
def test_evaluate_is_sacrebleu_on_the_text(run, tmp_path, capsys):
    references = [each.replace("Hund", "hund,") for each in TARGETS]
    write_split(tmp_path, "test_2016", zip(SOURCES, references, strict=True))
    assert main(["evaluate", str(run), f"--dataset={tmp_path}", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert 0 < result["bleu"] == sacrebleu.corpus_bleu(TARGETS, [references]).score < 90
    assert result["chrf"] == sacrebleu.corpus_chrf(TARGETS, [references]).score
    assert result["signature"].startswith("nrefs:1|case:mixed|eff:no|tok:13a|")
    assert (result["count"], result["decoding"]) == (12, dict(beam=4, alpha=0.6, average=1))


@pytest.mark.parametrize(("text", "tokenizer"), [("一只狗在跑", "zh"), ("犬が走っている", "char")])
def test_bleu_counts_characters_in_scripts_without_spaces(text, tokenizer):
    result = score([text[:-1]], [text])
    assert result["bleu"] > 50
    assert f"|tok:{tokenizer}|" in result["signature"]


@pytest.mark.long
def test_the_training_pairs_are_not_scored(translator, corpus, tmp_path):
    with pytest.raises(vit_jax.UserError, match="--include-seen"):
        seq2seq.evaluate(translator, corpus, split="holdout")
    write_split(tmp_path, "train", [*toy_pairs(12, 2), ("Cat", "Katze")])
    result = seq2seq.evaluate(translator, tmp_path)
    assert (result["split"], result["count"], result["seen"]) == ("holdout", 12, 1)


@pytest.mark.long
def test_checkpoints_are_averaged(run):
    first, last = (vit_jax.read_variables(run / "checkpoints" / step) for step in ("200", "400"))
    expected = jax.tree.map(lambda a, b: (a + b) / 2, first, last)
    assert_trees_close(seq2seq.load(run, average=2).variables, expected, 1e-7)


@pytest.mark.long
def test_an_alignment_follows_the_words_and_is_drawn(run, translator, tmp_path, capsys):
    alignment = translator.align("big red dog runs")
    assert alignment.translation == "groß rot Hund läuft"
    assert alignment.target == ["▁groß", "▁rot", "▁Hund", "▁läuft", "</s>"]
    # In one sentence a peak may lie a word off, as the machine's rounding steered the training.
    four_words = [pair for pair in zip(SOURCES, TARGETS, strict=True) if pair[0].count(" ") == 3]
    mean = np.mean([translator.align(*pair).weights for pair in four_words], 0)
    assert mean[:3].argmax(1).tolist() == [0, 1, 2] and mean[3, 3:].sum() > 0.5
    assert main(["align", str(run), "big red dog runs", f"--out={tmp_path / 'map.png'}"]) == 0
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    seq2seq.Alignment("", [r"$\nonsense$"], ["$"], np.ones((1, 1))).plot().savefig(io.BytesIO())


@pytest.mark.long
def test_init_brings_the_model_and_the_vocabulary(run, corpus, translator):
    tuning = task("rnn", corpus, init=run, model=dict(dropout=0.3))
    assert tuning.model == translator.model.clone(dropout=0.3)
    assert tuning.metadata()["vocabulary"] == translator.description.to_json()["vocabulary"]
    resumed = create_task(tuning.config, tuning.metadata())
    assert resumed.model == tuning.model
    table = translator.variables["params"]["embedding"]["shared"]["embedding"]
    assert_close(tuning.pretrained()["params/embedding/shared/embedding"], table, 0)


@pytest.mark.long
def test_init_for_other_languages_is_reported_and_for_another_script_refused(run, tmp_path, capsys):
    write_split(tmp_path, "train", [("dog", "собака")])
    with pytest.raises(vit_jax.UserError, match="vocabulary lacks"):
        task("rnn", tmp_path, init=run, source_lang="de", target_lang="en")
    assert "translates en to de, and is now trained on de to en" in capsys.readouterr().err


def test_another_model_does_not_inherit_the_recipes_options(corpus):
    model = task("transformer_small", corpus, model=dict(name="rnn")).model
    assert (model.width, model.hidden) == (300, 500)


@pytest.mark.slow
def test_an_rnn_trains_from_word_vectors_on_one_tsv_file(tmp_path):
    (tmp_path / "pairs.tsv").write_text("\n".join(map("\t".join, toy_pairs(100, 0))), "utf-8")
    (tmp_path / "glove.txt").write_text("dog 1 2 3 4\n")
    fields = dict(dataset=tmp_path / "pairs.tsv", vectors=tmp_path / "glove.txt", max_length=8)
    fields |= dict(model=dict(width=4, hidden=4), frozen="embedding", optimizer="adamw", batch=8)
    result = seq2seq.train("translate:rnn", tmp_path / "run", total_steps=2, **fields)
    rnn = seq2seq.load(tmp_path / "run")
    dog = np.array(rnn.encode(["dog"]))[:, 0]
    embedded = rnn.model.apply(rnn.variables, method=lambda m: m.embedding.read_source(dog))
    assert_close(embedded, [[1, 2, 3, 4]])
    scores = seq2seq.evaluate(rnn, tmp_path / "pairs.tsv", beam=1)
    assert (scores["split"], scores["count"]) == ("holdout", result["eval/count"])


@pytest.mark.parametrize(("recipe", "width"), [("wmt14_base", 512), ("wmt14_big", 1024)])
def test_the_papers_schedule(recipe, width):
    config = create_task(vit_jax.load_config(f"translate:{recipe}"), planning=True).config
    derive_schedule(config)
    steps = np.array([1, 100, 4000, 4001, 100_000])
    expected = width**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5)
    np.testing.assert_allclose(learning_rate(config)(steps - 1), expected, rtol=1e-6)


TRAIN = "train --config=translate:transformer_small --workdir=new --config.dataset={corpus}"


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --config=translate:rnn --workdir=new", "--config.dataset="),
        (f"{TRAIN} --config.target_lang=fr", "no file for the language 'fr'"),
        (f"{TRAIN} --config.target_lang=en", "must be two languages"),
        (f"{TRAIN} --config.max_length=2", "Every training pair"),
        (f"{TRAIN} --config.max_length=600", "exceeds model.max_positions"),
        (f"{TRAIN} --config.eval_split=test", "Did you mean 'test_2016'"),
        (f"{TRAIN} --config.vectors=lost.txt", "Cannot read lost.txt"),
        (f"{TRAIN} --config.model.score=dot", "Unknown option of transformer_small 'score'"),
        ("translate lost latin.txt", "latin.txt is not UTF-8"),
        ("translate lost {corpus}/val.en", "Unknown source 'lost'"),
        ("translate {images} {corpus}/val.en", "is a vit, which does not translate"),
        ("translate {run} --average=3 {corpus}/val.en", "holds 2"),
        ("translate {run} {corpus}/val.en --alpha=-1", "alpha must be"),
        ("align {run} dog --out=map.png", "map.png exists"),
        ("align {run} '' --out=new.png", "has 0 tokens"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(
    command, message, corpus, run, trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin.txt").write_bytes(b"gr\x81n")
    (tmp_path / "map.png").touch()
    before = snapshot(tmp_path)
    assert main(shlex.split(command.format(corpus=corpus, run=run, images=trained))) == 2
    printed = capsys.readouterr()
    assert message in printed.err.splitlines()[-1]
    assert (printed.out, snapshot(tmp_path)) == ("", before)


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    for name in seq2seq.__all__:
        assert getattr(seq2seq, name).__doc__
        assert f"seq2seq.{name}" in page


@pytest.mark.slow
def test_sam_an_average_and_layer_decay_work_for_text_too(tmp_path):
    for split, count in (("train", 300), ("val", 20)):
        write_split(tmp_path, split, toy_pairs(count, seed=count))
    fields = {"sam.rho": 0.05, "sam.group_size": 8, "ema_decay": 0.9, "layer_decay": 0.9}
    assert train_toy(tmp_path / "run", tmp_path, **fields)["eval/bleu"] > 80
