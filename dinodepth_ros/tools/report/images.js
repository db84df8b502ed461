// Decodes the thumbnails of encoding.py, and draws images and depth.

async function decodeImage(base64) {
  if (!base64) return null;
  const image = new Image();
  image.src = `data:image/jpeg;base64,${base64}`;
  await image.decode();
  return image;
}

// Returns meters in row-major order: NaN is unknown, Infinity too far and -Infinity too near.
async function decodeDepth(depth) {
  if (!depth) return null;
  const bytes = Uint8Array.from(atob(depth.data), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const deltas = new Int16Array(await new Response(stream).arrayBuffer());
  const [minDepth_m, logStep] = depth.quantization, sentinels = [NaN, Infinity, -Infinity];
  let code = 0;
  return Float32Array.from(deltas, (delta) =>
    sentinels[(code += delta)] ?? minDepth_m * Math.exp(code * logStep));
}

// A wide lens's periphery has the same fields as a thumbnail.
async function decodeFrame(thumbnail) {
  const [image, preview, depth_m, periphery] = await Promise.all([
    decodeImage(thumbnail.image), decodeImage(thumbnail.preview), decodeDepth(thumbnail.depth),
    thumbnail.periphery && decodeFrame(thumbnail.periphery),
  ]);
  return { thumbnail, image, preview, depth_m, periphery };
}

function drawImage(canvas, image) {
  Object.assign(canvas, { width: image.width, height: image.height });
  canvas.getContext("2d").drawImage(image, 0, 0);
}

// Colors map log depth, with the same range in every frame.
function drawDepth(canvas, frame, [near_m, far_m], palette) {
  const [width, height] = frame.thumbnail.depth.size_px, pixels = new ImageData(width, height);
  const gain = (palette.length - 1) / Math.log(far_m / near_m);
  frame.depth_m.forEach((z_m, index) => {
    const level = Math.round(gain * Math.log(Math.min(Math.max(z_m, near_m), far_m) / near_m));
    const gray = z_m === Infinity ? 0 : z_m < 0 ? 255 : 110;
    pixels.data.set(Number.isFinite(z_m) ? palette[level] : [gray, gray, gray], 4 * index);
    pixels.data[4 * index + 3] = 255;
  });
  Object.assign(canvas, { width, height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
}

// Returns the median over the thumbnails of their near and far depth, with a margin.
function computeDepthRange(thumbnails) {
  const ranges = thumbnails.map((thumbnail) => thumbnail.depth?.range_m).filter(Boolean);
  if (!ranges.length) return [1, 10];
  const getMedian = (side) => ranges.map((r) => r[side]).sort((a, b) => a - b)[ranges.length >> 1];
  return [0.9 * getMedian(0), 1.1 * getMedian(2)];
}

// `u` and `v` are fractions of the image's width and height.
function formatDistance(frame, u, v) {
  const [width, height] = frame.thumbnail.depth.size_px;
  const toIndex = (fraction, side) => Math.min(Math.max(Math.floor(fraction * side), 0), side - 1);
  const z_m = frame.depth_m[toIndex(v, height) * width + toIndex(u, width)];
  if (Number.isFinite(z_m)) return `${formatMeters(z_m)} ahead of the camera`;
  return z_m > 0 ? "sky, or beyond max_range" : z_m < 0 ? "nearer than min_range" : "unknown";
}
