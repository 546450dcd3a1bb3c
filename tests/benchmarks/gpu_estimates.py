"""What the compiler makes of each recipe's kernels, and the speeds that this implies. It needs no GPU.

python -m tests.benchmarks.gpu_estimates [--model NAME] [--gpu NAME]
"""

import argparse
from statistics import mean

from tests.compiled.estimates import estimated_seconds, least_seconds
from tests.compiled.report import compile_model
from tests.compiled.targets import CHUNK_ROWS, GPUS, MODELS, RECIPE_MODELS

_ROW = "{:<22}{:<42}{:>10}{:>8}{:>9}{:>9}{:>10}"


def shape_of(variant):
    shape = variant.constants
    if not variant.is_product:
        return ", ".join(f"{name.lower()} {shape[name]}" for name in ("WIDTH", "WINDOW") if shape.get(name))
    experts = f"{shape['EXPERTS']} x " if shape["EXPERTS"] > 1 else ""
    return f"{experts}{shape['OUTPUTS']} x {shape['INPUTS']}, tiles of {shape['ROWS']} rows"


def print_kernels(report):
    print(_ROW.format("kernel", "shape", "registers", "spilled", "in loop", "loop", "a weight"))
    for each in sorted(report.variants, key=lambda variant: (variant.name, shape_of(variant))):
        a_weight = f"{each.instructions_a_weight:.1f}" if each.is_product else ""
        counts = each.registers, each.spilled_bytes, each.loop_spills, each.loop_instructions or ""
        print(_ROW.format(each.name, shape_of(each), *counts, a_weight))


def print_speeds(report, gpu):
    layers, variants = report.decode[1:-1], report.variants
    launches, collectives = [each.count for each in layers], [len(each.collectives) for each in layers]
    print(f"A layer: {mean(launches):.1f} launches ({min(launches)} to {max(launches)}),", end=" ")
    print(f"of which {mean(collectives):.1f} are collectives.")
    for name, stages, rows in ("One stream", report.decode, 1), ("Prefill", report.prefill, CHUNK_ROWS):
        reading, multiplying = (rows / seconds for seconds in least_seconds(stages, variants, gpu))
        print(
            f"{name}: an estimated {rows / estimated_seconds(stages, variants, gpu):,.0f} tokens/s.", end=" "
        )
        print(f"Bandwidth allows {reading:,.0f}, and the tensor cores {multiplying:,.0f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, help="default: each recipe's")
    parser.add_argument("--gpu", choices=GPUS, help="default: the model's own")
    arguments = parser.parse_args()
    print(
        "`spilled` is in bytes. `in loop` counts the inner loop's instructions that touch those, and `loop` all."
    )
    for name in [arguments.model] if arguments.model else RECIPE_MODELS:
        gpu = arguments.gpu or MODELS[name].gpu
        print(f"\n{name} on {MODELS[name].ranks} x {gpu}", flush=True)
        report = compile_model(name, gpu)
        print_kernels(report)
        print_speeds(report, GPUS[gpu])


if __name__ == "__main__":
    main()
