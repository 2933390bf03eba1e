"""`forerun bench`: finds the benchmark that was asked for, and imports only that."""

from importlib import import_module

from server.cli.errors import UsageError

# Each name's module, function and summary.
_BENCHMARKS = {
    "http": ("server.cli.bench_http", "main", "Time OpenAI-compatible servers side by side"),
    "report": ("server.cli.bench_results", "report", "Print or chart saved results of `bench http`"),
    "compare": ("server.cli.bench_results", "compare", "Compare two saved results of `bench http`"),
    "replay": ("server.bench.replay", "main", "Model the gain from drafts on recorded conversations"),
    "cache": (
        "server.bench.cache_replay",
        "main",
        "Replay recorded conversations to servers, and count evaluated tokens",
    ),
}


def main(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: forerun bench BENCHMARK [options]\n\nbenchmarks:")
        for name, (_, _, summary) in _BENCHMARKS.items():
            print(f"  {name:<9}{summary}")
        return 0
    if argv[0] not in _BENCHMARKS:
        raise UsageError(f"unknown benchmark {argv[0]}; choose from {', '.join(_BENCHMARKS)}")
    module, function, _ = _BENCHMARKS[argv[0]]
    status: int = getattr(import_module(module), function)(argv[1:])
    return status
