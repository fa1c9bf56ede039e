"""Targets as users write them, in TVM's spelling."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tunecli.errors import TargetError
from tunecli.suggestions import suggestion
from tunecli.targets.cpu.features import named_features, probe_features
from tunecli.targets.cpu.host import host_target, is_host_platform, why_not_runnable
from tunecli.targets.target import CpuTarget, CudaTarget, Target

MOST_THREADS = 1024
_LONGEST_TEXT = 2000
_OPTIONS = {"llvm": ("mcpu", "mtriple", "mattr", "num-cores"), "cuda": ("arch",)}
_EXAMPLES = "such as 'llvm', 'llvm -mcpu=haswell -num-cores=4' or 'cuda -arch=sm_90'"
_OPTION = re.compile(r" --?([a-z][a-z0-9_-]*)(?:=| (?!-))([^ ]+)")
_NAME = r"[a-z0-9][a-z0-9._-]*"
_TRIPLE = re.compile(
    r"(?P<architecture>x86_64|amd64|aarch64|arm64)"
    r"(?:(?:-(?:unknown|pc|none))?-linux(?:-(?P<abi>gnu|musl|android\d*))?"
    r"|-apple-(?P<apple>darwin|macosx?)[0-9.]*)?"
)
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_BASELINES = {"x86_64": ("x86-64", "sse2"), "aarch64": ("generic", "neon")}
_PORTABLE = {
    "x86_64": (
        ("x86-64-v2", ""),
        ("x86-64-v3", ""),
        ("x86-64-v3", "+avxvnni"),
        ("x86-64-v4", ""),
        ("x86-64-v4", "+avx512vnni"),
        ("x86-64-v4", "+avx512vnni,+avx512bf16"),
    ),
    "aarch64": (("generic", ""), ("generic", "+dotprod"), ("generic", "+dotprod,+i8mm,+bf16")),
}
"""The CPUs and attributes that `portable` stands for: each vector width and each dot product."""


def parse_target(text: str = "llvm", threads: int | None = None) -> Target:
    """The target that `--target` and `--threads` name. What they leave out is detected."""
    kind, options = split_target(text, threads)
    return _cpu_target(options) if kind == "llvm" else _cuda_target(options)


def parse_targets(texts: Iterable[str], threads: int | None = None) -> tuple[Target, ...]:
    """The distinct targets of one file. Any text may be `portable`, with the options of `llvm`."""
    targets: list[Target] = []
    for text in texts:
        kind, *rest = text.split(maxsplit=1) or [""]
        if kind.lower() == "portable":
            targets += _portable_targets(split_target(" ".join(["llvm", *rest]), threads)[1])
        else:
            targets.append(parse_target(text, threads))
    distinct = tuple(dict.fromkeys(targets))
    if not distinct:
        raise TargetError(f"no target is named; give one {_EXAMPLES}")
    if len(distinct) > 1 and not all(target.host_threads for target in distinct):
        raise TargetError("only CPU targets can share a file; compile for a GPU on its own")
    return distinct


def split_target(text: str, threads: int | None = None) -> tuple[str, dict[str, str]]:
    """A target's kind and options, checked as far as can be without knowing the machine."""
    if len(text) > _LONGEST_TEXT:
        raise TargetError(f"the target is over {_LONGEST_TEXT} characters; give one {_EXAMPLES}")
    tidy = re.sub(r" ?([=,]) ?", r"\1", " ".join(text.lower().split()))
    kind = tidy.partition(" ")[0]
    if kind == "portable":
        raise TargetError(
            f"portable stands for several targets, which only compile takes; give one {_EXAMPLES}"
        )
    if kind not in _OPTIONS:
        hint = suggestion(kind, _OPTIONS, " (did you mean {}?)")
        raise TargetError(f"unknown target {kind!r}{hint}; give one {_EXAMPLES}")
    options: dict[str, str] = {}
    rest = tidy.removeprefix(kind)
    while rest:
        match = _OPTION.match(rest)
        if not match:
            raise TargetError(
                f"cannot read {rest.strip()!r} in the target; write options as -name=value, "
                f"in a target {_EXAMPLES}"
            )
        _add_option(options, kind, match[1].replace("_", "-"), match[2])
        rest = rest[match.end() :]
    if threads is not None:
        if kind != "llvm":
            raise TargetError("--threads is for the llvm target; leave it out with cuda")
        _add_option(options, kind, "num-cores", str(threads))
    return kind, options


def target_text(target: Target) -> str:
    """The target in full, as `--target` takes it."""
    if isinstance(target, CudaTarget):
        return f"cuda -arch=sm_{target.capability}"
    words = ["llvm"]
    if not is_host_platform(target):
        words.append(f"-mtriple={target.triple.replace('-unknown', '')}")
    words.append(f"-mcpu={target.cpu}")
    if changes := _feature_changes(target):
        words.append(f"-mattr={','.join(changes)}")
    return " ".join([*words, f"-num-cores={target.threads}"])


