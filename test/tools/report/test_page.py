"""The page in a real browser: Chromium, if it is on the PATH."""

import copy
import re
import shutil

import numpy as np
import pytest
from scipy.spatial import KDTree
from support import rig_harness
from support.bridge_harness import CAMERA_INFO_TOPIC, IMAGE_TOPIC
from support.report_bags import (
    DRIVE,
    create_drive_messages,
    create_messages_without,
    write_drive_bag,
)

from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.tools.report.generator import collect_report_data
from dinodepth_ros.tools.report.page import render_page
from dinodepth_ros.tools.run import runner

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
MARKUP = "</script><!--<script><img src=x onerror=document.title='run'>$script&amp;"


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


@pytest.fixture
def open_report(browser, tmp_path):
    """Yield a function that opens a report. On teardown, assert no errors and no requests."""
    page, errors, file = browser.new_page(offline=True), [], tmp_path / "report.html"
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda r: r.url == file.as_uri() or errors.append(r.url))

    def open_page(content):
        file.write_text(render_page(content), encoding="utf-8")
        page.goto(file.as_uri())
        if content["frames"]:
            expect(page.locator("#cloud-caption")).not_to_be_empty()
        return page

    yield open_page
    page.close()
    assert errors == []


def read_canvas(page, name):
    """Return the canvas's data URL, after any pending draw."""
    page.evaluate("new Promise(requestAnimationFrame)")
    return page.locator(name).evaluate("canvas => canvas.toDataURL()")


def test_images_track_the_slider_and_show_distances(open_report, good_report):
    page = open_report(good_report)
    expect(page.locator("#advice")).to_contain_text("Nothing found")
    abs_rel = good_report["cameras"][0]["ground_truth"]["metrics"]["abs_rel"]
    expect(page.locator("#errors-table")).to_contain_text(f"{abs_rel:.1%} of the true distance")
    page.locator("#slider").fill("0")
    expect(page.locator("#depth-caption")).to_contain_text("Waiting for parallax")
    before = read_canvas(page, "#image")
    timeline = page.get_by_label("Source of the scale")
    timeline.click(position={"x": timeline.bounding_box()["width"] - 15, "y": 5})
    expect(page.locator("#clock")).to_have_text("4.9 s")
    expect(page.locator("#depth-caption")).to_contain_text("Gray is unknown")
    assert read_canvas(page, "#image") != before

    box, true_m = page.locator("#depth").bounding_box(), DRIVE.render_frame(4.9)[1]
    for u, v in ((0.3, 0.9), (0.7, 0.65)):
        position = {"x": u * box["width"], "y": v * box["height"]}
        page.locator("#depth").hover(position=position)
        displayed_m = float(re.search(r"([\d.]+) m", page.inner_text("#image-caption"))[1])
        assert displayed_m == pytest.approx(true_m[int(240 * v), int(320 * u)], rel=0.08)
    page.click("#play")
    expect(page.locator("#clock")).not_to_have_text("4.9 s")


def test_cloud_is_in_the_base_frame_and_rotates(open_report, good_report):
    page = open_report(good_report)
    points_m = np.array(page.evaluate("cloudView.clouds[0].points.slice(-4000).join()").split(","))
    x_m, _, z_m, _ = points_m.astype(float).reshape(-1, 4).T  # the image's lowest rows
    assert np.nanmedian(z_m) == pytest.approx(0, abs=0.04)
    assert np.nanmedian(x_m) == pytest.approx(1.15, abs=0.1)
    cloud, views = page.locator("#cloud"), [read_canvas(page, "#cloud")]
    cloud.drag_to(cloud, source_position={"x": 99, "y": 200}, target_position={"x": 250, "y": 220})
    views.append(read_canvas(page, "#cloud"))
    cloud.press("ArrowLeft")
    views.append(read_canvas(page, "#cloud"))
    for button in ("#zoom-in", "#above", "#reset"):
        page.click(button)
        views.append(read_canvas(page, "#cloud"))
    assert len(set(views)) == 5
    assert views[-1] == views[0]


