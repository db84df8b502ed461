// A software point cloud renderer with a z-buffer, which needs no GPU.

const BODY_FROM_OPTICAL = [[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0]];
const GROUND_SAMPLE_STRIDE = 37; // between the points that estimate the ground height
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

const getExtrinsics = (frame) => frame.thumbnail.base_from_camera ?? BODY_FROM_OPTICAL;

// Returns the point at unit depth (unit range for a fisheye) for normalized image coordinates.
function computeUnitDepthRay(x, y, is_fisheye) {
  if (!is_fisheye) return [x, y, 1];
  const angle = Math.hypot(x, y) + 1e-12, gain = Math.sin(angle) / angle;
  return [gain * x, gain * y, Math.cos(angle)];
}

// Returns the points (x, y, z and width, in meters in the base frame) and their colors.
function createPointCloud({ thumbnail, image, depth_m }, extrinsics) {
  const { size_px: [width, height], focal_px: [fx, fy], center_px: [cx, cy], is_fisheye } =
    thumbnail.depth;
  const context = createHtml("canvas", { width, height }).getContext("2d");
  context.drawImage(image, 0, 0, width, height);
  const colors = new Uint32Array(context.getImageData(0, 0, width, height).data.buffer);
  const points = new Float32Array(4 * depth_m.length).fill(NaN);
  depth_m.forEach((depth, index) => {
    if (!Number.isFinite(depth)) return;
    const ray = computeUnitDepthRay(((index % width) - cx) / fx,
      (Math.floor(index / width) - cy) / fy, is_fisheye);
    for (let axis = 0; axis < 3; axis++) {
      points[4 * index + axis] = depth * dot(extrinsics[axis], ray) + extrinsics[axis][3];
    }
    points[4 * index + 3] = depth / fx;
  });
  return { points, colors };
}