def _add_option(options: dict[str, str], kind: str, name: str, value: str) -> None:
    if name not in _OPTIONS[kind]:
        hint = suggestion(name, _OPTIONS[kind], " (did you mean -{}?)")
        raise TargetError(
            f"the {kind} target has no option -{name}{hint}; "
            f"it takes {', '.join(f'-{option}' for option in _OPTIONS[kind])}"
        )
    if name == "num-cores":
        if not re.fullmatch(r"[0-9]{1,9}", value) or not 1 <= int(value) <= MOST_THREADS:
            raise TargetError(
                f"-num-cores (--threads) is {value!r}; give a whole number from 1 to {MOST_THREADS}"
            )
        value = str(int(value))
    if options.setdefault(name, value) != value:
        flag = "-num-cores (--threads)" if name == "num-cores" else f"-{name}"
        raise TargetError(f"{flag} is given as both {options[name]!r} and {value!r}; keep one")


def _cuda_target(options: Mapping[str, str]) -> CudaTarget:
    from tunecli.targets.cuda.devices import cuda_target

    if "arch" not in options:
        return cuda_target(None)
    match = re.fullmatch(r"sm_?([0-9]{2,3})", options["arch"])
    if not match:
        raise TargetError(f"cannot read -arch={options['arch']!r}; give one such as -arch=sm_90")
    return cuda_target(int(match[1]))


def _portable_targets(options: Mapping[str, str]) -> list[CpuTarget]:
    if options.keys() & {"mcpu", "mattr"}:
        raise TargetError("portable chooses its own -mcpu and -mattr; name the others as llvm")
    triple = _triple(options["mtriple"]) if "mtriple" in options else host_target(1).triple
    return [
        _cpu_target({**options, "mcpu": cpu, **({"mattr": attributes} if attributes else {})})
        for cpu, attributes in _PORTABLE[CpuTarget(triple, "", (), 1).architecture]
    ]


def _cpu_target(options: Mapping[str, str]) -> CpuTarget:
    host = target = host_target(int(options.get("num-cores", 0)))
    if "mtriple" in options:
        other = CpuTarget(_triple(options["mtriple"]), "", (), host.threads)
        if not is_host_platform(other):
            target = replace(other, cpu=_BASELINES[other.architecture][0])
    cpu = options.get("mcpu", "native")
    if not re.fullmatch(_NAME, cpu) or cpu == "help":
        raise TargetError(f"cannot read -mcpu={cpu!r}; give one of LLVM's names, such as haswell")
    if target is not host and options.get("mcpu") == "native":
        raise TargetError(f"this machine is not {target.triple}; name the CPU in place of native")
    changes = _attributes(options["mattr"]) if "mattr" in options else []
    if cpu != "native":
        target = replace(target, cpu=cpu)
    elif target is host:
        if not changes:
            return host
        changes = _feature_changes(host) + changes
    target = replace(target, features=_features(target, ",".join(changes)))
    if (needed := _BASELINES[target.architecture][1]) not in target.features:
        raise TargetError(f"kernels need {needed}, which this target lacks; change -mcpu or -mattr")
    if why_not_runnable(target):
        # This machine's caches say nothing about one that it cannot stand in for.
        return CpuTarget(target.triple, target.cpu, target.features, target.threads)
    return target


def _triple(text: str) -> str:
    match = _TRIPLE.fullmatch(text)
    if not match:
        raise TargetError(
            f"cannot generate code for -mtriple={text!r}; give x86_64 or aarch64 on Linux or "
            "macOS, such as aarch64-linux-gnu"
        )
    architecture = _ARCHITECTURES.get(match["architecture"], match["architecture"])
    if match["apple"]:
        return f"{architecture}-apple-darwin"
    return f"{architecture}-unknown-linux-{match['abi'] or 'gnu'}"


def _attributes(text: str) -> list[str]:
    attributes = text.split(",")
    for attribute in attributes:
        if not re.fullmatch(f"[+-]?{_NAME}", attribute) or attribute.endswith("help"):
            raise TargetError(
                f"cannot read {attribute!r} in -mattr; write it like -mattr=+fma,-avx512f"
            )
    return [name if name[0] in "+-" else f"+{name}" for name in attributes]


def _features(target: CpuTarget, attributes: str = "") -> tuple[str, ...]:
    host = host_target(1)
    if (target.triple, target.cpu, attributes) == (host.triple, host.cpu, ""):
        return probe_features(host.triple, host.cpu)
    if (target.cpu, attributes) in _PORTABLE[target.architecture]:
        return probe_features(target.triple, target.cpu, attributes)
    return named_features(target.triple, target.cpu, attributes)


def _feature_changes(target: CpuTarget) -> list[str]:
    """The `-mattr` that turns the features of the target's CPU into the target's own."""
    usual = _features(target)
    removed = [f"-{name}" for name in usual if name not in target.features]
    return removed + [f"+{name}" for name in target.features if name not in usual]
