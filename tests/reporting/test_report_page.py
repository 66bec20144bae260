"""What the page, the card and the closing summary say, from reports made by hand."""

import re
import shutil

import pytest
import yaml
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright
from rich.console import Console
from support.reports import ORIGIN, make_report, quality

from rankfold.config.job import Job
from rankfold.reporting.card import render_card
from rankfold.reporting.page import render_page
from rankfold.reporting.public import Origin
from rankfold.reporting.report import Sample
from rankfold.reporting.terminal import summarise
from rankfold.reporting.warnings import guards, warnings_of

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = [
    '<img src="x.png" onerror="document.title=1">',
    "</svg></style></title><script>document.title=1</script>",
    r"$\frac{$ {{ 7 * 7 }} [bold]a|b[/bold] `c` _日本語_ &amp;",
]


def page_of(report):
    return render_page(report, [report], ORIGIN).decode()


def card_of(report, origin=ORIGIN, sees_images=False):
    return render_card(report, origin, ["LICENSE"], True, sees_images).decode()


def summary_of(report):
    console = Console(width=300)
    with console.capture() as captured:
        console.print(summarise(report))
    return captured.get()


def hostile_report(keep=0.6):
    return make_report(
        80,
        keep,
        hybrid=True,
        job={"calibration": {"data": "a\n```\n<b>bold</b>"}},
        perplexity={name: quality(1 / keep**2, 80) for name in HOSTILE},
        samples=[Sample(prompt=HOSTILE[0], dense=HOSTILE[1] + "\udc80", compressed="x" * 400)],
    )


@pytest.mark.skipif(not BROWSER, reason="no Chromium on the PATH; on Debian, `apt-get install chromium`")
def test_in_a_browser_text_stays_text_charts_show_and_nothing_is_requested(tmp_path):
    budgets, path = [hostile_report(keep) for keep in (0.8, 0.6)], tmp_path / "report.html"
    path.write_bytes(render_page(budgets[1], budgets, Origin(HOSTILE[1], None, {})))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=["--disable-quic"])
        page, requests, complaints = browser.new_page(viewport={"width": 360, "height": 740}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())

        assert (requests, complaints) == ([path.as_uri()], [])
        assert page.locator("script, img").count() == 0
        assert page.title().startswith(HOSTILE[1])
        assert page.locator("figcaption").last.locator("bdi").all_inner_texts() == HOSTILE
        assert page.locator(".pair p").all_inner_texts()[:2] == [HOSTILE[0], HOSTILE[1] + "?"]
        assert "size" in page.locator(".loss code").all_inner_texts()

        for chart, error_bars in zip(page.locator("svg").all(), (2, 2, 0), strict=True):
            paths = chart.locator('path[clip-path][style*="#0072b2"]').all()
            line = max((path.bounding_box() for path in paths), key=lambda box: box["width"])
            assert len(paths) == 1 + error_bars
            assert line["width"] > 200 and line["height"] > 50
        assert page.locator(".map td[title]").count() == len(budgets[1].matrices)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_in_the_card_and_the_summary_text_stays_text():
    report = hostile_report()
    body = card_of(report, Origin(HOSTILE[0], None, {})).split("---\n", 2)[2]
    blocks = MarkdownIt("commonmark").enable("table").parse(body)
    spans = [span for block in blocks for span in block.children or ()]
    assert not [token for token in blocks + spans if token.type.startswith(("html", "image", "em_"))]
    for name in HOSTILE:
        assert f"{name}: perplexity" in [span.content for span in spans]
        assert f"{name}: 32 windows" in summary_of(report)
    (job,) = (yaml.safe_load(block.content) for block in blocks if block.info == "yaml")
    assert Job.model_validate(job).calibration.data == report.job["calibration"]["data"]


