"""Compile every Triton kernel for an H100, with no GPU, and print its registers and spills."""

import re
import subprocess
import tempfile
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import sca
from sca.tasks.colour.data.datasets import make_corpus
from sca.tasks.colour.model.backends.gpu import GpuSublayers
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.stack import BatchedTrainer

POINTER_TYPES = {torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}
compiled_names: set[str] = set()


def compile_kernel(kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
    """Replace `JITFunction.run`: specialise `args` as a launch would, then compile `kernel` without running it."""
    signature, constants, hints = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = POINTER_TYPES[value.dtype] if torch.is_tensor(value) else "i32"
        if parameter.name != "S" and (torch.is_tensor(value) or value % 16 == 0):
            hints[index,] = [["tt.divisibility", 16]]
    name = f"{kernel.__name__}{constants}"
    if name in compiled_names:
        return
    compiled_names.add(name)
    compiled = triton.compile(ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", 90, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    print(kernel.__name__, *re.findall(r"REG:\d+ STACK:\d+", usage), f"SHARED:{compiled.metadata.shared}")


if __name__ == "__main__":
    triton.JITFunction.run = compile_kernel
    for scale in ("paper", "fast"):
        recipe, cpu = sca.recipe(scale, task={"contexts": 1000}), torch.device("cpu")
        corpora = {recipe.task: make_corpus(recipe.task)}
        trainer = BatchedTrainer([Run(recipe=recipe, seed=0)], corpora, GpuSublayers(recipe.model, cpu), cpu)
        trainer.train_steps(1)
