"""`python -m benchmarks JOB [options]`, which imports the job's runner and no other."""

import argparse
import importlib
import sys

import benchmarks

JOBS = {  # each is the module of that name in runners/, with "_" for "-"
    "demo": "train a deep ResNet on digits, plain and with memsaver",
    "finetune": "fine-tune distilgpt2 through Keras, on TensorFlow or JAX",
    "programs": "the default's saving and predictions on twenty everyday programs",
    "first-call": "the time of the first call, with an empty cache and a filled one",
    "torch-compare": "PyTorch: peak, time, exactness and the longest sequence, on a GPU or a CPU",
    "torch-finetune": "PyTorch: fine-tune a pretrained model plain, by TRL and with memsaver",
    "torch-largest": "PyTorch: the largest image and volume that train within a limit",
    "jax-gpu": "peak, time and largest sizes on a GPU, or compiled for an H100",
    "tf-compare": "methods side by side, or a sweep of budgets",
    "plot": "draw the sweeps that tf-compare saved",
    "tf-gpu": "peak, time and largest sizes on a GPU",
    "tf-h100": "peaks of steps that are compiled for an H100 and not run",
    "tf-export": "write each method's step as StableHLO",
    "tf-run-exported": "run and time those steps with JAX alone",
    "tf-budgets": "whether budgets hold on many kinds of model",
    "tf-ablation": "what each search, heuristic and pass buys",
    "tf-refit": "fit the CPU's op rates or the allowance for XLA again",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        usage="%(prog)s JOB [options]",
        description=benchmarks.__doc__,
        epilog="\n".join(["jobs:", *(f"  {job:17}{summary}" for job, summary in JOBS.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("job", choices=JOBS, metavar="JOB", help="each has a --help of its own")
    job = parser.parse_args(argv[:1]).job
    runner = importlib.import_module(f"benchmarks.runners.{job.replace('-', '_')}")
    return runner.main(argv[1:]) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
