//! How a vocabulary of pairs cuts text into words before merging. A GGUF only names the way.

use std::sync::OnceLock;

use regex_automata::{Input, meta::Regex};

pub(super) struct PreTokenizer {
    /// The family's usual name comes first.
    names: &'static [&'static str],
    /// Each cuts the pieces of the one before. A step lists alternatives, the preferred one first.
    steps: &'static [&'static [&'static str]],
    /// Whether a word that is a token skips the merges.
    pub whole_words: bool,
    /// Whether a text starts with the beginning token, where the file does not say.
    pub adds_begin: bool,
    pub alphabet: Alphabet,
}

/// What merging starts from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Alphabet {
    /// Each is spelt as a printable character.
    Bytes,
    /// As in SentencePiece: a space is spelt `▁`, and a character without a token falls back to bytes.
    Characters,
}

macro_rules! contraction {
    () => {
        "(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
    };
}

/// Leaves its last character to a word that follows. The families write that as `\s+(?!\S)|\s+`, but
/// an engine that can look ahead gives up on long runs.
const SPACES: &str = r"\s+";
const LINES: &str = r"\s*[\r\n]+";
const CONTRACTION: &str = contraction!();
const LETTERS: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
/// Is cut into threes from the right, which the families also write by looking ahead. The brackets tell it from the
/// pattern of a number that stays whole.
const THOUSANDS: &str = r"(?:\p{N}+)";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const SYMBOLS_AND_SLASHES: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";

/// Ends a word where a capital follows a small letter. As in llama.cpp, only ASCII letters have a case.
macro_rules! cased_letters {
    ($suffix:expr) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--a-z]*[\p{L}\p{M}--A-Z]+",
            $suffix,
            r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--a-z]+[\p{L}\p{M}--A-Z]*",
            $suffix
        )
    };
}

const GPT2: &[&str] = &[r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+", SPACES];
const LLAMA3: &[&str] = &[CONTRACTION, LETTERS, THREE_DIGITS, SYMBOLS, LINES, SPACES];

const LINE_END: &str = r"[\r\n]";
/// DeepSeek's range for Chinese, Japanese and Korean, which takes in many other scripts. As in llama.cpp,
/// white space is in neither this nor the next.
const DEEPSEEK_CJK: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}--\s]+";
const DEEPSEEK_SYMBOLS: &str = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+";
/// Most of the letters that have a case.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[",
    r"\x{41}-\x{5A}\x{61}-\x{7A}\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}",
    r"\x{295}-\x{2AF}\x{370}-\x{373}\x{376}-\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}\x{38C}",
    r"\x{38E}-\x{3A1}\x{3A3}-\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}\x{10A0}-\x{10C5}",
    r"\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}",
    r"\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D}\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}",
    r"\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-\x{1F7D}\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}",
    r"\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}",
    r"\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126}\x{2128}\x{212A}-\x{212D}",
    r"\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}\x{2183}-\x{2184}\x{2C00}-\x{2C7B}",
    r"\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}-\x{2CF3}\x{A640}-\x{A66D}\x{A680}-\x{A69B}\x{A722}-\x{A76F}",
    r"\x{A771}-\x{A787}\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}",
    r"\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}",
    r"\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}",
    "]+"
);

const DEEPSEEK_V3: &[&[&str]] = &[
    &[THREE_DIGITS],
    &[r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"],
    &[r"[[:punct:]][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", LINES, SPACES],
];

/// The blocks of Chinese characters that llama.cpp knows.
macro_rules! han {
    () => {
        concat!(
            r"[\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}",
            r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2EBEF}\x{2F800}-\x{2FA1F}]"
        )
    };
}

/// As in llama.cpp, a capital starts no new word, and combining marks are not letters.
const KIMI_K2: &[&str] = &[
    concat!(han!(), "+"),
    concat!(r"[^\r\n\p{L}\p{N}]?[\p{L}--", han!(), "]+", contraction!(), "?"),
    THREE_DIGITS,
    SYMBOLS,
    LINES,
    SPACES,
];

