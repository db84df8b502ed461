// Renders the report from its JSON content, and synchronizes all views to the selected time.

const report = JSON.parse(getElement("content").textContent);
const SOURCES = {
  odometry: ["odometry", "blue"],
  floor: ["the floor", "green"],
  ranges: ["range sensor", "teal"],
  overlaps: ["overlapping cameras", "pink"],
  rig: ["other cameras' translation", "olive"],
  model: ["the model's metric depth", "violet"],
  landmarks: ["propagated by landmarks", "orange"],
  none: ["none, so no depth", "gray"],
};
const ODOMETRY_STATES = {
  agrees: ["agrees with the camera", "green"],
  unchecked: ["not yet checked", "gray"],
  none: ["none", "gray"],
  slip: ["slips", "red"],
  "jump or reset": ["jumps or resets", "violet"],
  gap: ["is missing", "orange"],
};
const SCAN_STATES = { valid: ["published", "green"], invalid: ["withheld (blind)", "gray"] };
const MAX_SYNC_OFFSET_S = 0.1, MIN_PLOTTED_OFFSET_MS = 10, PLAY_PERIOD_RANGE_MS = [40, 250];

const slider = getElement("slider"), cloudView = new CloudView(getElement("cloud"));
let camera = report.cameras[0], frame = null, charts, moveTrajectoryMarker, playTimer = null;
let latestRequestId = 0;

const findThumbnailIndex = (thumbnails, time_s) =>
  findNearestIndex(thumbnails.map((thumbnail) => thumbnail.time_s), time_s);
const getCurrentTime = () => camera.thumbnails[slider.value]?.time_s ?? 0;
const getFrameTimeMs = () => report.timings.stages_ms.reduce((sum, [, ms]) => sum + ms, 0);

function seek(time_s) {
  slider.value = findThumbnailIndex(camera.thumbnails, time_s);
  showCurrentFrame();
}

function showSummary() {
  const { settings, cameras, frames, metric_frames } = report;
  document.title = `${report.bag}: dinodepth report`;
  getElement("bag").textContent = report.bag;
  getElement("about").textContent =
    `${formatCount(frames, "frame")} in ${formatSeconds(report.duration_s)} from ` +
    `${cameras.length > 1 ? `${cameras.length} cameras` : cameras[0].topic}. ` +
    `Odometry: ${settings.odom_topic}. Model: ${settings.model}.`;
  const firstDepths_s = cameras.map((c) => c.first_depth_s).filter((time_s) => time_s !== null);
  const errors = cameras.map((c) => c.ground_truth?.metrics.abs_rel).filter(Number.isFinite);
  const tiles = [
    [formatPercent(metric_frames / (frames || 1), 0), "of the frames have depth in meters"],
    firstDepths_s.length && [formatSeconds(Math.min(...firstDepths_s)), "until the first depth"],
    errors.length &&
      [formatPercent(errors.reduce((a, b) => a + b) / errors.length), "mean error of the depth"],
    report.trajectory && [formatMeters(report.trajectory.length_m), "traveled"],
    getFrameTimeMs() && [`${getFrameTimeMs().toFixed(0)} ms`, `per frame, on ${report.backend}`],
  ];
  getElement("tiles").append(...tiles.filter(Boolean).map(([value, label]) =>
    createHtml("div", { class: "tile" }, createHtml("b", {}, value),
      createHtml("span", { class: "muted" }, label))));
  getElement("warnings").append(...report.warnings.map((text) =>
    createHtml("li", {}, `Logged: ${text}`)));
}

function showAdvice() {
  const cards = report.advice.map(({ title, remedy, evidence, is_severe, time_s, topic }) => {
    const card = createHtml("div", { class: is_severe ? "advice severe" : "advice" },
      createHtml("h3", {}, title), createHtml("p", {}, remedy),
      createHtml("p", { class: "muted" }, evidence));
    if (!time_s) return card;
    const button = createHtml("button", { type: "button" }, `Show ${formatSeconds(time_s)}`);
    button.onclick = () => {
      selectCamera(report.cameras.findIndex((c) => c.topic === topic), time_s);
      getElement("images").scrollIntoView({ block: "center" });
    };
    return populateElement(card, {}, [button]);
  });
  const emptyCard = createHtml("div", { class: "advice ok" }, createHtml("h3", {}, "Nothing found"),
    createHtml("p", { class: "muted" }, "A wrong clock shows only while the speed changes, " +
      "a wrong focal length only in turns, and an odometry scale error only against true depth " +
      "or a second scale source."));
  getElement("advice").append(...(cards.length ? cards : [emptyCard]));
}

