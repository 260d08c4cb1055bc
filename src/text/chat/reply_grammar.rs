//! Writes the grammar of a whole reply in Lark: free reasoning, and then a constrained answer or tool calls.

use serde_json::{Value as Json, json};

use super::{
    ChatOptions, Tool, ToolChoice, calls,
    dialect::{self, Arguments, Body, Dialect, GEMMA_QUOTE, Ids, NEXT_MESSAGE, Named, Tags},
    schema::{self, Types},
};
use crate::{Grammar, Result, Tokenizer, text::grammar::json_rule};

const ANY_TEXT: &str = "/(?s:.*)/";
/// What Gemma's values are made of. Its strings and its `any` are added where they are needed.
const TERMINALS: &str = r#"
SPACE: /[ \n]{1,4}/
INTEGER: /-?(0|[1-9][0-9]{0,18})/
NUMBER: /-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?([eE][+-]?[0-9]{1,3})?/
KEY: /[A-Za-z_][A-Za-z0-9_-]*/
"#;
/// A schema may refer to itself. Beyond so many subschemas, any of Gemma's values will do.
const MAX_GEMMA_SCHEMAS: usize = 2000;
const MAX_GEMMA_DEPTH: usize = 8;

/// The markers of reasoning that may come before the answer.
#[derive(Clone, Copy)]
pub(super) struct Thought {
    pub open: &'static str,
    pub close: &'static str,
    /// Whether the prompt ends with `open`.
    pub is_open: bool,
}

/// `None` if the reply is free.
pub(super) fn compile(
    tokenizer: &Tokenizer,
    dialect: &Dialect,
    thought: Option<Thought>,
    options: &ChatOptions,
) -> Result<Option<Grammar>> {
    let (tools, constraint) = match (&options.tool_choice, &options.constraint) {
        (ToolChoice::Required, _) => (Vec::from_iter(&options.tools), None),
        (ToolChoice::Named(name), _) => (options.tools.iter().filter(|tool| tool.name == *name).collect(), None),
        (ToolChoice::Auto, Some(constraint)) => (Vec::from_iter(&options.tools), Some(constraint)),
        (ToolChoice::None, Some(constraint)) => (Vec::new(), Some(constraint)),
        (ToolChoice::Auto | ToolChoice::None, None) => return Ok(None),
    };
    let mut writer = Writer::new(tokenizer, dialect);
    let mut answers = Vec::new();
    if let Some(constraint) = constraint {
        let header = writer.literal(dialect.channels.map_or("", |channels| channels.answer_header));
        answers.push(format!("{header} {}", writer.rule(&constraint.rule()?)));
    }
    if !tools.is_empty() {
        let is_single = dialect.has_single_calls || matches!(options.tool_choice, ToolChoice::Named(_));
        answers.push(writer.calls(&tools, is_single));
    }
    let before = match (dialect.channels, thought) {
        (Some(channels), _) => {
            let rest = writer.until(&format!("{}{NEXT_MESSAGE}", channels.end));
            format!("({} {rest})?", writer.literal(channels.reasoning_header))
        }
        (None, Some(Thought { close, is_open: true, .. })) => format!("{} SPACE?", writer.until(close)),
        (None, Some(Thought { open, close, .. })) => {
            format!("SPACE? ({} {} SPACE?)?", writer.literal(open), writer.until(close))
        }
        (None, None) => "SPACE?".to_owned(),
    };
    let source = format!("start: {before} ({})\n{}{TERMINALS}", answers.join(" | "), writer.rules);
    Grammar::from_lark(source, tokenizer).map(Some)
}

/// Its methods return the right sides of rules, and define the rules that those refer to.
struct Writer<'a> {
    dialect: &'a Dialect,
    /// The control tokens that a marker can contain.
    controls: Vec<(u32, &'a str)>,
    rules: String,
    count: usize,
    gemma_schemas: usize,
}

/// An argument, or an entry of an object.
struct Field {
    rule: String,
    is_required: bool,
}

impl<'a> Writer<'a> {
    fn new(tokenizer: &'a Tokenizer, dialect: &'a Dialect) -> Self {
        let controls = tokenizer.controls.iter().map(|(&token, spelling)| (token, spelling.as_str()));
        let controls = controls.filter(|(_, spelling)| dialect::is_markup(spelling)).collect();
        Self { dialect, controls, rules: String::new(), count: 0, gemma_schemas: 0 }
    }

    fn rule(&mut self, right_side: &str) -> String {
        self.define("rule", "", right_side)
    }

    fn define(&mut self, kind: &str, attributes: &str, right_side: &str) -> String {
        self.count += 1;
        let name = format!("{kind}_{}", self.count);
        self.rules += &format!("{name}{attributes}: {right_side}\n");
        name
    }

