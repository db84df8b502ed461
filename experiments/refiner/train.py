"""Trains the refiner on rendered scenes for a fixed time."""

import argparse
import itertools
import math
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.pool import Pool
from pathlib import Path

import torch
from torch import Tensor

from . import layout
from .loss import compute_error_sums, compute_loss
from .network import Inputs, Outputs, Refiner
from .optimizer import Optimizer
from .scenes import sample_scenes
from .stream import ScenePool, SequenceStream
from .vectors import Array
from .weights import load_weights, save_weights

SYNC_INTERVAL = 16  # steps between two synchronizations with the host, on CUDA
POOL_CHUNK_COUNT = 64
WARMUP_STEP_COUNT = 200
DECAY_FRACTION = 0.7  # of the schedule, in which the learning rate falls linearly to 0
TRAINING_SEED, VALIDATION_SEED = 1, 2


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("output_directory", type=Path, help="receives refiner.safetensors and state.pt")
    add("--seconds", type=float, required=True, help="length of the schedule, without start-up")
    add("--initial-weights", type=Path, help="a safetensors file, which may have fewer channels")
    add(
        "--timeout",
        type=float,
        default=math.inf,
        help="stop this many seconds after start-up began",
    )
    add("--resume", type=Path, help="the state.pt of a run that reached its --timeout")
    add("--batch-size", type=int, default=24)
    add("--height", type=int, default=256, help="a multiple of 32, at least 64")
    add("--width", type=int, default=384, help="a multiple of 32, at least 64")
    add("--workers", type=int, default=4, help="processes that sample scenes")
    add("--log-interval", type=float, default=45, help="seconds between validations and saves")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.device_count() else "cpu", choices=["cpu", "cuda"])
    add("--no-cuda-graph", action="store_true", help="launch the step's kernels one by one")
    add("--cudnn-benchmark", action="store_true", help="time convolution algorithms at start-up")
    arguments = parser.parse_args(argv)
    if any(size % 32 or size < 64 for size in (arguments.height, arguments.width)):
        parser.error("--height and --width must be multiples of 32, and at least 64")
    if min(arguments.seconds, arguments.batch_size, arguments.workers) <= 0:
        parser.error("--seconds, --batch-size and --workers must be positive")
    return arguments


def generate_chunks(
    workers: Pool, arguments: argparse.Namespace, first_step: int
) -> Iterator[dict[str, Array] | None]:
    """Yield chunks of scenes. After the first, yield None instead of waiting for a worker."""
    sizes = 8 * arguments.batch_size, arguments.height, arguments.width
    requests = (
        workers.apply_async(sample_scenes, ((TRAINING_SEED, arguments.seed, first_step, i), *sizes))
        for i in itertools.count()
    )
    pending = deque(itertools.islice(requests, 2 * arguments.workers))
    pending[0].wait()
    while True:
        if pending[0].ready():
            pending.append(next(requests))
            yield pending.popleft().get()
        else:
            yield None


def run_model(model: Refiner, inputs: Inputs) -> Outputs:
    device = inputs.images.device.type
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
        outputs: Outputs = model(*inputs)
    return outputs


def run_step(
    model: Refiner, optimizer: Optimizer, stream: SequenceStream, loss_sum: Tensor
) -> None:
    """Train on the rendered frame of `stream`, without synchronizing with the host."""
    inputs, targets = stream.build_batch()
    outputs = run_model(model, inputs)
    loss = compute_loss(inputs, outputs, targets)
    optimizer.apply_gradients(torch.autograd.grad(loss, optimizer.parameters))
    stream.store_outputs(outputs)
    loss_sum.add_(loss.detach())


def capture_step(step: Callable[[], None]) -> Callable[[], None]:
    """Warm `step` up, and return a function that replays it as a CUDA graph."""
    side_stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side_stream):
        step()
    torch.cuda.synchronize()
    return graph.replay


@torch.no_grad()
def validate_model(model: Refiner, pool: ScenePool, shape: tuple[int, int, int]) -> str:
    """Return the error statistics on the same held-out sequences at every call."""
    stream = SequenceStream(pool, shape, torch.Generator(pool.device).manual_seed(VALIDATION_SEED))
    totals: dict[str, Tensor] = {}
    model.eval()
    for _ in range(2 * layout.FRAME_COUNT):
        stream.render_next_frame()
        inputs, targets = stream.build_batch()
        outputs = run_model(model, inputs)
        stream.store_outputs(outputs)
        for name, sums in compute_error_sums(inputs, outputs, targets).items():
            totals[name] = sums + totals.get(name, 0)
    model.train()
    return " ".join(f"{name}={float(sums[0] / sums[1]):.4f}" for name, sums in totals.items())


