//! Rewrites a template's source, so that it pays for each value that it makes.
//!
//! `{% set x = a + b * 2 %}` becomes `{% set x = (((a)|_pay + ((b)|_times(2))|_pay)|_pay)|_tick %}`. That needs
//! nothing of MiniJinja but filters, and of Jinja's grammar only the precedence of its operators.

use minijinja::Error;

use super::{
    budget::{PAY, STORE, TEXT, TICK, TIMES},
    lexer::{Lexer, Tag, Token, closing},
};

/// Text of so few bytes is bounded by the limit on instructions.
const FREE_TEXT_BYTES: usize = 16;

/// Lines keep their numbers, and the white space around tags is treated as before.
pub(super) fn metered(source: &str) -> Result<String, Error> {
    let mut lexer = Lexer::new(source);
    let mut output = String::new();
    // The last tag is left open until it is known how much text follows it.
    let mut unclosed: Option<Tag<'_>> = None;
    while let Some(tag) = lexer.next_tag()? {
        close_tag(unclosed.as_ref(), tag.before, &mut output);
        let code = if tag.open.starts_with("{{") { expressions(&tag.tokens) } else { statement(&tag.tokens) };
        output += &format!("{} {code} {}", tag.open, "\n".repeat(tag.newlines));
        if tag.open.starts_with("{%") && tag.tokens == [Token::Word("raw")] {
            // As ordinary text with its braces in tags, it cannot be taken for anything else.
            close_tag(Some(&tag), &lexer.raw_text()?.replace('{', "{{ '{' }}"), &mut output);
            unclosed = None;
        } else {
            unclosed = Some(tag);
        }
    }
    close_tag(unclosed.as_ref(), lexer.rest, &mut output);
    Ok(output)
}

/// Ends a tag, and writes the text after it. That is paid for by another tag of the same kind.
fn close_tag(tag: Option<&Tag<'_>>, text: &str, output: &mut String) {
    if let Some(tag) = tag {
        let bytes = text.len();
        // A loop with an empty body must still look at the clock.
        let is_repeated = matches!(tag.tokens.first(), Some(Token::Word("for" | "macro" | "call")));
        if bytes > FREE_TEXT_BYTES || is_repeated {
            *output += &match tag.open.starts_with("{{") {
                true => format!("}}}}{{{{ {bytes}|{TEXT} "),
                false => format!("%}}{{% set {TEXT} = {bytes}|{TEXT} "),
            };
        }
        *output += tag.close;
    }
    *output += text;
}

