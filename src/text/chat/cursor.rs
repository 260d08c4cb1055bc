//! Reads markers, names and values from a text that may not be complete yet.

use serde_json::{Map, Number, Value as Json};

use super::dialect::GEMMA_QUOTE;

const MAX_NESTING: usize = 64;

/// Why nothing was read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Halt {
    /// More text may mend it.
    Incomplete,
    Invalid,
}

pub(super) type Parsed<T> = Result<T, Halt>;

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub rest: &'a str,
    /// Whether no more text will come.
    pub is_final: bool,
}

pub(super) fn is_name_letter(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.:/".contains(letter)
}

impl<'a> Cursor<'a> {
    /// What it means that the text ends here.
    pub fn ran_out(&self) -> Halt {
        if self.is_final { Halt::Invalid } else { Halt::Incomplete }
    }

    /// Takes `marker` if it comes next. White space may be left out of it, or come before it and its tags.
    pub fn eat(&mut self, marker: &str) -> Parsed<bool> {
        let mut rest = self.rest;
        let mut may_have_spaces = true;
        for wanted in marker.chars() {
            if wanted.is_whitespace() {
                may_have_spaces = true;
                continue;
            }
            if std::mem::take(&mut may_have_spaces) || wanted == '<' {
                rest = rest.trim_start();
            }
            match rest.strip_prefix(wanted) {
                Some(after) => rest = after,
                None if rest.is_empty() && !self.is_final => return Err(Halt::Incomplete),
                None => return Ok(false),
            }
        }
        self.rest = rest;
        Ok(true)
    }

    pub fn sees(mut self, marker: &str) -> Parsed<bool> {
        self.eat(marker)
    }

    pub fn expect(&mut self, marker: &str) -> Parsed<()> {
        if self.eat(marker)? { Ok(()) } else { Err(Halt::Invalid) }
    }

    /// At least one such letter, after any white space. Something must follow, or it may have been cut short.
    pub fn word(&mut self, is_letter: impl Fn(char) -> bool) -> Parsed<&'a str> {
        let text = self.rest.trim_start();
        let (word, rest) = text.split_at(text.find(|letter| !is_letter(letter)).ok_or(self.ran_out())?);
        self.rest = rest;
        if word.is_empty() { Err(Halt::Invalid) } else { Ok(word) }
    }

    /// The text before `marker`, as it is. The marker is taken too.
    pub fn until(&mut self, marker: &str) -> Parsed<&'a str> {
        let (text, rest) = self.rest.split_once(marker).ok_or(self.ran_out())?;
        self.rest = rest;
        Ok(text)
    }

    /// Items with commas between them, and then `close`.
    pub fn items<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close)? {
            items.push(item(self)?);
            if !self.eat(",")? {
                self.expect(close)?;
                break;
            }
        }
        Ok(items)
    }

    /// JSON, or a value as Python or Gemma 4 writes it. Models mix them up, and none can be taken for another.
    pub fn value(&mut self) -> Parsed<Json> {
        self.nested_value(0)
    }

    pub fn object(&mut self) -> Parsed<Map<String, Json>> {
        self.expect("{")?;
        self.entries(0)
    }

    fn nested_value(&mut self, depth: usize) -> Parsed<Json> {
        if depth > MAX_NESTING {
            return Err(Halt::Invalid);
        }
        if let Some(text) = self.string()? {
            return Ok(text.into());
        }
        if self.eat("{")? {
            return self.entries(depth).map(Json::Object);
        }
        if self.eat("[")? {
            return self.items("]", |cursor| cursor.nested_value(depth + 1)).map(Json::Array);
        }
        match self.word(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter))? {
            "true" | "True" => Ok(true.into()),
            "false" | "False" => Ok(false.into()),
            "null" | "None" => Ok(Json::Null),
            word => number(word).map(Json::Number).ok_or(Halt::Invalid),
        }
    }

    fn entries(&mut self, depth: usize) -> Parsed<Map<String, Json>> {
        let entries = self.items("}", |cursor| {
            let key = match cursor.string()? {
                Some(key) => key,
                None => cursor.word(|letter| !":,{}\n".contains(letter))?.trim_end().to_owned(),
            };
            cursor.expect(":")?;
            Ok((key, cursor.nested_value(depth + 1)?))
        });
        entries.map(Map::from_iter)
    }

    /// `None` if no string comes next.
    fn string(&mut self) -> Parsed<Option<String>> {
        if self.eat(GEMMA_QUOTE)? {
            return Ok(Some(self.until(GEMMA_QUOTE)?.to_owned()));
        }
        self.rest = self.rest.trim_start();
        if !self.rest.starts_with(['"', '\'']) {
            return Ok(None);
        }
        let quote = self.letter()?;
        let mut text = String::new();
        loop {
            let (plain, rest) = self.rest.split_at(self.rest.find([quote, '\\']).ok_or(self.ran_out())?);
            text += plain;
            self.rest = &rest[1..];
            if rest.starts_with('\\') {
                self.escape(&mut text)?;
            } else if quote == '"' || self.ends_value()? {
                return Ok(Some(text));
            } else {
                // An apostrophe, which LFM2's template does not escape.
                text.push(quote);
            }
        }
    }

    fn ends_value(&self) -> Parsed<bool> {
        let next = self.rest.trim_start().chars().next().ok_or(self.ran_out())?;
        Ok(",:)]}".contains(next))
    }

    /// What follows a backslash.
    fn escape(&mut self, text: &mut String) -> Parsed<()> {
        let letter = self.letter()?;
        match letter {
            'n' => text.push('\n'),
            'r' => text.push('\r'),
            't' => text.push('\t'),
            'b' => text.push('\u{8}'),
            'f' => text.push('\u{c}'),
            '"' | '\'' | '\\' | '/' => text.push(letter),
            'u' => {
                let mut units = vec![self.code_unit()?];
                if (0xd800..0xdc00).contains(&units[0]) && self.eat("\\u")? {
                    units.push(self.code_unit()?);
                }
                *text += &String::from_utf16_lossy(&units);
            }
            // As in Python, so that a regular expression's `\d` stays.
            _ => text.extend(['\\', letter]),
        }
        Ok(())
    }

    fn code_unit(&mut self) -> Parsed<u16> {
        (0..4).try_fold(0, |unit, _| Ok(unit << 4 | self.letter()?.to_digit(16).ok_or(Halt::Invalid)? as u16))
    }

    fn letter(&mut self) -> Parsed<char> {
        let letter = self.rest.chars().next().ok_or(self.ran_out())?;
        self.rest = &self.rest[letter.len_utf8()..];
        Ok(letter)
    }
}

fn number(word: &str) -> Option<Number> {
    match word.parse::<i128>().ok().and_then(Number::from_i128) {
        Some(whole) => Some(whole),
        None => Number::from_f64(word.parse().ok()?),
    }
}