    /// The text before the first control token, that token, and the text after it.
    fn split_at_control<'t>(&self, text: &'t str) -> Option<(&'t str, u32, &'t str)> {
        let splits = self
            .controls
            .iter()
            .filter_map(|&(token, spelling)| text.split_once(spelling).map(|(before, after)| (before, token, after)));
        splits.min_by_key(|(before, ..)| before.len())
    }

    fn literal(&self, text: &str) -> String {
        match self.split_at_control(text) {
            Some((before, token, after)) => format!("{} <[{token}]> {}", self.literal(before), self.literal(after)),
            None if text.is_empty() => String::new(),
            None => json!(text).to_string(),
        }
    }

    /// Any text, and then the marker.
    fn until(&mut self, marker: &str) -> String {
        match self.split_at_control(marker) {
            // No text runs past a control token.
            Some((before, token, after)) => {
                let text = self.define("TEXT", "", &format!("{ANY_TEXT} {}", self.literal(before)));
                format!("{text} <[{token}]> {}", self.literal(after))
            }
            None => self.define("rule", "[lazy]", &format!("{ANY_TEXT} {}", self.literal(marker))),
        }
    }

    fn calls(&mut self, tools: &[&Tool], is_single: bool) -> String {
        let dialect = self.dialect;
        let open = self.literal(dialect.usual_open());
        let close = self.literal(dialect.close);
        if let Some(channels) = dialect.channels {
            let [before, after] = channels.call_header;
            let messages = tools.iter().map(|tool| {
                let header = self.literal(&format!("{before}{}{after}", tool.name));
                format!("{header} {open} {} {close}", self.call(tool))
            });
            return Vec::from_iter(messages).join(" | ");
        }
        let choices = Vec::from_iter(tools.iter().map(|tool| self.call(tool))).join(" | ");
        let call = self.rule(&choices);
        let several =
            |item: &str, gap: &str| if is_single { item.to_owned() } else { format!("{item} ({gap} {item})*") };
        match dialect.body {
            Body::List | Body::Python => format!(r#"{open} "[" {} "]" {close}"#, several(&call, r#"", ""#)),
            _ if dialect.groups_calls => format!("{open} {} {close}", several(&call, "SPACE?")),
            _ => several(&self.rule(&format!("{open} {call} {close}")), "SPACE?"),
        }
    }

    fn call(&mut self, tool: &Tool) -> String {
        let Tool { name, parameters, .. } = tool;
        let object = |writer: &mut Self, key: &str| {
            let start = writer.literal(&format!(r#"{{"name": "{name}", "{key}": "#));
            format!(r#"{start} {} "}}""#, writer.json_arguments(parameters))
        };
        match self.dialect.body {
            Body::Object { key } => object(self, key),
            Body::List => object(self, "arguments"),
            Body::Arguments => self.json_arguments(parameters),
            Body::Python => {
                let fields = self.fields(parameters, |writer, key, schema| {
                    format!("{} {}", writer.literal(&format!("{key}=")), writer.json(schema, parameters))
                });
                format!(r#"{} {} ")""#, self.literal(&format!("{name}(")), self.in_order(fields, r#"", ""#))
            }
            Body::Named(Named { open, after_name, arguments, close }) => {
                let arguments = match arguments {
                    Arguments::Json => self.json_arguments(parameters),
                    Arguments::Gemma => self.gemma_object(parameters, parameters, 0),
                    Arguments::Tags(tags) => {
                        let fields =
                            self.fields(parameters, |it, key, schema| it.tagged(tags, key, schema, parameters));
                        self.in_order(fields, "")
                    }
                };
                let header = match self.dialect.ids {
                    Ids::Any | Ids::Short => self.literal(&format!("{open}{name}{after_name}")),
                    Ids::Numbered => {
                        format!(
                            "{} /[0-9]{{1,6}}/ {}",
                            self.literal(&format!("{open}{name}:")),
                            self.literal(after_name)
                        )
                    }
                };
                format!("{header} {arguments} {}", self.literal(close))
            }
        }
    }

    fn json_arguments(&mut self, parameters: &Json) -> String {
        let mut schema = parameters.clone();
        schema["type"] = json!("object");
        // A tool that lists its parameters has no use for others.
        if schema.get("properties").is_some() && schema.get("additionalProperties").is_none() {
            schema["additionalProperties"] = json!(false);
        }
        self.rule(&json_rule(&schema, true))
    }

    /// One parameter's value, with the definitions that it may refer to.
    fn json(&mut self, schema: &Json, root: &Json) -> String {
        let mut whole = Json::Object(schema.as_object().cloned().unwrap_or_default());
        if schema.to_string().contains("\"$ref\"") {
            for key in ["$defs", "definitions"].into_iter().filter(|key| root.get(key).is_some()) {
                whole[key] = root[key].clone();
            }
        }
        self.rule(&json_rule(&whole, true))
    }

    fn tagged(&mut self, tags: Tags, key: &str, schema: &Json, root: &Json) -> String {
        let Tags { open, after_key, before_json, close } = tags;
        if let Some(values) = choices(schema::referent(schema, root).unwrap_or(schema)) {
            return self.one_of(values.iter().map(|value| calls::tagged(tags, key, value)));
        }
        if Types::of(schema, root).has("string") {
            let start = self.literal(&format!("{open}{key}{after_key}"));
            let spaces = self.literal(&close[close.trim_end().len()..]);
            return format!("{start} {} {spaces}", self.until(close.trim()));
        }
        let start = self.literal(&format!("{open}{key}{}", before_json.unwrap_or(after_key)));
        format!("{start} {} {}", self.json(schema, root), self.literal(close))
    }

    fn one_of(&self, texts: impl Iterator<Item = String>) -> String {
        format!("({})", Vec::from_iter(texts.map(|text| self.literal(&text))).join(" | "))
    }

    fn fields(&mut self, object: &Json, mut rule: impl FnMut(&mut Self, &str, &Json) -> String) -> Vec<Field> {
        let is_required = |key: &str| object["required"].as_array().is_some_and(|keys| keys.iter().any(|it| it == key));
        let properties = object["properties"].as_object().into_iter().flatten();
        let fields =
            properties.map(|(key, schema)| Field { rule: rule(self, key, schema), is_required: is_required(key) });
        fields.collect()
    }

    /// The required fields and any of the others, with `gap` between them.
    fn in_order(&mut self, fields: Vec<Field>, gap: &str) -> String {
        // Built from the end: what may follow a field, and what there may be if none has come yet.
        let mut after_one = String::new();
        let mut from_start = String::new();
        for Field { rule, is_required } in fields.into_iter().rev() {
            let field = self.rule(&rule);
            let first = format!("{field} {after_one}");
            from_start = self.rule(&match (is_required, from_start.is_empty()) {
                (true, _) => first,
                (false, true) => format!("({first})?"),
                (false, false) => format!("{first} | {from_start}"),
            });
            after_one = self.rule(&format!("({gap} {field}){} {after_one}", if is_required { "" } else { "?" }));
        }
        from_start
    }

    fn gemma_object(&mut self, schema: &Json, root: &Json, depth: usize) -> String {
        // Its template shows the model every object with the keys in order.
        let mut sorted = schema.clone();
        if let Some(Json::Object(properties)) = sorted.get_mut("properties") {
            properties.sort_keys();
        }
        let fields = self.fields(&sorted, |writer, key, schema| {
            format!("{} {}", writer.literal(&format!("{key}:")), writer.gemma_value(schema, root, depth + 1))
        });
        format!(r#""{{" {} "}}""#, self.in_order(fields, r#"",""#))
    }

    fn gemma_value(&mut self, schema: &Json, root: &Json, depth: usize) -> String {
        let schema = schema::referent(schema, root).unwrap_or(schema);
        self.gemma_schemas += 1;
        if depth > MAX_GEMMA_DEPTH || self.gemma_schemas > MAX_GEMMA_SCHEMAS {
            return self.gemma_any();
        }
        if let Some(values) = choices(schema) {
            return self.one_of(values.iter().map(calls::gemma_value));
        }
        let branches = schema["anyOf"].as_array().or(schema["oneOf"].as_array()).into_iter().flatten();
        let mut options = Vec::from_iter(branches.map(|branch| self.gemma_value(branch, root, depth + 1)));
        let names = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        for name in names.iter().filter_map(Json::as_str) {
            options.push(match name {
                "string" => self.gemma_string(),
                "integer" => "INTEGER".into(),
                "number" => "NUMBER".into(),
                "boolean" => r#""true" | "false""#.into(),
                "null" => r#""null""#.into(),
                "array" => list("[", &self.gemma_value(&schema["items"], root, depth + 1), "]"),
                "object" if schema["properties"].is_object() => self.gemma_object(schema, root, depth),
                _ => list("{", &format!(r#"KEY ":" {}"#, self.gemma_any()), "}"),
            });
        }
        if options.is_empty() { self.gemma_any() } else { self.rule(&options.join(" | ")) }
    }

    fn gemma_string(&mut self) -> String {
        format!("{} {}", self.literal(GEMMA_QUOTE), self.until(GEMMA_QUOTE))
    }

    fn gemma_any(&mut self) -> String {
        if !self.rules.contains("\nany: ") {
            let scalars = format!(r#"{} | NUMBER | "true" | "false" | "null""#, self.gemma_string());
            self.rules +=
                &format!("\nany: {scalars} | {} | {}\n", list("[", "any", "]"), list("{", r#"KEY ":" any"#, "}"));
        }
        "any".into()
    }
}

fn list(open: &str, item: &str, close: &str) -> String {
    format!(r#""{open}" ({item} ("," {item})*)? "{close}""#)
}

/// The values, if the schema lists them.
fn choices(schema: &Json) -> Option<&[Json]> {
    let listed = schema["enum"].as_array().map(Vec::as_slice).filter(|values| !values.is_empty());
    listed.or(schema.get("const").map(std::slice::from_ref))
}
