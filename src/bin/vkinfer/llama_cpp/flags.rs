//! The flags of llama-cli and llama-server that vkinfer spells otherwise, does not need, or lacks.

/// llama.cpp's spelling, and ours. clap would read most of them as a row of one-letter flags.
pub const SPELLINGS: &[(&str, &str)] = &[
    ("-hf", "--hf-repo"),
    ("-hfr", "--hf-repo"),
    ("-hff", "--hf-file"),
    ("-hft", "--hf-token"),
    ("-ngl", "--n-gpu-layers"),
    ("-ts", "--tensor-split"),
    ("-dev", "--device"),
    ("-sm", "--split-mode"),
    ("-mg", "--main-gpu"),
    ("-ub", "--ubatch-size"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-nkvo", "--no-kv-offload"),
    ("-cmoe", "--cpu-moe"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-ot", "--override-tensor"),
    ("-md", "--model-draft"),
    ("-hfd", "--model-draft"),
    ("-hfrd", "--model-draft"),
    ("-lm", "--load-mode"),
    ("-sys", "--system"),
    ("-sysf", "--system-prompt-file"),
    ("-sp", "--special"),
    ("-no-cnv", "--raw"),
    ("--no-conversation", "--raw"),
    ("-jf", "--json-schema-file"),
    ("-rea", "--reasoning"),
    ("-np", "--parallel"),
    ("-to", "--timeout"),
    ("-cram", "--cache-ram"),
    ("--log-verbose", "--verbose"),
];

/// Flags that change nothing here, and why. A name that ends in `=` takes a value, and one that ends in `?`
/// may have `on`, `off` or `auto` after it.
pub const NOT_NEEDED: &[(&str, &str)] = &[
    ("-fa? --flash-attn?", "attention is always flash attention"),
    ("--jinja --no-jinja", "a chat template is always Jinja"),
    ("--mlock", "weights in RAM are pinned where that helps; see --pin"),
    ("--mmap -dio --direct-io -ndio --no-direct-io", "the fastest way to read is chosen; see --load-mode"),
    ("-fit? --fit?", "a model is always fitted to the free memory"),
    ("-tb= --threads-batch=", "prompts use the threads of --threads"),
    ("--numa= --prio= --poll= --cpu-strict= -C= --cpu-mask= -Cr= --cpu-range=", "threads are left to the system"),
    ("--warmup --no-warmup", "kernels are compiled during the load"),
    ("-cnv --conversation -i --interactive -if --interactive-first", "`vkinfer chat` is a conversation"),
    ("-st --single-turn", "`vkinfer run` answers once"),
    ("-mli --multiline-input", "in a chat, Alt-Enter or a last \\ starts a new line"),
    ("--no-escape", "a backslash is a backslash without --escape"),
    ("--keep= --context-shift --no-context-shift", "a full context ends a reply, and a chat offers to drop old turns"),
    ("--swa-full -kvu --kv-unified -kvo --kv-offload -dt= --defrag-thold=", "the KV cache is laid out by vkinfer"),
    ("--cache-prompt --cache-reuse= -cram= --cache-ram=", "a chat always reuses what it has computed"),
    ("-cb --cont-batching -nocb --no-cont-batching", "there is one sequence"),
    ("--op-offload --no-op-offload --no-host --repack -nr --no-repack", "see --host-compute for weights in RAM"),
    ("--spec-default", "drafts are on by default; see --spec-type"),
    (
        "--spec-draft-n-min= --draft-min= --draft-n-min= --spec-draft-p-min= --draft-p-min= --spec-draft-p-split= \
         --draft-p-split= --spec-ngram-mod-n-min= --spec-ngram-mod-n-max= --spec-ngram-mod-n-match= \
         --spec-ngram-simple-size-n= --spec-ngram-simple-size-m= --spec-ngram-simple-min-hits= \
         --spec-ngram-map-k-size-n= --spec-ngram-map-k-size-m= --spec-ngram-map-k-min-hits= \
         --spec-ngram-map-k4v-size-n= --spec-ngram-map-k4v-size-m= --spec-ngram-map-k4v-min-hits= \
         --spec-ngram-size-n= --spec-ngram-size-m= --spec-ngram-min-hits=",
        "drafts tune themselves",
    ),
    (
        "-ngld= --gpu-layers-draft= --n-gpu-layers-draft= --spec-draft-ngl= -devd= --device-draft= \
         --spec-draft-device= -ctkd= --cache-type-k-draft= --spec-draft-type-k= -ctvd= --cache-type-v-draft= \
         --spec-draft-type-v= -td= --threads-draft= --spec-draft-threads= -tbd= --threads-batch-draft= -otd= \
         --override-tensor-draft= -cmoed --cpu-moe-draft -ncmoed= --n-cpu-moe-draft=",
        "a draft model lies whole beside the output head, with the model's own settings",
    ),
    ("--no-mmproj --no-mmproj-auto --no-mmproj-offload", "only text is run"),
    ("--reasoning-format=", "reasoning stays between its markers, and is dim at a terminal"),
    (
        "--no-display-prompt --simple-io -co? --color? --perf --no-perf --show-timings --no-show-timings",
        "standard output has the reply alone",
    ),
    (
        "--log-disable --log-colors? --log-prefix --log-timestamps -lv= --verbosity= --log-verbosity= --verbose-prompt",
        "notes go to standard error, and -v gives more",
    ),
];

/// The same for `vkinfer serve`, which looks here first.
pub const NOT_NEEDED_TO_SERVE: &[(&str, &str)] = &[
    ("--metrics --embedding --embeddings", "every route is always served"),
    ("-cb --cont-batching -nocb --no-cont-batching", "requests are always batched"),
    ("--cache-prompt --cache-reuse= --ctx-checkpoints= --swa-checkpoints=", "what has been computed is always reused"),
    ("--no-webui --no-ui --no-slots --threads-http=", "there is no web page, and one thread answers HTTP"),
    ("--reasoning-format=", "reasoning always comes apart from the answer"),
];

/// Flags that ask for something that vkinfer lacks, and what to do instead. After a `=` stand the values at
/// which a flag asks for nothing, and is accepted.
pub const REFUSED: &[(&str, &str)] = &[
    (
        "--host --port -a --alias --api-key -to --timeout --metrics --embedding --embeddings -np=1,-1 --parallel=1,-1 \
         --threads-http --no-slots --no-webui --no-ui",
        "give it to `vkinfer serve`",
    ),
    ("--api-key-file", "give the key to `vkinfer serve` in VKINFER_API_KEY"),
    (
        "--api-prefix --props --slots --slot-save-path --path --webui --ui --models-dir --models-preset --models-max \
         --ssl-key-file --ssl-cert-file",
        "`vkinfer serve` has one model, no web page and no TLS; put a front end or a proxy before it",
    ),
    ("--pooling --rerank --reranking", "embeddings are pooled as the model's file says, and there is no reranking"),
    ("-mm --mmproj --image --audio --video", "only text is run; leave it out"),
    ("--lora --lora-scaled --control-vector --control-vector-scaled", "merge it into the model's weights first"),
    (
        "--samplers --sampler-seq --sampling-seq --mirostat=0 --mirostat-lr --mirostat-ent --typical=1 --typical-p=1 \
         --top-nsigma=-1 --top-n-sigma=-1 --xtc-probability=0 --xtc-threshold --dynatemp-range=0 --dynatemp-exp \
         -bs --backend-sampling",
        "sample with --top-k, --top-p, --min-p and --temp",
    ),
    (
        "--dry-multiplier=0 --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker",
        "use --repeat-penalty or --presence-penalty against repetition",
    ),
    ("--grammar --grammar-file", "GBNF is not read; use --json-schema, --regex or --lark-file"),
    ("--chat-template --in-prefix --in-suffix --in-prefix-bos", "give a template with --chat-template-file"),
    ("--reasoning-budget=-1 --reasoning-effort", "use --reasoning off, or --chat-template-kwargs"),
    (
        "--prompt-cache --prompt-cache-all --prompt-cache-ro",
        "the KV cache is not saved; `vkinfer chat` keeps it between turns",
    ),
    ("-fitt --fit-target -fitc --fit-ctx", "use --vram-budget and --ctx-size"),
    ("--moe-cache-mib", "use --expert-cache, as in --expert-cache 2G"),
    ("-ncffn --n-cpu-ffn", "use --n-gpu-layers or --n-cpu-moe"),
    (
        "--yarn-ext-factor=-1,1 -gan=1 --grp-attn-n=1 -gaw --grp-attn-w",
        "stretch the context with --rope-scaling and --rope-scale",
    ),
    ("--override-kv", "only --pre-tokenizer and the RoPE flags replace a model's settings"),
    ("--check-tensors", "logits are always checked to be finite; `vkinfer inspect` checks the header"),
    ("-bf --binary-file", "a prompt is text; use -f"),
    ("-mu --model-url -dr --docker-repo", "download the file, and give it to -m"),
    ("--rpc", "only this machine's devices are used; see --device"),
    ("--list-devices", "use `vkinfer devices`"),
    ("--log-file", "notes go to standard error; redirect that"),
];