function showScale() {
  const { series, ground_truth, statuses } = camera, parent = getElement("scale-charts");
  const times = series.time_s;
  parent.replaceChildren();
  getElement("statuses").replaceChildren(...statuses.map(({ frame_count, reason }) =>
    createHtml("li", {}, `${formatCount(frame_count, "frame")} waited for ${reason}`)));
  if ((getElement("scale").hidden = !times)) return;
  charts.addTimeline(parent, "Source of the scale", times, series.source, SOURCES);
  if (series.odometry.some((state) => state !== "none")) {
    charts.addTimeline(parent, "The odometry", times, series.odometry, ODOMETRY_STATES);
  }
  charts.addTimeline(parent, "Obstacles for navigation", times, series.scan, SCAN_STATES);
  const sigma = series.scale_sigma.map((value) => value && 100 * value);
  const lines = [{ label: "as the node expects it", color: "blue", times, values: sigma }];
  if (ground_truth?.scored_frames) {
    const values = ground_truth.series.bias.map((bias) => 100 * Math.abs(bias));
    lines.push({ label: "against the ground truth", color: "orange",
      times: ground_truth.series.time_s, values, dotted: true });
  }
  charts.addLineChart(parent, lines[1] ? "Error of the scale" : "Expected error of the scale", "%",
    lines);
  if (series.clock_offset_ms.some((ms) => Math.abs(ms) >= MIN_PLOTTED_OFFSET_MS)) {
    const values = series.clock_offset_ms;
    charts.addLineChart(parent,
      "How much later the odometry stamps a moment than the camera, in ms", "",
      [{ color: "blue", times, values }]);
  }
}

function showErrors() {
  const { ground_truth } = camera, parent = getElement("errors-charts");
  parent.replaceChildren();
  getElement("errors-caption").textContent = ground_truth
    ? `Frames of ${ground_truth.topic} that had a depth to compare: ` +
      `${ground_truth.scored_frames} of ${ground_truth.frames}. No alignment is applied.`
    : "The bag has no true depth for this camera, so the depth's real error is unknown.";
  if (!ground_truth?.scored_frames) return fillTable("errors-table", []);
  const { metrics, series } = ground_truth;
  const values = series.abs_rel.map((fraction) => 100 * fraction);
  charts.addLineChart(parent, "Mean error of each frame", "%",
    [{ color: "orange", times: series.time_s, values }]);
  fillTable("errors-table", [
    ["Mean error (AbsRel)", `${formatPercent(metrics.abs_rel)} of the true distance`],
    ["Within a factor of 1.25", `${formatPercent(metrics.delta1)} of the pixels`],
    ["Scale error", `${formatPercent(metrics.scale_error)}: the bias of a whole frame`],
    ["Near and too far",
      `${formatPercent(metrics.near_too_far)} of the nearest quarter is over 25% too far: ` +
      `the error that causes collisions`],
    ["Coverage", `${formatPercent(metrics.coverage)} of the true pixels have a depth`],
    ["Within sigma", `${formatPercent(metrics.within_sigma)} of the pixels; ideally 68%`],
  ]);
}

