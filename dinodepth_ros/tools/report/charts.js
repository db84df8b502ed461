// Time series charts with a shared cursor, and the trajectory plot.

const CHART_LEFT = 52, CHART_RIGHT = 14;
const getColor = (color) => `var(--${color})`;

function createHeading(title, keys) {
  const createKey = ([label, color]) =>
    createHtml("span", { class: "key" },
      createHtml("i", { style: `background:${getColor(color)}` }), label);
  return createHtml("div", { class: "heading" }, createHtml("h3", {}, title),
    ...keys.map(createKey));
}

// A null point splits the curve. An isolated point is drawn as a dot.
function createCurve(points, color, attributes = {}) {
  const commands = points.map((point, index) => {
    const position = point?.map((value) => value.toFixed(1));
    return !point ? "" : points[index - 1] ? `L${position}` : `M${position}h0`;
  });
  return createSvg("path",
    { class: "curve", d: commands.join(""), stroke: getColor(color), ...attributes });
}

class TimeCharts {
  constructor(duration_s, seek) {
    Object.assign(this, { duration_s: Math.max(duration_s, 0.1), seek, cursors: [] });
  }

  moveCursor(time_s) {
    for (const [line, x] of this.cursors) line.setAttribute("transform", `translate(${x(time_s)})`);
  }

  // Draws a state timeline. `styles` maps each state to its label and color.
  addTimeline(parent, title, times, states, styles) {
    const getStyle = (state) => styles[state] ?? [state, "violet"];
    const { plot, x, addCursor } =
      this.createPlot(parent, title, [...new Set(states)].map(getStyle), 18);
    let start = 0;
    states.forEach((state, index) => {
      if (states[index + 1] === state) return;
      const left = x(times[start]), right = x(times[index + 1] ?? this.duration_s);
      const [label, color] = getStyle(state), width = Math.max(right - left, 2);
      const shape = { x: left, width, height: 18, fill: getColor(color) };
      plot.append(createSvg("rect", shape, createSvg("title", {}, label)));
      start = index + 1;
    });
    addCursor();
  }

  // Each line has a label, a color, times and values, and may be `dotted`.
  addLineChart(parent, title, unit, lines) {
    const values = lines.flatMap((line) => line.values).filter((value) => value !== null);
    if (!values.length) return;
    const height = 120, keys = lines.length > 1 ? lines.map((l) => [l.label, l.color]) : [];
    const { plot, x, addCursor } = this.createPlot(parent, title, keys, height);
    const minimum = Math.min(0, ...values), maximum = Math.max(minimum + 1, 0, ...values);
    const step = roundUpStep((maximum - minimum) / 4);
    const low = Math.floor(minimum / step) * step, high = Math.ceil(maximum / step) * step;
    const y = (value) => 8 + ((height - 8) * (high - value)) / (high - low);
    for (const value of computeTicks(low, high, step)) {
      const y_px = y(value), label = { x: CHART_LEFT - 6, y: y_px + 4, "text-anchor": "end" };
      plot.append(
        createSvg("line", { class: "grid", x1: x(0), x2: x(this.duration_s), y1: y_px, y2: y_px }),
        createSvg("text", label, formatNumber(value) + unit),
      );
    }
    for (const { times, values, color, dotted } of lines) {
      const points = values.map((value, i) => (value === null ? null : [x(times[i]), y(value)]));
      plot.append(dotted
        ? createCurve(points.flatMap((point) => [point, null]), color, { style: "stroke-width:5" })
        : createCurve(points, color));
    }
    addCursor();
  }

  createPlot(parent, title, keys, height) {
    const width = parent.clientWidth, span = width - CHART_LEFT - CHART_RIGHT;
    const x = (time_s) => CHART_LEFT + (span * time_s) / this.duration_s;
    const plot = createSvg("svg", { width, height: height + 20, role: "img", "aria-label": title });
    plot.onclick = (event) => {
      const offset_px = event.clientX - plot.getBoundingClientRect().left - CHART_LEFT;
      this.seek((offset_px / span) * this.duration_s);
    };
    for (const time_s of computeTicks(0, this.duration_s,
      roundUpStep((70 * this.duration_s) / span))) {
      const position = { x: x(time_s), y: height + 16, "text-anchor": "middle" };
      plot.append(createSvg("text", position, `${formatNumber(time_s)} s`));
    }
    parent.append(createHtml("div", { class: "chart" }, createHeading(title, keys), plot));
    const cursor = createSvg("line", { class: "cursor", y2: height });
    this.cursors.push([cursor, x]);
    return { plot, x, addCursor: () => plot.append(cursor) };
  }
}

// Returns the grid spacing, and a function that moves the marker to a time.
function drawTrajectory(parent, trajectory) {
  const width = parent.clientWidth, height = parent.clientHeight;
  const positions = [...trajectory.visual_m, ...trajectory.odometry_m.filter(Boolean)];
  const [[left, right], [bottom, top]] = [0, 1].map((axis) =>
    [Math.min, Math.max].map((reduce) => reduce(...positions.map((position) => position[axis]))));
  const m_per_px = Math.max((right - left) / (width - 70), (top - bottom) / (height - 90), 1e-3);
  const toPixel = (position) => position && [
    width / 2 + (position[0] - (left + right) / 2) / m_per_px,
    height / 2 + 10 - (position[1] - (bottom + top) / 2) / m_per_px,
  ];
  const plot =
    createSvg("svg", { width, height, role: "img", "aria-label": "The path from above" });
  const gridSpacing_m = roundUpStep(40 * m_per_px), extent_m = Math.max(width, height) * m_per_px;
  for (const offset_m of computeTicks(-extent_m, extent_m, gridSpacing_m)) {
    const [x, y] = toPixel([offset_m, offset_m]);
    plot.append(createSvg("path", { class: "grid", d: `M${x},0V${height}M0,${y}H${width}` }));
  }
  const [x, y] = toPixel(trajectory.visual_m[0]);
  const marker = createSvg("circle",
    { r: 6, fill: getColor("blue"), stroke: getColor("card"), "stroke-width": 2 });
  plot.append(
    createCurve(trajectory.odometry_m.map(toPixel), "orange",
      { style: "stroke-width:5", opacity: 0.75 }),
    createCurve(trajectory.visual_m.map(toPixel), "blue"),
    createSvg("text", { x, y: y + 20, "text-anchor": "middle" }, "start"),
    marker,
  );
  const keys = [["visual odometry", "blue"], ["odometry", "orange"]];
  const legend = createHeading("", keys.slice(0, trajectory.odometry_m.some(Boolean) ? 2 : 1));
  legend.firstChild.remove();
  parent.replaceChildren(plot, legend);
  const moveMarker = (time_s) => {
    const [cx, cy] = toPixel(trajectory.visual_m[findNearestIndex(trajectory.time_s, time_s)]);
    populateElement(marker, { cx, cy }, []);
  };
  return { gridSpacing_m, moveMarker };
}
