"""llama.cpp, with its fastest settings. It does not sample, so it has no results to check."""

import json
import logging
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median

from benchmarks.sides import base
from benchmarks.sides.base import Setup, Team, wall_seconds
from benchmarks.works import Decode, Prefill, Trial
from greta.hardware.cpu import usable_cores

_GPU_BATCH = 2048  # llama.cpp's ubatch. Its default, 512, leaves a large GPU idle.
_DEEPEST_WITHOUT_FLASH = 8192  # tokens. At 32,768, timing both ways takes minutes on an H200.
_AS_ON_A_RADEON = {"GGML_VK_DISABLE_COOPMAT2": "1"}  # That extension is NVIDIA's alone.
_VARIABLES = {
    base.LLAMA_CPP_KHR: _AS_ON_A_RADEON,
    base.LLAMA_CPP_PLAIN: _AS_ON_A_RADEON | {"GGML_VK_DISABLE_COOPMAT": "1"},
}


class LlamaCpp(Team):
    """Trials of one model and depth, through `llama-bench`, else the llama-cpp-python package."""

    opens_gpu = False

    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__(setup, trials)
        self._version = ""
        self._runs: dict[Trial, list[list[float]]] = {}
        os.environ |= _VARIABLES.get(trials[0].side, {})  # A team has a process of its own.
        if not setup.llama_bench:
            if trials[0].side == base.LLAMA_CPP_HOST_EXPERTS:
                raise RuntimeError("give --llama-bench, which can keep experts on the CPU")
            self._version = f"llama-cpp-python {_package(setup).__version__}"
        model = trials[0].work.model
        formats = [model.format]
        if model.format == "bf16":  # llama.cpp's GPU kernels are written mainly for F16.
            formats = ["f16", "bf16"] if setup.kind == "cpu" else ["f16"]
        self._files = [replace(model, format=format).file(setup.scratch) for format in formats]

    @staticmethod
    def memory(trials: Sequence[Trial]) -> int:
        return 0

    def prepare(self, trial: Trial) -> None:
        """Loading a model takes the device's memory, so it waits for this team's turn."""

    def seconds(self, trial: Trial) -> Iterator[float]:
        return self._by_program(trial) if self.setup.llama_bench else self._by_package(trial.work)

    def versions(self) -> dict[str, str]:
        return {"llama.cpp": self._version} if self._version else {}

    def _by_program(self, trial: Trial) -> Iterator[float]:
        """The first call runs llama-bench for all of the team's trials."""
        if not self._runs:
            self._runs = {trial: [] for trial in self.trials}
            for file in self._files:
                self._run_program(file)
        if not self._runs[trial]:
            raise RuntimeError("llama.cpp gave no figure")
        return iter(min(self._runs[trial], key=median))

    def _by_package(self, work: Prefill | Decode) -> Iterator[float]:
        for seconds in self._loaded:
            seconds(work if isinstance(work, Prefill) else replace(work, tokens=4))
        while True:
            yield min(seconds(work) for seconds in self._loaded)

    @cached_property
    def _loaded(self) -> list[Callable[[Prefill | Decode], float]]:
        return list(map(self._load, self._files))

    def _run_program(self, file: Path) -> None:
        setup, (side, first) = self.setup, self.trials[0]
        wanted = {
            (work.tokens, 0) if isinstance(work, Prefill) else (0, work.tokens): Trial(side, work)
            for _, work in self.trials
        }
        prompts, answers = (",".join(map(str, set(counts))) for counts in zip(*wanted, strict=True))
        options = {"-m": file, "-p": prompts, "-n": answers, "-d": first.depth, "-o": "json"}
        only_flash = setup.has_graphs or first.depth > _DEEPEST_WITHOUT_FLASH
        options |= {"-r": setup.repeats, "-fa": "1" if only_flash else "0,1"}
        if setup.kind == "cpu":
            options |= {"-ngl": 0, "-t": usable_cores()}
        else:
            options |= {"-ngl": 99, "-ub": _GPU_BATCH}
        if side == base.LLAMA_CPP_HOST_EXPERTS:
            options |= {"-ncmoe": first.model.shape.layers, "-t": usable_cores()}
        done = subprocess.run(
            [setup.llama_bench, *(str(word) for option in options.items() for word in option)],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"llama-bench ended with {done.returncode}: {done.stderr[-1000:]}")
        for run in json.loads(done.stdout):
            if setup.kind != "cpu" and not (
                run["gpu_info"] and setup.kind in run["backends"].lower()
            ):
                raise RuntimeError(f"llama-bench has no {setup.kind} GPU: {done.stderr[-1000:]}")
            self._version = f"build {run['build_number']} ({run['backends']})"
            trial = wanted[run["n_prompt"], run["n_gen"]]
            self._runs[trial].append([nanoseconds / 1e9 for nanoseconds in run["samples_ns"]])

    def _load(self, file: Path) -> Callable[[Prefill | Decode], float]:
        """Load a model for the life of the process, and return a function that times one run."""
        api = _package(self.setup)
        api.llama_backend_init()
        loading, settings = api.llama_model_default_params(), api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = max(w.depth + w.tokens for _, w in self.trials)
        settings.n_threads = settings.n_threads_batch = usable_cores()
        settings.flash_attn_type = 1
        if self.setup.kind == "cpu":
            loading.n_gpu_layers, settings.op_offload = 0, False
        else:
            loading.n_gpu_layers, settings.n_ubatch = 99, _GPU_BATCH
        model = api.llama_model_load_from_file(bytes(file), loading)
        if not (context := model and api.llama_init_from_model(model, settings)):
            raise RuntimeError(f"llama.cpp could not load {file}")

        def feed(width: int, steps: int) -> None:
            ids = (api.llama_token * width)(*(i % 1000 for i in range(width)))
            for _ in range(steps):
                if api.llama_decode(context, api.llama_batch_get_one(ids, width)):
                    raise RuntimeError("llama_decode failed")
                api.llama_synchronize(context)

        def seconds(work: Prefill | Decode) -> float:
            api.llama_memory_clear(api.llama_get_memory(context), False)
            feed(work.depth, steps=work.depth > 0)
            size = (work.tokens, 1) if isinstance(work, Prefill) else (1, work.tokens)
            return wall_seconds(partial(feed, *size))

        return seconds


def _package(setup: Setup):
    try:
        import llama_cpp
    except ImportError:
        raise RuntimeError("give --llama-bench, or install llama-cpp-python") from None
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    backends = llama_cpp.llama_print_system_info().decode().lower()
    if f"{setup.kind} :" not in backends:
        raise RuntimeError(f"llama-cpp-python is not built for {setup.kind}; give --llama-bench")
    return llama_cpp