class CloudView {
  constructor(canvas) {
    Object.assign(this, { canvas, frames: [], clouds: [], range_m: 1, isDrawPending: false });
    this.reset();
    let lastEvent = null;
    canvas.onpointerdown = (event) => canvas.setPointerCapture((lastEvent = event).pointerId);
    canvas.onpointerup = canvas.onpointercancel = () => (lastEvent = null);
    canvas.onpointermove = (event) => {
      if (!lastEvent) return;
      this.rotate((lastEvent.clientX - event.clientX) / 150,
        (event.clientY - lastEvent.clientY) / 150);
      lastEvent = event;
    };
    canvas.onwheel = (event) => {
      if (document.activeElement !== canvas) return; // without focus, scroll the page
      event.preventDefault();
      this.zoom(event.deltaY > 0 ? 1.15 : 1 / 1.15);
    };
    canvas.onkeydown = (event) => {
      const directions =
        { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
      if (!directions[event.key]) return;
      event.preventDefault();
      this.rotate(...directions[event.key].map((steps) => 0.15 * steps));
    };
  }

  reset(yaw = 0.3, pitch = 0.35) {
    Object.assign(this, { yaw, pitch, distance: 2.3 });
    this.requestDraw();
  }

  rotate(yaw, pitch) {
    this.yaw += yaw;
    this.pitch = Math.min(Math.max(this.pitch + pitch, -Math.PI / 2), Math.PI / 2);
    this.requestDraw();
  }

  zoom(factor) {
    this.distance = Math.min(Math.max(this.distance * factor, 0.2), 20);
    this.requestDraw();
  }

  // The view orbits a point `range_m` ahead of the first camera. Returns the grid spacing.
  setFrames(frames, range_m) {
    const clouds = frames.flatMap((frame) =>
      [frame, frame.periphery].filter(Boolean).map((part) =>
        createPointCloud(part, getExtrinsics(frame))));
    Object.assign(this, { frames, clouds, range_m, gridSpacing_m: roundUpStep(range_m / 5) });
    const heights_m = clouds.flatMap(({ points }) =>
      [...points.filter((z, index) => index % (4 * GROUND_SAMPLE_STRIDE) === 2 &&
        !Number.isNaN(z))]);
    this.ground_m = heights_m.sort((a, b) => a - b)[Math.floor(heights_m.length / 20)] ?? 0;
    this.requestDraw();
    return this.gridSpacing_m;
  }

  requestDraw() {
    if (!this.isDrawPending) requestAnimationFrame(() => this.draw());
    this.isDrawPending = true;
  }

  draw() {
    const { canvas, frames, clouds, range_m } = this, pixelRatio = Math.min(devicePixelRatio, 2);
    const width = (canvas.width = canvas.clientWidth * pixelRatio | 0);
    const height = (canvas.height = canvas.clientHeight * pixelRatio | 0);
    this.isDrawPending = false;
    if (!clouds.length || !width) return;
    const extrinsics = getExtrinsics(frames[0]);
    const center = [0, 1, 2].map((i) => extrinsics[i][3] + range_m * extrinsics[i][2]);
    const yaw = this.yaw +
      Math.atan2(extrinsics[1][2] - extrinsics[1][1], extrinsics[0][2] - extrinsics[0][1]);
    const [cos, sin, cosPitch, sinPitch] =
      [yaw, this.pitch].flatMap((a) => [Math.cos(a), Math.sin(a)]);
    const axes = [
      [sin, -cos, 0], [-sinPitch * cos, -sinPitch * sin, -cosPitch],
        [cosPitch * cos, cosPitch * sin, -sinPitch],
    ];
    const focal_px = 1.1 * Math.min(width, height), distance_m = this.distance * range_m;
    const offset = [0, 0, 0], projected = [0, 0, 0]; // reused, to avoid allocations
    const project = (x, y, z) => {
      offset[0] = x - center[0], offset[1] = y - center[1], offset[2] = z - center[2];
      projected[2] = dot(axes[2], offset) + distance_m;
      projected[0] = width / 2 + (focal_px * dot(axes[0], offset)) / projected[2];
      projected[1] = height / 2 + (focal_px * dot(axes[1], offset)) / projected[2];
      return projected[2] > 0.05 * range_m;
    };

    const buffer = new ImageData(width, height), pixels = new Uint32Array(buffer.data.buffer);
    const zBuffer = new Float32Array(width * height).fill(Infinity);
    for (const { points, colors } of clouds) {
      for (let index = 0; index < colors.length; index++) {
        if (!project(points[4 * index], points[4 * index + 1], points[4 * index + 2])) continue;
        const side =
          Math.min(Math.ceil(0.7 + (focal_px * points[4 * index + 3]) / projected[2]), 8);
        const left = Math.round(projected[0] - side / 2), top = Math.round(projected[1] - side / 2);
        for (let y = Math.max(top, 0); y < Math.min(top + side, height); y++) {
          for (let x = Math.max(left, 0); x < Math.min(left + side, width); x++) {
            if (projected[2] >= zBuffer[y * width + x]) continue;
            zBuffer[y * width + x] = projected[2];
            pixels[y * width + x] = colors[index];
          }
        }
      }
    }
    const context = canvas.getContext("2d");
    context.putImageData(buffer, 0, 0);
    const stroke = (color, lines) => {
      context.strokeStyle = getComputedStyle(canvas).getPropertyValue(`--${color}`);
      context.lineWidth = pixelRatio;
      context.beginPath();
      for (const ends of lines) {
        const [from, to] = ends.map((end) => project(...end) && projected.slice(0, 2));
        if (from && to) context.moveTo(...from), context.lineTo(...to);
      }
      context.stroke();
    };
    stroke("blue", frames.flatMap((frame) => this.getFrustumLines(frame)));
    context.globalCompositeOperation = "destination-over";
    stroke("gray", this.getGridLines(center));
  }

  getFrustumLines(frame) {
    const { size_px, focal_px } = frame.thumbnail.depth, extrinsics = getExtrinsics(frame);
    const [halfWidth, halfHeight] = size_px.map((side, axis) => side / 2 / focal_px[axis]);
    const toBaseFrame = (point) =>
      [0, 1, 2].map((i) => 0.12 * this.range_m * dot(extrinsics[i], point) + extrinsics[i][3]);
    const corners = [[-1, -1], [1, -1], [1, 1], [-1, 1]].map(([x, y]) =>
      toBaseFrame([x * halfWidth, y * halfHeight, 1]));
    return corners.flatMap((corner, i) =>
      [[toBaseFrame([0, 0, 0]), corner], [corner, corners.at(i - 1)]]);
  }

  getGridLines(center) {
    const { gridSpacing_m, ground_m } = this;
    const [xs, ys] = [0, 1].map((axis) =>
      computeTicks(center[axis] - 1.5 * this.range_m, center[axis] + 1.5 * this.range_m,
        gridSpacing_m));
    return xs.flatMap((x, i) => ys.flatMap((y, j) => [
      [[x, y, ground_m], [xs[i + 1] ?? x, y, ground_m]],
      [[x, y, ground_m], [x, ys[j + 1] ?? y, ground_m]],
    ]));
  }
}
