"""Train a deep ResNet on scikit-learn's digits twice from one seed: plain, and with memsaver.

python -m benchmarks demo
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # that no GPU was found counts as an error

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import memsaver
from benchmarks.common import options, results, tf_measuring
from benchmarks.models import tf_workloads

BATCH = 128
CHANNELS = 24
TRAINING_IMAGES = 12 * BATCH


def digits() -> tuple[np.ndarray, np.ndarray]:
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    return (data.images[order, ..., None] / 16).astype("float32"), data.target[order]


def new_model(blocks: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    image = keras.Input((8, 8, 1))
    h = layers.Conv2D(CHANNELS, 3, padding="same")(image)
    for _ in range(blocks):
        h = tf_workloads.residual_block(h, CHANNELS)(h)
    h = layers.Dropout(0.1)(layers.ReLU()(layers.BatchNormalization()(h)))
    model = keras.Model(image, layers.Dense(10)(layers.Flatten()(h)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01), loss, metrics=["accuracy"])
    return model


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("--blocks", type=options.positive, default=14, help="default: 14")
    parser.add_argument("--epochs", type=options.positive, default=2, help="default: 2")
    options.add_json(parser)
    args = parser.parse_args(argv)

    x, y = (array[:TRAINING_IMAGES] for array in digits())
    runs = {
        "plain": new_model(args.blocks),
        "memsaver": memsaver.checkpoint_model(new_model(args.blocks)),  # the only difference
    }
    meters = {name: tf_measuring.FitMeter() for name in runs}

    print(f"A ResNet of {2 * args.blocks + 2} layers learns {len(x)} handwritten digits.")
    print("memsaver's first step makes the plan, and after an install compiles the planner too.\n")
    print(f"{'':26}{'plain':>12}{'memsaver':>12}", flush=True)
    for epoch in range(1, args.epochs + 1):  # in turns, so that both meet the same conditions
        logs = [
            model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=[meters[name]]).history
            for name, model in runs.items()
        ]
        if epoch == 1:
            show("loss, first step", [f"{meter.losses[0]:.4f}" for meter in meters.values()])
        show(f"loss, epoch {epoch}", [f"{log['loss'][0]:.4f}" for log in logs])
    show("training accuracy", [f"{log['accuracy'][0]:.1%}" for log in logs])

    plain = meters["plain"].row("plain")
    rows = [plain, saving := meters["memsaver"].row("memsaver", plain)]
    show("measured peak of a step", [f"{row.peak_bytes / results.MIB:.1f} MiB" for row in rows])
    # The runs take turns by epoch, so their steps form no pairs, as `Row.set_times` takes them to.
    saving.time_ratio = saving.seconds / plain.seconds
    show("median step time", [f"{1000 * row.seconds:.1f} ms" for row in rows])
    show("time of the first step", [f"{row.first_call_seconds:.1f} s" for row in rows])
    print(
        f"\n{plain.peak_bytes / saving.peak_bytes:.1f}x less memory "
        f"in {saving.time_ratio:.2f}x the time.\n"
        "The losses start equal, and may drift apart as training amplifies rounding.\n"
        f"{tf_measuring.route()}"
    )
    sizes, xla = {"batch": BATCH, "blocks": args.blocks}, bool(runs["plain"].jit_compile)
    result = results.Result(
        "digits", sizes, xla, tf_measuring.route(), tf_measuring.machine(), rows
    )
    results.save([result], args.json)


def show(title: str, cells: list[str]) -> None:
    print(f"{title:26}" + "".join(f"{cell:>12}" for cell in cells), flush=True)
