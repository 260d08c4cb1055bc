//! Cuts a template into text and tags, and a tag into nested tokens.

use minijinja::{Error, ErrorKind};

use super::budget::within;

const MAX_TAG_TOKENS: usize = 2000;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// A name or a keyword.
    Word(&'a str),
    /// A string or a number.
    Literal(&'a str),
    Symbol(&'a str),
    /// The opening bracket, and what is inside.
    Group(char, Vec<Token<'a>>),
}

pub(super) struct Tag<'a> {
    /// The text and the comments before it.
    pub before: &'a str,
    /// Such as `{%-`.
    pub open: &'a str,
    pub tokens: Vec<Token<'a>>,
    /// Newlines between the tokens.
    pub newlines: usize,
    pub close: &'a str,
}

pub(super) struct Lexer<'a> {
    source: &'a str,
    /// What has not been read yet.
    pub rest: &'a str,
    tag_tokens: usize,
    newlines: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(source: &'a str) -> Self {
        Self { source, rest: source, tag_tokens: 0, newlines: 0 }
    }

    /// `None` if only text is left.
    pub fn next_tag(&mut self) -> Result<Option<Tag<'a>>, Error> {
        let Some(start) = self.find_tag() else { return Ok(None) };
        let before = self.take(start);
        let has_sign = self.rest[2..].starts_with(['-', '+']);
        let open = self.take(2 + usize::from(has_sign));
        self.tag_tokens = 0;
        self.newlines = 0;
        let ends = if open.starts_with("{{") { ["}}", "-}}", "+}}"] } else { ["%}", "-%}", "+%}"] };
        let (tokens, close) = self.tokens_until(&ends)?;
        Ok(Some(Tag { before, open, tokens, newlines: self.newlines, close }))
    }

    /// Takes the text of a `raw` block, up to the tag that ends it.
    pub fn raw_text(&mut self) -> Result<&'a str, Error> {
        let is_end = |&start: &usize| {
            let inside = self.rest[start + 2..].trim_start_matches(['-', '+']);
            inside.trim_start().starts_with("endraw")
        };
        let end = self.rest.match_indices("{%").map(|(start, _)| start).find(is_end);
        let end = end.ok_or_else(|| self.error("a raw block has no end"))?;
        Ok(self.take(end))
    }

    fn find_tag(&self) -> Option<usize> {
        let mut start = 0;
        loop {
            start += self.rest[start..].find('{')?;
            match self.rest.as_bytes().get(start + 1)? {
                b'{' | b'%' => return Some(start),
                b'#' => start += 2 + self.rest[start + 2..].find("#}")? + 2,
                _ => start += 1,
            }
        }
    }

    fn tokens_until(&mut self, ends: &[&str]) -> Result<(Vec<Token<'a>>, &'a str), Error> {
        let mut tokens = Vec::new();
        loop {
            let spaces = self.take(self.rest.len() - self.rest.trim_ascii_start().len());
            self.newlines += spaces.matches('\n').count();
            if let Some(end) = ends.iter().find(|end| self.rest.starts_with(**end)) {
                return Ok((tokens, self.take(end.len())));
            }
            self.tag_tokens = within(self.tag_tokens + 1, MAX_TAG_TOKENS, "tokens in a tag")?;
            tokens.push(self.token()?);
        }
    }

    fn token(&mut self) -> Result<Token<'a>, Error> {
        let first = self.rest.chars().next().ok_or_else(|| self.error("a tag has no end"))?;
        if let Some(pair) = ["//", "**", "==", "!=", ">=", "<="].iter().find(|pair| self.rest.starts_with(**pair)) {
            return Ok(Token::Symbol(self.take(pair.len())));
        }
        match first {
            '(' | '[' | '{' => {
                self.take(1);
                Ok(Token::Group(first, self.tokens_until(&[closing(first)])?.0))
            }
            '"' | '\'' => {
                let len = string_len(self.rest).ok_or_else(|| self.error("a string has no end"))?;
                Ok(Token::Literal(self.take(len)))
            }
            '0'..='9' => Ok(Token::Literal(self.take(number_len(self.rest)))),
            _ if is_word_letter(first) => {
                let len = self.rest.find(|letter| !is_word_letter(letter)).unwrap_or(self.rest.len());
                Ok(Token::Word(self.take(len)))
            }
            _ if "+-*/%.,:~|=<>".contains(first) => Ok(Token::Symbol(self.take(1))),
            _ => Err(self.error(&format!("unexpected {first:?}"))),
        }
    }

    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        taken
    }

    fn error(&self, problem: &str) -> Error {
        let line = 1 + self.source[..self.source.len() - self.rest.len()].matches('\n').count();
        Error::new(ErrorKind::SyntaxError, format!("{problem} (in template:{line})"))
    }
}

pub(super) fn closing(bracket: char) -> &'static str {
    match bracket {
        '(' => ")",
        '[' => "]",
        _ => "}",
    }
}

fn is_word_letter(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// With both quotes.
fn string_len(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    let mut index = 1;
    while *bytes.get(index)? != bytes[0] {
        index += if bytes[index] == b'\\' { 2 } else { 1 };
    }
    Some(index + 1)
}

fn number_len(text: &str) -> usize {
    let bytes = text.as_bytes();
    let is_part = |index: usize| {
        let digit_follows = bytes.get(index + 1).is_some_and(u8::is_ascii_digit);
        match bytes[index] {
            b'.' => digit_follows,
            b'+' | b'-' => digit_follows && bytes[index - 1].eq_ignore_ascii_case(&b'e'),
            byte => byte.is_ascii_alphanumeric() || byte == b'_',
        }
    };
    (1..bytes.len()).find(|&index| !is_part(index)).unwrap_or(bytes.len())
}