/// Qwen 2's, but combining marks are letters.
const QWEN35: &[&str] =
    &[CONTRACTION, r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", LINES, SPACES];

/// For a file that names none.
pub(super) const DEFAULT: PreTokenizer =
    PreTokenizer::new(&["default"], &[&[r"[\p{P}$+<=>^~|]+"], GPT2, &[r"\p{N}+"], &["[0-9]{3}"]]);

/// A whole line is one word.
pub(super) const GEMMA4: PreTokenizer =
    PreTokenizer { adds_begin: true, alphabet: Alphabet::Characters, ..PreTokenizer::new(&["gemma4"], &[&[r"\n+"]]) };

const ALL: &[PreTokenizer] = &[
    PreTokenizer {
        whole_words: true,
        adds_begin: true,
        ..PreTokenizer::new(
            &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "jina-v5-nano"],
            &[LLAMA3],
        )
    },
    PreTokenizer::new(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    PreTokenizer { whole_words: true, ..PreTokenizer::new(&["glm4", "glm5"], &[LLAMA3]) },
    PreTokenizer::new(
        &["qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan", "solar-open", "megrez", "kormo", "f2llmv2", "grok-2"],
        &[&[CONTRACTION, LETTERS, DIGIT, SYMBOLS, LINES, SPACES]],
    ),
    PreTokenizer::new(&["qwen35"], &[QWEN35]),
    PreTokenizer::new(&["gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "exaone4"], &[GPT2]),
    PreTokenizer::new(&["olmo", "mpt", "jais", "trillion", "granite-docling"], &[GPT2]),
    PreTokenizer::new(
        &["smollm", "refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"],
        &[&[DIGIT], GPT2],
    ),
    PreTokenizer::new(&["falcon"], &[&[r"[\p{P}$+<=>^~|`]+"], GPT2, &["[0-9]{3}"]]),
    PreTokenizer {
        whole_words: true,
        adds_begin: true,
        ..PreTokenizer::new(&["tekken", "pixtral"], &[&[cased_letters!(""), DIGIT, SYMBOLS_AND_SLASHES, LINES, SPACES]])
    },
    PreTokenizer {
        whole_words: true,
        adds_begin: true,
        ..PreTokenizer::new(&["tekken-num3"], &[&[cased_letters!(""), THOUSANDS, SYMBOLS_AND_SLASHES, LINES, SPACES]])
    },
    PreTokenizer::new(
        &["gpt-4o", "llama4", "kanana2", "minimax-m2", "talkie"],
        &[&[cased_letters!(concat!(contraction!(), "?")), THREE_DIGITS, SYMBOLS_AND_SLASHES, LINES, SPACES]],
    ),
    PreTokenizer::new(
        &["deepseek-llm"],
        &[&[LINE_END], &[DEEPSEEK_LETTERS], &[DEEPSEEK_SYMBOLS], &[r"\s+$"], &[DEEPSEEK_CJK], &[r"\p{N}+"]],
    ),
    PreTokenizer::new(&["deepseek-coder"], &[&[LINE_END], &[r"\s?\p{L}+"], &[r"\s?\p{P}+"], &[DEEPSEEK_CJK], &[DIGIT]]),
    PreTokenizer::new(&["deepseek-v3", "hunyuan-dense", "joyai-llm", "hy_v4"], DEEPSEEK_V3),
    PreTokenizer::new(&["kimi-k2"], &[KIMI_K2]),
    GEMMA4,
    DEFAULT,
];

impl PreTokenizer {
    const fn new(names: &'static [&'static str], steps: &'static [&'static [&'static str]]) -> Self {
        Self { names, steps, whole_words: false, adds_begin: false, alphabet: Alphabet::Bytes }
    }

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
            let pattern = self.patterns[found.pattern().as_usize()];
            if pattern == SPACES && found.end() < rest.len() {
                word = word.char_indices().skip(1).last().map_or(word, |(last, _)| &word[..last]);
            }
            words.push(&rest[..found.start()]);
            if pattern == THOUSANDS {
                cut_thousands(word, words);
            } else {
                words.push(word);
            }
            rest = &rest[found.start() + word.len()..];
        }
        words.push(rest);
    }
}

/// `1234567` gives `1`, `234` and `567`.
fn cut_thousands<'a>(number: &'a str, words: &mut Vec<&'a str>) {
    let digits = number.chars().count();
    let mut start = 0;
    for (at, _) in number.char_indices().skip(digits % 3).step_by(3) {
        words.push(&number[start..at]);
        start = at;
    }
    words.push(&number[start..]);
}