fn statement(tokens: &[Token<'_>]) -> String {
    let [Token::Word(keyword), rest @ ..] = tokens else { return unchanged(tokens) };
    let cut_at = |wanted: Token<'_>| Some(rest.split_at(rest.iter().position(|token| *token == wanted)?));
    match *keyword {
        // These mark a reply for training, and do nothing else.
        "generation" => "with".into(),
        "endgeneration" => "endwith".into(),
        "raw" => "if true".into(),
        "endraw" => "endif".into(),
        "if" | "elif" if !rest.is_empty() => format!("{keyword} ({})|{TICK}", expressions(rest)),
        "for" => match cut_at(Token::Word("in")) {
            Some((targets, source)) => {
                let ticking = |operand: &[Token<'_>]| format!("({})|{TICK}", sum(operand));
                format!("for {} {}", unchanged(targets), between_separators(source, ticking))
            }
            None => unchanged(tokens),
        },
        "set" => {
            let check = |targets: &[Token<'_>]| if targets.contains(&Token::Symbol(".")) { STORE } else { TICK };
            match (cut_at(Token::Symbol("=")), cut_at(Token::Symbol("|"))) {
                (Some((targets, value)), _) => {
                    format!("set {} = {}|{}", unchanged(targets), literal('(', &value[1..]), check(targets))
                }
                (None, Some((targets, chain))) => format!("set {}|{PAY}{}", unchanged(targets), filters(chain)),
                (None, None) => format!("set {}|{PAY}", unchanged(rest)),
            }
        }
        "filter" => format!("filter {PAY}{}", filters(&[&[Token::Symbol("|")], rest].concat())),
        // What follows these must stay a call, or a signature.
        "macro" | "call" | "do" => postfixes(tokens),
        _ => format!("{keyword} {}", between_separators(rest, sum)),
    }
}

/// A list of expressions, with the keys, keywords and colons that it may have.
fn expressions(tokens: &[Token<'_>]) -> String {
    between_separators(tokens, sum)
}

/// Rewrites each run of tokens between the things that bind less tightly than `+`.
fn between_separators(tokens: &[Token<'_>], rewrite: impl Fn(&[Token<'_>]) -> String) -> String {
    let mut pieces = Vec::new();
    let mut start = 0;
    for (index, token) in tokens.iter().enumerate() {
        let is_separator = match token {
            Token::Symbol("," | ":" | "=" | "==" | "!=" | "<" | "<=" | ">" | ">=") => true,
            // As in `f(*arguments)`.
            Token::Symbol("*" | "**") => index == start,
            Token::Word("and" | "or" | "not" | "in" | "if" | "else" | "recursive") => !expects_name(&tokens[..index]),
            _ => false,
        };
        if is_separator {
            pieces.extend((start < index).then(|| rewrite(&tokens[start..index])));
            pieces.push(unchanged(&tokens[index..=index]));
            start = index + 1;
        }
    }
    pieces.extend((start < tokens.len()).then(|| rewrite(&tokens[start..])));
    pieces.join(" ")
}

/// Whether the next word is part of an attribute, a filter or a test, even if it is spelt like a keyword.
fn expects_name(before: &[Token<'_>]) -> bool {
    matches!(before, [.., Token::Symbol("." | "|") | Token::Word("is")] | [.., Token::Word("is"), Token::Word("not")])
}

/// The first operand, and each binary operator of these with the operand after it.
fn operands<'t, 'a>(tokens: &'t [Token<'a>], operators: &[&str]) -> (&'t [Token<'a>], Vec<(&'a str, &'t [Token<'a>])>) {
    let mut rest = Vec::new();
    let mut end = tokens.len();
    for index in (1..tokens.len()).rev() {
        if let Token::Symbol(operator) = tokens[index]
            && operators.contains(&operator)
            && !matches!(tokens[index - 1], Token::Symbol(_))
        {
            rest.push((operator, &tokens[index + 1..end]));
            end = index;
        }
    }
    rest.reverse();
    (&tokens[..end], rest)
}

/// A sum is paid for term by term, so that it is refused before it has been made.
fn sum(tokens: &[Token<'_>]) -> String {
    let (first, rest) = operands(tokens, &["+", "-", "~"]);
    if rest.is_empty() {
        return product(first);
    }
    let paid = |term: &[Token<'_>]| match term {
        [Token::Literal(text)] => (*text).to_owned(),
        _ => format!("({})|{PAY}", product(term)),
    };
    let terms = rest.into_iter().fold(paid(first), |sum, (operator, term)| format!("{sum} {operator} {}", paid(term)));
    format!("({terms})|{PAY}")
}

fn product(tokens: &[Token<'_>]) -> String {
    let (first, rest) = operands(tokens, &["*", "/", "//", "%"]);
    rest.into_iter().fold(factor(first), |left, (operator, right)| match operator {
        "*" => format!("({left})|{TIMES}({})", factor(right)),
        _ => format!("{left} {operator} {}", factor(right)),
    })
}

/// A value with its subscripts, calls, filters and tests.
fn factor(tokens: &[Token<'_>]) -> String {
    let end = tokens.iter().position(|token| matches!(token, Token::Symbol("|") | Token::Word("is")));
    let (value, chain) = tokens.split_at(end.unwrap_or(tokens.len()));
    // A call or a slice makes a value, and a subscript only finds one.
    let is_made = value.iter().skip(1).any(|token| match token {
        Token::Group(bracket, inside) => *bracket == '(' || inside.contains(&Token::Symbol(":")),
        _ => false,
    });
    let payment = if is_made { format!("|{PAY}") } else { String::new() };
    format!("{}{payment}{}", postfixes(value), filters(chain))
}

/// Filters and tests. The result of each filter is paid for.
fn filters(tokens: &[Token<'_>]) -> String {
    let links = tokens.chunk_by(|_, next| !matches!(next, Token::Symbol("|") | Token::Word("is")));
    let rewritten = links.map(|link| match link[0] {
        Token::Symbol("|") => format!("{}|{PAY}", postfixes(link)),
        _ => format!(" {}", postfixes(link)),
    });
    rewritten.collect()
}

/// Rewrites only what is in brackets.
fn postfixes(tokens: &[Token<'_>]) -> String {
    let rewritten = tokens.iter().enumerate().map(|(index, token)| match (token, &tokens[..index]) {
        (Token::Group(bracket, inside), [] | [.., Token::Symbol(_)]) => literal(*bracket, inside),
        (Token::Group(bracket, inside), _) => format!("{bracket} {} {}", expressions(inside), closing(*bracket)),
        _ => unchanged(&tokens[index..=index]),
    });
    Vec::from_iter(rewritten).join(" ")
}

/// A list, a map, a tuple, or one expression in parentheses.
fn literal(bracket: char, inside: &[Token<'_>]) -> String {
    let text = format!("{bracket} {} {}", expressions(inside), closing(bracket));
    let is_collection = bracket != '(' || inside.contains(&Token::Symbol(","));
    if is_collection { format!("({text}|{PAY})") } else { text }
}

fn unchanged(tokens: &[Token<'_>]) -> String {
    let texts = tokens.iter().map(|token| match token {
        Token::Word(text) | Token::Literal(text) | Token::Symbol(text) => (*text).to_owned(),
        Token::Group(bracket, inside) => format!("{bracket} {} {}", unchanged(inside), closing(*bracket)),
    });
    Vec::from_iter(texts).join(" ")
}