def test_no_private_place_is_published():
    data = ["/home/ada/a/web.txt", {"path": "./data/home/ada/b/web.txt", "label": "/home/ada/b/web.txt"}]
    job = {
        "model": "/home/ada/models/tiny",
        "output": "s3://ada-bucket/small",
        "store": "/home/ada/store",
        "calibration": {"data": {"path": "~ada/*.jsonl", "images": "/home/ada/pictures"}},
        "evaluation": {"data": data, "tasks": "/home/ada/quiz.yaml", "task_data": "~ada/items"},
        "cluster": {"address": "ray://ada-head:10001", "scratch": "/home/ada/tmp"},
    }
    corpora = {"/home/ada/a/web.txt": quality(2), "/home/ada/b/web.txt": quality(calibration_overlap=1)}
    report, origin = make_report(job=job, perplexity=corpora), Origin("tiny", None, {})
    for text in (card_of(report, origin), render_page(report, [report], origin).decode()):
        assert not re.search(r"\bada\b", text)
        assert "web.txt (1)" in text and "web.txt (2)" in text


def test_the_card_loads_a_model_that_sees_images_as_one():
    card = card_of(make_report(), sees_images=True)
    assert "model = AutoModelForImageTextToText.from_pretrained" in card
    matter = yaml.safe_load(card.split("---\n")[1])
    assert (matter["base_model"], matter["license"]) == (ORIGIN.hub_id, "apache-2.0")
    assert matter["pipeline_tag"] == "image-text-to-text"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"perplexity": {"web": quality(2.5)}}, "on web: perplexity is 2.50 times"),
        ({"perplexity": {"web": quality(1, kl=0.9)}}, "is 0.90 nats a token"),
        ({"perplexity": {"quiz": quality(dense_accuracy=0.6, accuracy=0.5)}}, "fell from 60.0% to 50.0%"),
        ({"perplexity": {}, "predicted_kl": 1.5}, "nothing was measured"),
    ],
)
def test_lost_quality_is_told_in_all_three_places(fields, said):
    for show in (summary_of, page_of, card_of):
        assert said in show(make_report(**fields))
        assert " in place of " in show(make_report(**fields))
        assert "Much quality" not in show(make_report())
        assert " in place of " not in show(make_report())


@pytest.mark.parametrize(
    ("job", "offered", "withheld"),
    [
        ({}, ["`refine: true`", "higher `keep`"], ["`method: auto`", "More calibration", "`targets"]),
        ({"method": "ftc"}, ["`keep`, with `method: auto`", "`targets: all`"], []),
        ({"refine": True}, ["`keep`, with no `refine`"], ["`refine: true`"]),
        (
            {"precision": "int4", "keep": None, "size": "1GB"},
            ["`precision: auto`:", "higher `size`"],
            ["refine", "`keep`"],
        ),
        ({"precision": "int8"}, ["`size` in place of `keep`, with `precision: auto`:"], []),
        ({"calibration": {"data": "self", "samples": 8}}, ["drew 8 samples"], ["chat model"]),
        ({"evaluation": {"data": "web.txt"}, "kv_keep": 0.3}, ["kind that suffered", "`kv_keep`"], []),
    ],
)
def test_the_remedies_fit_the_job(job, offered, withheld):
    remedies = "\n".join(warnings_of(make_report(job=job, perplexity={"web": quality(3)})).remedies)
    assert [words for words in offered + withheld if words in remedies] == offered


def test_untruncated_int4_is_told_to_round_less():
    report = make_report(job={"precision": "int4"}, perplexity={"web": quality(3)})
    for matrix in report.matrices.values():
        matrix.rank = None
    assert warnings_of(report).remedies[0].startswith("`precision: int8`")


def test_every_guard_is_listed_with_its_matrix():
    report = make_report()
    (first, unstable), (second, singular), (third, unrefined) = list(report.matrices.items())[:3]
    assert not guards(report)
    unstable.guard_retries, unstable.damping, singular.damping, unrefined.refined = 3, None, 0.1, False
    assert list(guards(report).values()) == [
        {first: "retries: 3, ending at the identity metric"},
        {second: "from 0.01 to 0.1"},
        {third: ""},
    ]
    assert all(name in page_of(report) for name in (first, second, third))
    assert all(sentence in summary_of(report) for sentence in guards(report))


def test_the_summary_says_what_is_untouched():
    sentence = "68.0% of the model (1 GB) is left untouched: routed experts 900 MB, embeddings 100 MB."
    assert sentence in summary_of(make_report())
