//! How each family of models writes its reasoning and its tool calls.
//!
//! The markers have the white space that the family's template gives them. Grammars ask for just that, and the
//! parser takes more or less.

/// Around reasoning, in the dialects without channels.
pub(super) const THOUGHTS: [[&str; 2]; 4] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<|START_THINKING|>", "<|END_THINKING|>"],
    ["<|channel>thought", "<channel|>"],
];

/// Gemma 4's quotation mark.
pub(super) const GEMMA_QUOTE: &str = "<|\"|>";
/// Some of Mistral's models put an id after the name.
pub(super) const CALL_ID: &str = "[CALL_ID]";
/// With channels, these begin a message after the first, and end its header.
pub(super) const NEXT_MESSAGE: &str = "<|start|>assistant";
pub(super) const HEADER_END: &str = "<|message|>";

#[derive(Clone, Copy, Debug)]
pub(super) struct Dialect {
    /// A template with all of these speaks it.
    signs: &'static [&'static str],
    /// Around one call or several.
    pub open: &'static str,
    pub close: &'static str,
    pub body: Body,
    /// Whether the two markers enclose all of a reply's calls, and not each.
    pub groups_calls: bool,
    /// Whether a reply can be a call with no `open` before it.
    pub is_bare: bool,
    /// Whether the template shows only one call in a turn.
    pub has_single_calls: bool,
    pub ids: Ids,
    pub channels: Option<Channels>,
}

/// What a template wants as the id of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ids {
    Any,
    /// Nine letters and digits.
    Short,
    /// `functions.NAME:N`, for the conversation's call of that number. The model writes this in place of the name.
    Numbered,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Body {
    /// `{"name": …, KEY: {…}}`
    Object { key: &'static str },
    /// `[{"name": …, "arguments": {…}}, …]`
    List,
    /// `[name(key=value, …), …]`
    Python,
    /// `OPEN name AFTER_NAME arguments CLOSE`
    Named(Named),
    /// JSON alone, since a channel's header has the name.
    Arguments,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Named {
    pub open: &'static str,
    pub after_name: &'static str,
    pub arguments: Arguments,
    pub close: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Arguments {
    Json,
    /// JSON with bare keys, and with strings between two [`GEMMA_QUOTE`]s.
    Gemma,
    Tags(Tags),
}

/// `OPEN key AFTER_KEY value CLOSE`, in which a string is written as it is, and any other value as JSON.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tags {
    pub open: &'static str,
    pub after_key: &'static str,
    /// Replaces `after_key` for a value that is not a string.
    pub before_json: Option<&'static str>,
    pub close: &'static str,
}

/// A reply is a series of messages, each with a header that says whom it is for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Channels {
    pub reasoning_header: &'static str,
    pub answer_header: &'static str,
    /// Before and after the name of a tool.
    pub call_header: [&'static str; 2],
    /// Ends a message that is not the last.
    pub end: &'static str,
}

const HERMES: Dialect = Dialect {
    signs: &["<tool_call>"],
    open: "<tool_call>\n",
    close: "\n</tool_call>",
    body: Body::Object { key: "arguments" },
    groups_calls: false,
    is_bare: false,
    has_single_calls: false,
    ids: Ids::Any,
    channels: None,
};

const fn dialect(signs: &'static [&'static str], open: &'static str, body: Body, close: &'static str) -> Dialect {
    Dialect { signs, open, close, body, ..HERMES }
}

const fn grouping(signs: &'static [&'static str], open: &'static str, body: Body, close: &'static str) -> Dialect {
    Dialect { groups_calls: true, ..dialect(signs, open, body, close) }
}

const fn named(open: &'static str, after_name: &'static str, arguments: Arguments, close: &'static str) -> Body {
    Body::Named(Named { open, after_name, arguments, close })
}

const fn tags(open: &'static str, after_key: &'static str, close: &'static str) -> Arguments {
    Arguments::Tags(Tags { open, after_key, before_json: None, close })
}