function showTimings() {
  const { stages_ms, series } = report.timings, parent = getElement("timings-charts");
  parent.replaceChildren();
  if ((getElement("timings").hidden = !stages_ms.length)) return;
  const processed_hz = 1000 / getFrameTimeMs();
  const recorded_hz = (report.frames - report.cameras.length) / report.duration_s;
  getElement("timings-caption").textContent =
    `On the computer that made this report: ${formatNumber(processed_hz)} frames a second, ` +
    `of ${formatNumber(recorded_hz)} recorded.` +
    (processed_hz < recorded_hz
      ? " Live, it would skip frames; a GPU or carry_forward gives more." : "");
  getElement("stages").replaceChildren(...stages_ms.flatMap(([name, ms]) => [
    createHtml("span", {}, name),
    createHtml("i", { style: `width:${formatPercent(ms / stages_ms[0][1])}` }),
    createHtml("span", {}, `${ms.toFixed(1)} ms`),
  ]));
  charts.addLineChart(parent, "Time per frame, in ms", "",
    [{ color: "blue", times: series.time_s, values: series.frame_ms }]);
}

function showTrajectory() {
  const { trajectory } = report, caption = getElement("path-caption");
  getElement("path").hidden = !trajectory;
  if (!trajectory) return (caption.textContent = "No path: nothing measured the motion in meters.");
  const { gridSpacing_m, moveMarker } = drawTrajectory(getElement("path"), trajectory);
  moveTrajectoryMarker = moveMarker;
  caption.textContent = `Squares are ${formatMeters(gridSpacing_m)}.` +
    (trajectory.translation_error === null ? "" :
    ` Over a second, the two differ by ${formatPercent(trajectory.translation_error)} of the ` +
    `distance and by ${trajectory.rotation_deg_per_s.toFixed(2)}°. ` +
    `The camera's path takes its scale from the sources below.`);
}

function showSettings() {
  const { clock_offset_ms, clock_offset_sigma_ms, shutter_readout_ms } = camera.online_calibration;
  const { wheel_factor, wheel_factor_sigma, camera_height_m, camera_height_sigma } =
    camera.online_calibration;
  fillTable("settings", [
    ...Object.entries(report.settings).map(([name, value]) => [name, [value].flat().join(", ")]),
    clock_offset_ms !== null &&
      ["Clock offset, estimated", `${clock_offset_ms} ± ${clock_offset_sigma_ms} ms`],
    shutter_readout_ms !== null &&
      ["Rolling shutter, estimated", `${shutter_readout_ms} ms from top to bottom`],
    clock_offset_ms !== null && ["Odometry's distances over the true ones", wheel_factor === null
      ? "not measured" : `${wheel_factor.toFixed(2)} ± ${formatPercent(wheel_factor_sigma)}`],
    camera_height_m !== null && ["Camera above the ground, estimated",
      `${camera_height_m.toFixed(2)} m ± ${formatPercent(camera_height_sigma)}`],
  ].filter(Boolean));
}

function showImages() {
  const { thumbnail, image, preview, depth_m } = frame;
  const range_m = computeDepthRange(camera.thumbnails);
  drawImage(getElement("image"),
    image ?? createHtml("canvas", { width: preview.width, height: preview.height }));
  if (depth_m) drawDepth(getElement("depth"), frame, range_m, report.palette);
  else drawImage(getElement("depth"), preview);
  const labels = depth_m
    ? [0, 0.25, 0.5, 0.75, 1].map((fraction) =>
      formatMeters(range_m[0] * (range_m[1] / range_m[0]) ** fraction))
    : ["near", "far"];
  getElement("ramp-labels").replaceChildren(...labels.map((text) => createHtml("span", {}, text)));
  getElement("image-caption").textContent = camera.topic +
    (depth_m ? ". Point at a pixel for its distance." : "");
  getElement("depth-caption").textContent = depth_m
    ? "Gray is unknown. Black is sky, or out of range."
    : `Relative depth only, without metric scale.` +
      (thumbnail.reason && ` Waiting for ${thumbnail.reason}.`);
}

function showCloud(frames) {
  const medians_m =
    camera.thumbnails.map((thumbnail) => thumbnail.depth?.range_m?.[1]).filter(Boolean);
  const range_m = medians_m.sort((a, b) => a - b)[medians_m.length >> 1] ?? 1;
  const gridSpacing_m = cloudView.setFrames(frames, range_m);
  getElement("cloud").parentElement.hidden = !report.metric_frames;
  getElement("cloud-caption").textContent = frames.length
    ? "Drag to turn. " +
      `The blue ${frames.length > 1 ? "frustums are the cameras" : "frustum is the camera"}` +
      `; squares are ${formatMeters(gridSpacing_m)}.`
    : "No cloud: this frame has no depth in meters.";
}

