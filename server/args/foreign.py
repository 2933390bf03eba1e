"""What becomes of each llama-server flag that is not one of Forerun's settings."""

from dataclasses import dataclass

from speculative.internal import PREFIX, SWITCH_WORDS


@dataclass(frozen=True)
class ForeignFlag:
    flags: tuple[str, ...]
    env: str | None
    # How many values follow the flag.
    arity: int
    # The feature that it asks for and Forerun lacks. None if the flag changes nothing here.
    lacks: str | None
    # Values that ask for what Forerun does anyway.
    harmless: tuple[str, ...]

    def refusal(self, value: str) -> str | None:
        """The missing feature, if this value needs it. A switch's value is "on" or "off"."""
        word = value.strip().lower()
        if self.arity == 0:
            return None if SWITCH_WORDS.get(word) == "off" else self.lacks
        return None if _plain(word) in self.harmless else self.lacks


def _plain(word: str) -> str:
    try:
        return f"{float(word):g}"
    except ValueError:
        return word


def _rows(lacks: str | None, *rows: str) -> list[ForeignFlag]:
    """A row is its spellings, `@ENV_NAME`, a `V` for each value, and `=x` for each harmless value."""
    return [
        ForeignFlag(
            flags=tuple(word for word in words if word.startswith("-")),
            env=next((PREFIX + word[1:] for word in words if word.startswith("@")), None),
            arity=words.count("V"),
            lacks=lacks,
            harmless=tuple(word[1:] for word in words if word.startswith("=")),
        )
        for words in map(str.split, rows)
    ]


_CHANGE_NOTHING = _rows(
    None,
    # What Forerun always does, or never does.
    "--jinja --no-jinja @JINJA",
    "--cont-batching -cb --no-cont-batching -nocb @CONT_BATCHING",
    "--warmup --no-warmup",
    "--no-context-shift",
    "--keep V",
    "--escape -e --no-escape",
    "--perf --no-perf @PERF",
    "--metrics @ENDPOINT_METRICS",
    "--props @ENDPOINT_PROPS",
    "--no-agent -no-ag",
    "--backend-sampling -bs @BACKEND_SAMPLING",
    "--threads-http V @THREADS_HTTP",
    "--defrag-thold -dt V @DEFRAG_THOLD",
    # The prompt cache makes these choices itself.
    "--cache-reuse V @CACHE_REUSE",
    "--slot-prompt-similarity -sps V",
    # So does speculation.
    "--spec-draft-p-split --draft-p-split V @SPEC_DRAFT_P_SPLIT",
    "--spec-draft-backend-sampling --no-spec-draft-backend-sampling @SPEC_DRAFT_BACKEND_SAMPLING",
    "--spec-draft-sampling V @SPEC_DRAFT_SAMPLING",
    "--spec-draft-n-ubatch V @SPEC_DRAFT_N_UBATCH",
    "--lookup-cache-static -lcs V",
    "--lookup-cache-dynamic -lcd V",
    # A drafter computes on the model's own threads.
    "--spec-draft-prio --prio-draft --spec-draft-prio-batch --prio-batch-draft V",
    "--spec-draft-poll --poll-draft --spec-draft-poll-batch --poll-batch-draft V",
    "--spec-draft-cpu-strict --cpu-strict-draft --spec-draft-cpu-strict-batch --cpu-strict-batch-draft V",
    "--spec-draft-cpu-mask -Cd --cpu-mask-draft --spec-draft-cpu-range -Crd --cpu-range-draft V",
    "--spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft V",
    # Logs and the page each have one form.
    "--log-colors V @LOG_COLORS",
    "--log-prefix --no-log-prefix @LOG_PREFIX",
    "--log-timestamps --no-log-timestamps @LOG_TIMESTAMPS",
    "--log-prompts-dir V",
    "--ui-config --webui-config V @UI_CONFIG",
    "--ui-config-file --webui-config-file V @UI_CONFIG_FILE",
    "--no-ui-mcp-proxy --no-webui-mcp-proxy",
    # These only tune a feature that another flag turns on.
    "--mtmd-batch-max-tokens V @MTMD_BATCH_MAX_TOKENS",
    "--video-fps V @VIDEO_FPS",
    "--video-timestamp-interval V @VIDEO_TIMESTAMP_INTERVAL",
    "--video-ffmpeg-dir V @VIDEO_FFMPEG_DIR",
    "--media-allow-private-urls @MEDIA_ALLOW_PRIVATE_URLS",
    "--control-vector-layer-range V V",
    "--models-memory-margin V @MODELS_MEMORY_MARGIN",
)

FOREIGN_FLAGS = (
    *_CHANGE_NOTHING,
    *_rows("speech", "--tts-lang --tts-voice V"),
    *_rows("control vectors", "--control-vector --control-vector-scaled V"),
    *_rows("context shift", "--context-shift @CONTEXT_SHIFT"),
    *_rows(
        "a grammar for all requests",
        "--grammar --grammar-file --json-schema -j --json-schema-file -jf V",
    ),
    *_rows("a context limit for each slot", "--kv-unified-per-slot V @KV_UNIFIED_PER_SLOT"),
    *_rows(
        "other model sources; use -m, -md, -mm or -hf",
        "--model-url -mu V @MODEL_URL",
        "--mmproj-url -mmu V @MMPROJ_URL",
        "--docker-repo -dr V @DOCKER_REPO",
        "--shard --ple V @SHARD",
        "--embd-gemma-default --gpt-oss-20b-default --gpt-oss-120b-default",
        "--vision-gemma-4b-default --vision-gemma-12b-default",
        "--fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-30b-default",
        "--fim-qwen-7b-spec --fim-qwen-14b-spec",
    ),
    *_rows(
        "other HTTP layouts; use a reverse proxy",
        "--path V @STATIC_PATH",
        "--reuse-port @REUSE_PORT",
        "--cors-methods V @CORS_METHODS",
        "--cors-headers V @CORS_HEADERS",
        "--cors-credentials --no-cors-credentials @CORS_CREDENTIALS",
    ),
    *_rows(
        "built-in tools, MCP and tunnels",
        "--agent -ag @AGENT",
        "--tools V @TOOLS",
        "--tools-runtime V @TOOLS_RUNTIME",
        "--allow-unauthenticated-tools @ALLOW_UNAUTHENTICATED_TOOLS",
        "--mcp-servers-config V @MCP_SERVERS_CONFIG",
        "--mcp-servers-json V @MCP_SERVERS_JSON",
        "--ui-mcp-proxy --webui-mcp-proxy @UI_MCP_PROXY",
        "--ui-mcp-proxy-allow-private-urls @UI_MCP_PROXY_ALLOW_PRIVATE_URLS",
        "--connect @CONNECT",
        "--connect-code V @CONNECT_CODE",
    ),
    *_rows(
        "dropped by llama-server too; use --spec-ngram-simple-*",
        "--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits V",
    ),
    *_rows("synthetic acceptance", "--spec-synth-len V @SPEC_SYNTH_LEN", "--spec-synth-rates V @SPEC_SYNTH_RATES"),
    *_rows("listing the cache and shell completion", "--cache-list -cl --completion-bash"),
)