def test_fisheye_cloud_matches_published_points(open_report, network, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "InferenceSession", lambda *_: network)
    (camera,) = rig_harness.replace_trajectory(
        [rig_harness.create_camera("camera", [0.2, 0, 0.6, 0, 0.1, 0], (400, 300), 190)],
        rig_harness.get_stationary_pose,
    )
    bag = write_drive_bag(
        tmp_path / "in", [item[:2] for item in rig_harness.generate_rig_messages([camera], 0)]
    )
    overrides = {"camera_height": 0.6, "odom_topic": "none"}
    runner.run_bag(bag, tmp_path / "out", overrides)
    with BagReader(tmp_path / "out") as output:
        ((_, cloud),) = output.read_messages(["/dinodepth/points"])
    extrinsics = camera.drive.base_from_camera
    points_m = rig_harness.decode_points(cloud)
    assert points_m[:, 2].min() < 0  # behind the camera, outside any pinhole's field of view
    published_m = points_m @ extrinsics[:3, :3].T + extrinsics[:3, 3]

    page = open_report(collect_report_data(bag, overrides))
    points = page.evaluate("cloudView.clouds.map((cloud) => cloud.points).join()")
    displayed_m = np.array(points.split(","), float).reshape(-1, 4)[:, :3]
    displayed_m = displayed_m[np.isfinite(displayed_m[:, 0])]
    for query_m, reference_m in ((published_m, displayed_m), (displayed_m, published_m)):
        range_m = np.linalg.norm(query_m - extrinsics[:3, 3], axis=1)
        assert np.quantile(KDTree(reference_m).query(query_m)[0] / range_m, 0.98) < 0.04


def test_layout_adapts_to_viewport_and_color_scheme(open_report, good_report):
    page, script = open_report(good_report), "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(script)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(script) != light
    page.set_viewport_size({"width": 340, "height": 700})
    expect(page.get_by_label("Source of the scale")).to_have_attribute("width", "274")
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_several_cameras_have_a_selector_and_share_the_cloud(open_report, good_report):
    (first,) = good_report["cameras"]
    second = copy.deepcopy(first) | {"topic": "/rear/image_raw", "ground_truth": None}
    second["series"]["source"][:3] = "overlaps", "rig", "model"
    page = open_report(good_report | {"cameras": [first, second]})
    assert page.evaluate("cloudView.clouds.length") == 2
    page.select_option("#camera", "/rear/image_raw")
    expect(page.locator("#image-caption")).to_contain_text("/rear/image_raw")
    expect(page.locator("#errors")).to_contain_text("no true depth")
    bands = page.get_by_label("Source of the scale").locator("rect")
    fills = bands.evaluate_all("bands => bands.map((band) => getComputedStyle(band).fill)")
    assert len(set(fills[:3])) == 3


def test_markup_in_bag_names_is_escaped(open_report, tmp_path):
    messages = create_drive_messages(3, base_from_camera=None, frame_id=MARKUP)
    messages = [(t.replace("/camera/", f"/{MARKUP}/"), m) for t, m in messages]
    page = open_report(collect_report_data(write_drive_bag(tmp_path / "<b>bag", messages), {}))
    assert page.title() == "<b>bag: dinodepth report"
    for selector in (
        "#about",
        "#advice",
        "#statuses",
        "#settings",
        "#image-caption",
        "#depth-caption",
    ):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_uncalibrated_camera_shows_raw_images(open_report, create_report):
    page = open_report(create_report(create_messages_without(CAMERA_INFO_TOPIC, 3)))
    expect(page.locator(".advice.severe")).to_contain_text("no usable calibration")
    expect(page.locator("#depth-caption")).to_contain_text("Relative depth only")
    script = "c => [...c.getContext('2d').getImageData(160, 200, 1, 1).data].slice(0, 3)"
    displayed = page.locator("#image").evaluate(script)
    assert displayed == pytest.approx(DRIVE.render_frame(0)[0][200, 160].tolist(), abs=20)


def test_bag_without_usable_images_shows_the_cause(open_report, create_report):
    messages = create_drive_messages(2)
    for message in [message for topic, message in messages if topic == IMAGE_TOPIC]:
        message.encoding = "h264"
    page = open_report(create_report(messages))
    expect(page.locator(".advice.severe")).to_contain_text("h264")
    expect(page.locator("#transport")).to_be_hidden()