async function showCurrentFrame() {
  const thumbnail = camera.thumbnails[slider.value], requestId = ++latestRequestId;
  if (!thumbnail) return;
  getElement("clock").textContent = slider.ariaValueText = formatSeconds(thumbnail.time_s);
  charts.moveCursor(thumbnail.time_s);
  moveTrajectoryMarker?.(thumbnail.time_s);
  const others = report.cameras
    .filter((other) => other !== camera && (thumbnail.base_from_camera || !thumbnail.depth))
    .map(({ thumbnails }) => thumbnails[findThumbnailIndex(thumbnails, thumbnail.time_s)])
    .filter((other) => other?.base_from_camera &&
      Math.abs(other.time_s - thumbnail.time_s) < MAX_SYNC_OFFSET_S);
  const frames = await Promise.all([thumbnail, ...others].map(decodeFrame));
  if (requestId !== latestRequestId) return;
  frame = frames[0];
  showImages();
  showCloud(frames.filter(({ depth_m }) => depth_m));
}

function renderCamera() {
  for (const id of ["images", "views"]) getElement(id).hidden = !camera.thumbnails.length;
  charts = new TimeCharts(report.duration_s, seek);
  for (const show of [showScale, showErrors, showTimings, showTrajectory, showSettings,
    showCurrentFrame]) show();
}

function selectCamera(index, time_s) {
  camera = report.cameras[(getElement("camera").selectedIndex = index)];
  slider.max = Math.max(camera.thumbnails.length - 1, 0);
  slider.value = findThumbnailIndex(camera.thumbnails, time_s);
  renderCamera();
}

function togglePlay() {
  const step_ms = (1000 * report.duration_s) / camera.thumbnails.length;
  playTimer = playTimer ? clearInterval(playTimer) : setInterval(() => {
    slider.value = (Number(slider.value) + 1) % (camera.thumbnails.length || 1);
    showCurrentFrame();
  }, Math.min(Math.max(step_ms, PLAY_PERIOD_RANGE_MS[0]), PLAY_PERIOD_RANGE_MS[1]));
  getElement("play").textContent = playTimer ? "Pause" : "Play";
}

function addEventHandlers() {
  slider.oninput = showCurrentFrame;
  getElement("play").onclick = togglePlay;
  getElement("camera").onchange = (event) =>
    selectCamera(event.target.selectedIndex, getCurrentTime());
  getElement("zoom-in").onclick = () => cloudView.zoom(1 / 1.3);
  getElement("zoom-out").onclick = () => cloudView.zoom(1.3);
  getElement("above").onclick = () => cloudView.reset(0, Math.PI / 2);
  getElement("reset").onclick = () => cloudView.reset();
  for (const canvas of [getElement("image"), getElement("depth")]) {
    canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => {
      if (!frame?.depth_m) return;
      const text =
        formatDistance(frame, offsetX / canvas.clientWidth, offsetY / canvas.clientHeight);
      getElement("image-caption").textContent = `Here: ${text}`;
    };
  }
  let width = document.body.clientWidth;
  new ResizeObserver(() => {
    if (width !== (width = document.body.clientWidth)) requestAnimationFrame(renderCamera);
  }).observe(document.body);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => cloudView.requestDraw();
}

showSummary();
showAdvice();
getElement("camera").append(...report.cameras.map(({ topic }) => createHtml("option", {}, topic)));
getElement("camera").hidden = report.cameras.length < 2;
getElement("transport").hidden = !report.frames;
const colorStops = report.palette.filter((_, i) => i % 8 === 0).map((color) => `rgb(${color})`);
getElement("ramp-colors").style.background = `linear-gradient(to right, ${colorStops})`;
addEventHandlers();
// Start a third of the way through the frames that have depth.
const withDepth = camera.thumbnails.filter((thumbnail) => thumbnail.depth);
selectCamera(0, withDepth[Math.floor(withDepth.length / 3)]?.time_s ?? 0);
