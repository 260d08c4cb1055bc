//! How a byte-level vocabulary cuts text into words before merging. A GGUF only names the way.

use std::sync::OnceLock;

use regex_automata::{Input, meta::Regex};

pub(super) struct PreTokenizer {
    /// The family's usual name comes first.
    names: &'static [&'static str],
    /// Each cuts the pieces of the one before. A step lists alternatives, the preferred one first.
    steps: &'static [&'static [&'static str]],
    /// Whether a word that is a token skips the merges. These families also begin with their token.
    pub whole_words: bool,
}

/// Leaves its last character to a word that follows. The families write that as `\s+(?!\S)|\s+`, but
/// an engine that can look ahead gives up on long runs.
const SPACES: &str = r"\s+";
const LINES: &str = r"\s*[\r\n]+";
const CONTRACTION: &str = r"'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]";
const LETTERS: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const SYMBOLS_AND_SLASHES: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";

/// Ends a word where a capital follows a small letter. As in llama.cpp, only ASCII letters have a case.
macro_rules! cased_letters {
    ($suffix:literal) => {
        concat!(r"[^\r\n\p{L}\p{N}]?(?:[\p{L}--a-z]*[\p{L}--A-Z]+|[\p{L}--a-z]+[\p{L}--A-Z]*)", $suffix)
    };
}

const GPT2: &[&str] = &[r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+", SPACES];
const LLAMA3: &[&str] = &[CONTRACTION, LETTERS, THREE_DIGITS, SYMBOLS, LINES, SPACES];

/// For a file that names none.
pub(super) const DEFAULT: PreTokenizer = PreTokenizer {
    names: &["default"],
    steps: &[&[r"[\p{P}$+<=>^~|]+"], GPT2, &[r"\p{N}+"], &["[0-9]{3}"]],
    whole_words: false,
};

const ALL: &[PreTokenizer] = &[
    PreTokenizer {
        names: &[
            "llama-bpe",
            "llama3",
            "llama-v3",
            "falcon3",
            "falcon-h1",
            "pixtral",
            "midm-2.0",
            "lfm2",
            "jina-v5-nano",
        ],
        steps: &[LLAMA3],
        whole_words: true,
    },
    PreTokenizer { names: &["dbrx", "smaug-bpe", "glm4", "chatglm-bpe"], steps: &[LLAMA3], whole_words: false },
    PreTokenizer {
        names: &[
            "qwen2",
            "deepseek-r1-qwen",
            "stablelm2",
            "hunyuan",
            "solar-open",
            "megrez",
            "kormo",
            "f2llmv2",
            "grok-2",
        ],
        steps: &[&[CONTRACTION, LETTERS, DIGIT, SYMBOLS, LINES, SPACES]],
        whole_words: false,
    },
    PreTokenizer {
        names: &["gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "exaone4"],
        steps: &[GPT2],
        whole_words: false,
    },
    PreTokenizer { names: &["olmo", "mpt", "jais", "trillion", "granite-docling"], steps: &[GPT2], whole_words: false },
    PreTokenizer {
        names: &["smollm", "refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b"],
        steps: &[&[DIGIT], GPT2],
        whole_words: false,
    },
    PreTokenizer {
        names: &["tekken"],
        steps: &[&[cased_letters!(""), DIGIT, SYMBOLS_AND_SLASHES, LINES, SPACES]],
        whole_words: true,
    },
    PreTokenizer {
        names: &["gpt-4o", "llama4", "kanana2", "minimax-m2"],
        steps: &[&[
            cased_letters!("(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])?"),
            THREE_DIGITS,
            SYMBOLS_AND_SLASHES,
            LINES,
            SPACES,
        ]],
        whole_words: false,
    },
    DEFAULT,
];

impl PreTokenizer {
    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.iter().find(|pre| pre.names.contains(&name))
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        ALL.iter().flat_map(|pre| pre.names).copied()
    }

    /// One name for each, as a message lists them.
    pub fn families() -> String {
        Vec::from_iter(ALL.iter().map(|pre| pre.names[0])).join(", ")
    }

    /// Compiled on first use, and then shared by all models.
    pub fn splitter(&self) -> &'static Splitter {
        static COMPILED: [OnceLock<Splitter>; ALL.len()] = [const { OnceLock::new() }; ALL.len()];
        let index = ALL.iter().take_while(|other| other.steps != self.steps).count();
        let step = |&patterns: &&'static [&str]| Step {
            patterns,
            regex: Regex::new_many(patterns).expect("the patterns above are valid"),
        };
        COMPILED[index].get_or_init(|| Splitter(self.steps.iter().map(step).collect()))
    }
}

pub(super) struct Splitter(Vec<Step>);

struct Step {
    patterns: &'static [&'static str],
    regex: Regex,
}

impl Splitter {
    pub fn words<'a>(&self, text: &'a str) -> Vec<&'a str> {
        self.0.iter().fold(vec![text], |pieces, step| {
            let mut words = Vec::new();
            pieces.into_iter().for_each(|piece| step.cut(piece, &mut words));
            words.retain(|word| !word.is_empty());
            words
        })
    }
}

impl Step {
    /// Both the matches and what lies between them are words.
    fn cut<'a>(&self, mut rest: &'a str, words: &mut Vec<&'a str>) {
        while let Some(found) = self.regex.search(&Input::new(rest)) {
            let mut word = &rest[found.range()];
            if self.patterns[found.pattern().as_usize()] == SPACES && found.end() < rest.len() {
                word = word.char_indices().skip(1).last().map_or(word, |(last, _)| &word[..last]);
            }
            words.extend([&rest[..found.start()], word]);
            rest = &rest[found.start() + word.len()..];
        }
        words.push(rest);
    }
}
