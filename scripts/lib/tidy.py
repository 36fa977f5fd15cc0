"""Runs clang-tidy once on each tracked source file. Usage: tidy.py BUILD_FOLDER JOBS [FILE...]"""

import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = ["*.c", "*.cc", "*.cu", "*.hip"]
# nvcc's own flags mean nothing to clang, so only the include paths and macros are kept.
CUDA_FLAGS = ["-xcuda", "-std=c++20", "--cuda-host-only", "--cuda-gpu-arch=sm_90a", "-w"]


def tracked_sources() -> list[Path]:
    listing = subprocess.check_output(["git", "ls-files", "-z", *SOURCES], text=True)
    return [Path(name).resolve() for name in listing.split("\0") if name]


def by_nvcc(command: str) -> bool:
    return " -x cu " in command


def flags_for_clang(source: Path, command: list[str]) -> list[str]:
    if by_nvcc(" ".join(command)):
        return CUDA_FLAGS + [flag for flag in command if flag.startswith(("-I", "-D"))]
    # Clang cannot read GCC's precompiled headers, and without them it notices a missing #include.
    if "-include" in command:
        at = command.index("-include")
        command = command[:at] + command[at + 2 :]
    # Warnings are the compiler's business, and each compiler has its own.
    return [flag for flag in command[1:] if not flag.startswith("-W") and flag != str(source)]


def check(source: Path, entry: dict[str, str]) -> bool:
    flags = flags_for_clang(source, shlex.split(entry["command"]))
    done = subprocess.run(
        ["clang-tidy-22", "--quiet", str(source), "--", *flags],
        cwd=entry["directory"],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    build, jobs, *only = sys.argv[1:]
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    # Of several commands for a file the last counts, and a host compiler's suits clang best.
    commands.sort(key=lambda entry: not by_nvcc(entry["command"]))
    entries = {Path(entry["file"]).resolve(): entry for entry in commands}
    sources = [Path(name).resolve() for name in only] or tracked_sources()
    built = [source for source in sources if source in entries]
    with ThreadPoolExecutor(int(jobs)) as pool:
        passed = sum(pool.map(lambda source: check(source, entries[source]), built))
    for source in sorted(set(sources) - set(built)):
        print(f"not checked, as this build has no command for it: {source.relative_to(Path.cwd())}")
    print(f"clang-tidy: {passed} of {len(built)} files are clean")
    return 0 if built and passed == len(built) else 1


if __name__ == "__main__":
    sys.exit(main())