def save_checkpoint(
    model: Refiner, optimizer: Optimizer, elapsed_s: float, directory: Path
) -> None:
    save_weights(model, directory / "refiner.safetensors")
    state = {"model": model.state_dict(), "optimizer": optimizer.state, "elapsed_s": elapsed_s}
    torch.save(state, directory / "state.tmp")
    (directory / "state.tmp").replace(directory / "state.pt")


def restore_checkpoint(model: Refiner, optimizer: Optimizer, path: Path) -> float:
    """Load the state at `path`, and return the seconds of the schedule that it has used."""
    state = torch.load(path, map_location="cpu")
    model.load_state_dict(state["model"])
    for name, tensor in optimizer.state.items():
        tensor.copy_(state["optimizer"][name])
    return float(state["elapsed_s"])


def train_model(arguments: argparse.Namespace, workers: Pool) -> None:
    launch_s, device = time.monotonic(), torch.device(arguments.device)
    shape, is_cuda = (
        (arguments.batch_size, arguments.height, arguments.width),
        device.type == "cuda",
    )

    def log_message(message: str) -> None:
        print(f"{time.monotonic() - launch_s:6.1f} s  {message}", flush=True)

    torch.manual_seed(arguments.seed)
    model = Refiner()
    if arguments.initial_weights:
        load_weights(model, arguments.initial_weights)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = Optimizer(model)
    elapsed_s = restore_checkpoint(model, optimizer, arguments.resume) if arguments.resume else 0.0
    step_count = int(optimizer.state["step_count"])
    torch.manual_seed(arguments.seed + step_count)

    chunks = generate_chunks(workers, arguments, step_count)
    chunk = next(chunk for chunk in chunks if chunk is not None)
    pool = ScenePool(chunk, POOL_CHUNK_COUNT * len(chunk["length"]), device)
    held_out = sample_scenes((VALIDATION_SEED,), 8 * shape[0], *shape[1:])
    validation_pool = ScenePool(held_out, 8 * shape[0], device)
    stream, loss_sum = SequenceStream(pool, shape), torch.zeros((), device=device)
    stream.render_next_frame()
    log_message("compiled the renderer")
    log_message(f"held out: {validate_model(model, validation_pool, shape)}")

    def run_eager_step() -> None:
        run_step(model, optimizer, stream, loss_sum)

    has_graph = is_cuda and not arguments.no_cuda_graph
    step = capture_step(run_eager_step) if has_graph else run_eager_step
    log_message(f"training on {device}, CUDA graph: {has_graph}")
    loss_sum.zero_()
    logged_s, logged_step_count = time.monotonic(), step_count
    start_s, is_finished = logged_s - elapsed_s, False
    while not is_finished:
        decay = max(1 - elapsed_s / arguments.seconds, 0) / DECAY_FRACTION
        optimizer.rate_factor.fill_(min((step_count + 1) / WARMUP_STEP_COUNT, 1, decay))
        for _ in range(SYNC_INTERVAL if is_cuda else 1):
            stream.render_next_frame()
            step()
            step_count += 1
        total_loss = float(loss_sum)  # waits for the device, so that the clock follows it
        if (new_chunk := next(chunks)) is not None:
            pool.add_chunk(new_chunk)
        now_s = time.monotonic()
        elapsed_s = now_s - start_s
        is_finished = elapsed_s >= arguments.seconds or now_s - launch_s >= arguments.timeout
        if is_finished or now_s - logged_s >= arguments.log_interval:
            count = step_count - logged_step_count
            log_message(
                f"step={step_count} progress={elapsed_s / arguments.seconds:.2f} "
                f"loss={total_loss / count:.4f} "
                f"samples_per_s={count * shape[0] / (now_s - logged_s):.0f} "
                f"scenes={pool.added_count} skipped={int(optimizer.state['skipped_count'])}"
            )
            save_checkpoint(model, optimizer, elapsed_s, arguments.output_directory)
            log_message(f"held out: {validate_model(model, validation_pool, shape)}")
            loss_sum.zero_()
            logged_s, logged_step_count = time.monotonic(), step_count


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    if arguments.device == "cuda":
        torch.backends.cudnn.benchmark = arguments.cudnn_benchmark
        torch.set_float32_matmul_precision("high")
    # The workers are forked before CUDA is initialized, and use NumPy alone.
    with multiprocessing.get_context("fork").Pool(arguments.workers) as workers:
        train_model(arguments, workers)


if __name__ == "__main__":
    main()
