"""Compiles every kernel for five real GPUs, and inspects attention's machine code.

Usage: compile_kernels.py BUILD_FOLDER CUDA_ROOT ROCM_ROOT [TARGET...]
"""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

BUILD, CUDA, ROCM = map(Path, sys.argv[1:4])
TARGETS = sys.argv[4:] or ["sm_80", "sm_90", "gfx90a", "gfx942", "pvc"]
SPILL_FREE_HEAD = 128


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        raise RuntimeError((done.stdout + done.stderr)[:2000])
    return done.stdout + done.stderr


def compile_at_run_time(library, prefix, source, options, product):
    """NVRTC and hipRTC have the same calls. Returns the product and the log."""
    compiler = ctypes.CDLL(str(library))
    program = ctypes.c_void_p()

    def fetch(what):
        size = ctypes.c_size_t()
        compiler[f"{prefix}Get{what}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        compiler[f"{prefix}Get{what}"](program, buffer)
        return buffer.raw[:-1]

    create = compiler[f"{prefix}CreateProgram"]
    create(ctypes.byref(program), source.read_bytes(), b"firn.cu", 0, None, None)
    words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    if compiler[f"{prefix}CompileProgram"](program, len(options), words) != 0:
        raise RuntimeError(fetch("ProgramLog").decode()[:2000])
    return fetch(product), fetch("ProgramLog").decode()


# Each returns whether there is a matrix instruction, and how much is spilled or kept in memory.
def compile_for_nvidia(source, target):
    options = [f"--gpu-architecture={target}", "--ptxas-options=-v"]
    ptx, log = compile_at_run_time(CUDA / "lib64/libnvrtc.so", "nvrtc", source, options, "PTX")
    figures = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)
    assert figures, log
    return b"mma.sync" in ptx, sum(map(int, figures))


def compile_for_amd(source, target):
    options = [f"--offload-arch={target}", "-O3"]
    code, _ = compile_at_run_time(ROCM / "lib/libhiprtc.so", "hiprtc", source, options, "Code")
    binary = source.with_suffix(".elf")
    binary.write_bytes(code)
    notes = run("llvm-readelf", "--notes", binary)
    figures = re.findall(r"(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", notes)
    assert figures, notes
    # The disassembler may be older than the GPU, so this looks for the instruction's encoding.
    opcode = {"gfx90a": 0x67, "gfx942": 0x61}[target]
    words = re.findall(r" (\w{8})", run("llvm-objdump", "-s", "-j", ".text", binary))
    return f"{0x80 | opcode:02x}d3" in {word[4:] for word in words}, sum(map(int, figures))


def compile_for_intel(source, target):
    folder = source.with_suffix("")
    folder.mkdir()
    options = "-cl-intel-greater-than-4GB-buffer-required"
    options += " -cl-intel-256-GRF-per-thread" * ("-matrix-" in source.name)
    dumps = os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCurrentDir": "1"}
    command = ["ocloc", "compile", "-file", source, "-device", target, "-options", options]
    run(*command, cwd=folder, env=dumps)
    # The compiler may try again, under a name with _1_; the last attempt is what runs.
    attempts = sorted(folder.glob("*.asm"), key=lambda path: "_1_" in path.name)
    code = "".join({path.name[-8:]: path.read_text() for path in attempts}.values())
    assert "numGRF" in code
    return "dpas" in code, sum(map(int, re.findall(r"spill size (\d+)", code)))


def check(source):
    target = source.parent.name
    compilers = {"s": compile_for_nvidia, "g": compile_for_amd, "p": compile_for_intel}
    try:
        has_matrix, spilled = compilers[target[0]](source, target)
    except RuntimeError as error:
        return f"{target} {source.stem}: {error}"
    if has_matrix != ("-matrix-" in source.name):
        return f"{target} {source.stem}: matrix instructions: {has_matrix}"
    head = int(re.search(r"head(\d+)", source.name)[1])
    if has_matrix and head <= SPILL_FREE_HEAD and spilled:
        return f"{target} {source.stem}: spills {spilled}"
    return None


def main(folder):
    # The module links to the driver, which a machine without a GPU has only as a stub.
    (folder / "libcuda.so.1").symlink_to(CUDA / "lib64/stubs/libcuda.so")
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    for target in TARGETS:
        (folder / target).mkdir()
        run(BUILD / "tests/write_kernels", target, folder / target, env=environment)
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(check, sorted(folder.glob("*/*.cl"))))
    faults = [result for result in results if result]
    print(*faults, f"{len(results) - len(faults)} passed, {len(faults)} failed", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