const QWEN_XML: Body = named("<function=", ">\n", tags("<parameter=", ">\n", "\n</parameter>\n"), "</function>");
const GLM_4_5: Body = named("", "\n", tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"), "");
const GLM_4_7: Body = named("", "", tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"), "");
const MINIMAX: Body =
    named("<invoke name=\"", "\">\n", tags("<parameter name=\"", "\">", "</parameter>\n"), "</invoke>\n");
const ATEM: Body = named(
    "<atem:invoke name=\"",
    "\">\n",
    tags("<atem:parameter name=\"", "\">", "</atem:parameter>\n"),
    "</atem:invoke>\n",
);
const DEEPSEEK_V3: Body =
    named("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", Arguments::Json, "\n```<｜tool▁call▁end｜>");
const DEEPSEEK_V3_1: Body = named("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", Arguments::Json, "<｜tool▁call▁end｜>");
const KIMI: Body =
    named("<|tool_call_begin|>functions.", "<|tool_call_argument_begin|>", Arguments::Json, "<|tool_call_end|>");
const DSML: Body = named(
    "<｜DSML｜invoke name=\"",
    "\">\n",
    Arguments::Tags(Tags {
        open: "<｜DSML｜parameter name=\"",
        after_key: "\" string=\"true\">",
        before_json: Some("\" string=\"false\">"),
        close: "</｜DSML｜parameter>\n",
    }),
    "</｜DSML｜invoke>\n",
);
const LFM2: Dialect = dialect(&["<|tool_call_start|>"], "<|tool_call_start|>", Body::Python, "<|tool_call_end|>");
const MISTRAL: Dialect = Dialect { ids: Ids::Short, ..dialect(&["[TOOL_CALLS]"], "[TOOL_CALLS]", Body::List, "") };

/// The first that fits a template is taken.
const DIALECTS: &[Dialect] = &[
    // Harmony, of gpt-oss.
    Dialect {
        has_single_calls: true,
        channels: Some(Channels {
            reasoning_header: "<|channel|>analysis<|message|>",
            answer_header: "<|channel|>final<|message|>",
            call_header: ["<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"],
            end: "<|end|>",
        }),
        ..dialect(&["<|channel|>", HEADER_END], "", Body::Arguments, "")
    },
    // Muse.
    Dialect {
        channels: Some(Channels {
            reasoning_header: " to=self<|message|>",
            answer_header: " to=user<|message|>",
            call_header: [" to=", HEADER_END],
            end: "<|eom|>",
        }),
        ..dialect(&["<atem:invoke", HEADER_END], "<atem:function_calls>\n", ATEM, "</atem:function_calls>")
    },
    // Gemma 4.
    dialect(&["<|tool_call>"], "<|tool_call>", named("call:", "", Arguments::Gemma, ""), "<tool_call|>"),
    dialect(&["<tool_call>", "<parameter="], "<tool_call>\n", QWEN_XML, "\n</tool_call>"),
    dialect(&["<tool_call>", "</arg_key><arg_value>"], "<tool_call>", GLM_4_7, "</tool_call>"),
    dialect(&["<tool_call>", "<arg_key>"], "<tool_call>", GLM_4_5, "</tool_call>"),
    grouping(&["<minimax:tool_call>"], "<minimax:tool_call>\n", MINIMAX, "</minimax:tool_call>"),
    // DeepSeek V3.2, and V4.
    grouping(&["｜DSML｜", "function_calls"], "<｜DSML｜function_calls>\n", DSML, "</｜DSML｜function_calls>"),
    grouping(&["｜DSML｜"], "<｜DSML｜tool_calls>\n", DSML, "</｜DSML｜tool_calls>"),
    grouping(&["<｜tool▁sep｜>", "```json"], "<｜tool▁calls▁begin｜>", DEEPSEEK_V3, "<｜tool▁calls▁end｜>"),
    grouping(&["<｜tool▁sep｜>"], "<｜tool▁calls▁begin｜>", DEEPSEEK_V3_1, "<｜tool▁calls▁end｜>"),
    Dialect {
        ids: Ids::Numbered,
        ..grouping(
            &["<|tool_call_argument_begin|>"],
            "<|tool_calls_section_begin|>",
            KIMI,
            "<|tool_calls_section_end|>",
        )
    },
    Dialect { signs: &["[TOOL_CALLS]", "[ARGS]"], body: named("", "[ARGS]", Arguments::Json, ""), ..MISTRAL },
    MISTRAL,
    LFM2,
    // The older templates of LFM2 only list the tools.
    Dialect { signs: &["List of tools: "], ..LFM2 },
    // Granite 3. Granite 4 speaks Hermes.
    dialect(&["<|tool_call|>"], "<|tool_call|>", Body::List, ""),
    // Nemotron Nano 2.
    dialect(&["<TOOLCALL>"], "<TOOLCALL>", Body::List, "</TOOLCALL>"),
    HERMES,
    // Llama 3.
    Dialect {
        is_bare: true,
        has_single_calls: true,
        ..dialect(&["<|start_header_id|>", "ipython"], "<|python_tag|>", Body::Object { key: "parameters" }, "")
    },
];

impl Dialect {
    /// A model whose template knows no tools is asked to speak Hermes, which most have seen.
    pub fn of_template(source: &str) -> Self {
        let fits = |dialect: &&Self| dialect.signs.iter().all(|sign| source.contains(sign));
        *DIALECTS.iter().find(fits).unwrap_or(&HERMES)
    }

    pub fn is_hermes(&self) -> bool {
        self.signs == HERMES.signs
    }

    /// What a model is expected to write before its calls.
    pub fn usual_open(&self) -> &'static str {
        if self.is_bare { "" } else { self.open }
    }

    fn markers(&self) -> Vec<&'static str> {
        let mut markers = vec![self.open, self.close];
        if let Body::Named(named) = self.body {
            markers.extend([named.open, named.after_name, named.close]);
        }
        if let Some(channels) = self.channels {
            markers.extend([channels.reasoning_header, channels.call_header[1], channels.end]);
        }
        markers
    }
}

/// Whether the spelling of a control token means something in any dialect.
pub(crate) fn is_markup(spelling: &str) -> bool {
    let common = THOUGHTS.as_flattened().iter().copied().chain([GEMMA_QUOTE, CALL_ID, NEXT_MESSAGE]);
    common.chain(DIALECTS.iter().flat_map(Dialect::markers)).any(|marker| marker.contains(spelling))
}
