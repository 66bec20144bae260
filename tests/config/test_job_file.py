"""A job is read as people mean it, or refused in words."""

import pytest

from rankfold.config.job_file import load_job
from rankfold.config.recipe import METHODS
from rankfold.errors import InputError

BASE = "model: m\noutput: out\ncalibration: {data: text.txt}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides, encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return load_job(tmp_path / "job.yaml", overrides)

    return read


@pytest.mark.parametrize(
    ("written", "keep"), [("60%", 0.6), ("1e-4", 1e-4), (".5", 0.5), ("1", 1), ("[0.8, 57%]", [0.8, 0.57])]
)
def test_keep_is_read_as_people_mean_it(read, written, keep):
    assert read(f"{BASE}keep: {written}").keep == keep


@pytest.mark.parametrize(("written", "size"), [("18GB", 18 * 10**9), ("1.5 GiB", 3 << 29), ("4000", 4000)])
def test_size_takes_units(read, written, size):
    assert read(f"{BASE}size: {written}").size == size


def test_yaml_does_not_turn_words_into_other_numbers(read):
    job = read(
        f"{BASE}keep: 0.6\nstore: 2027-01-02\noptions: {{core: 2:4, input_damping: 1e-4, refits: 010}}",
        "output=0.60",
    )
    assert (job.recipe.core, job.recipe.input_damping, job.recipe.refits) == ("2:4", 1e-4, 10)
    assert (job.store, job.output) == ("2027-01-02", "0.60")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    text = f"{BASE}keep: 0.6\n"
    assert read(text.replace("\n", "\r\n"), encoding=encoding) == read(text)


def test_overrides_reach_into_sections(read):
    job = read(f"{BASE}keep: 0.6", "calibration.samples=8", "keep=[0.8, 0.4]", "evaluation=null")
    assert (job.calibration.data, job.calibration.samples) == ("text.txt", 8)
    assert (job.keep, job.evaluation) == ([0.8, 0.4], None)


@pytest.mark.parametrize("method", METHODS)
def test_a_checked_job_can_be_given_again(read, method):
    job = read(f"{BASE}size: 1GB\nmethod: {method}\noptions: {{rank_floor: 0.2}}")
    assert load_job(job) == load_job(job.model_dump(mode="json")) == job


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("ratio: 0.2", "`ratio`; write `keep`, the share .* that remains"),
        ("keep: 20", "did you mean 0.2 or 20%"),
        ("keep: 0", "keep: 0 is not above 0"),
        ("keep: .nan", "keep: "),
        ("keep: yes", "keep: .* not a number"),
        ("keep: 0,6", "write 0.6 or 60%"),
        ("keep: [0.6, 60%]", "none twice"),
        ("kep: 0.6", "did you mean `keep`"),
        ("keep: 0.6\nkeep: 0.8", "line 5: `keep` is given twice"),
        ("keep: 0.6\nsize: 1GB", "exactly one of `keep`"),
        ("", "exactly one of `keep`"),
        ("keep: 0.6\nmethod: iosvd", "method: .* did you mean `io-svd`"),
        ("keep: 0.6\ncluster: {worker: 2}", "cluster: .* did you mean `workers`"),
        ("keep: 0.6\ncluster: {workers: true}", "cluster.workers: must be a number"),
        ("keep: 0.6\nmethod:", "method: has no value"),
        ("keep: 0.6\ncluster: 2", "cluster: must be a section"),
        ("keep: 0.6\noptions: {prune_rat: 1}", "options: .* did you mean `prune_rate`"),
        ("keep: 0.6\noptions: {prune_rate: 0}", "options.prune_rate: "),
        ("keep: 0.6\noptions: {probes: exact}", "needs `output_metric: top-k`"),
        ("keep: 0.6\nmethod: ftc\nprecision: int8", "Tucker core .* use `method: auto`"),
        ("keep: 0.6\nmethod: io-ftc\nprecision: int4", "Tucker core"),
        ("keep: 0.6\nmethod: ftc\nprecision: remap", "Tucker core"),
        ("keep: 0.6\nprecision: int8\noptions: {form: pivot}", "needs `precision: source`"),
        ("keep: 0.6\nprecision: int4\nrefine: true", "drop one of the two"),
        ("keep: 0.6\nmethod: svd\nprecision: int4\noptions: {sequential: false}", "sequential pass"),
        ("keep:\N{NO-BREAK SPACE}0.6\nmethod: svd", "no-break space"),
        ("keep: [0.6", "job.yaml: .*"),
        ("keep: !!bool maybe", "job.yaml: .*"),
        ("keep: !!python/name:os.getcwd", "job.yaml: .*"),
    ],
)
def test_a_bad_job_is_refused_with_the_field_and_a_remedy(read, lines, message):
    with pytest.raises(InputError, match=message):
        read(BASE + lines)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("", [], "must hold `key: value` lines"),
        ("- model: m", [], "must hold `key: value` lines"),
        ("model: m\noutput: out\nkeep: 1", [], "calibration: .*required"),
        (BASE, ["keep"], "write key.sub=value"),
        ("model: caf\xe9\n", [], "save the file as UTF-8"),
    ],
)
def test_a_file_that_is_no_job_is_refused(read, text, overrides, message):
    with pytest.raises(InputError, match=message):
        read(text, *overrides, encoding="latin-1")


def test_a_tilde_in_a_path_is_the_home_folder(read, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    job = read(f"{BASE}keep: 0.6\ncluster: {{scratch: ~/x}}", "model=~/m", "output=~/out/")
    assert (job.cluster.scratch, job.model) == ("/home/ada/x", "/home/ada/m")
    assert (job.output, job.store_location) == ("/home/ada/out", "/home/ada/out.store")
    with pytest.raises(InputError, match="output: `~nobody-here` is no user's home"):
        read(f"{BASE}keep: 0.6", "output=~nobody-here/out")


def test_bad_yaml_is_placed_by_line_and_column(read):
    with pytest.raises(
        InputError, match=r"job\.yaml: mapping values are not allowed here at line 4, column 10"
    ):
        read(f"{BASE}keep: 0.6: 1")
