//! A model's settings, by GGUF key, with typed look-ups whose errors name the key.

use std::collections::BTreeMap;

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
pub(crate) enum Value {
    /// Of any width: writers disagree on the widths of keys.
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    List(Vec<Value>),
}

pub(crate) struct Metadata {
    /// What errors call the file.
    pub file: String,
    pub values: BTreeMap<String, Value>,
    /// The keys that the file has for them, where those differ.
    pub spellings: BTreeMap<String, String>,
}

pub(crate) trait FromValue<'a>: Sized {
    fn kind() -> String;
    fn from_value(value: &'a Value) -> Option<Self>;
}

impl Metadata {
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let mistyped = || self.invalid(format!("the setting {} should be {}", self.spelling(key), T::kind()));
        self.values.get(key).map(|value| T::from_value(value).ok_or_else(mistyped)).transpose()
    }

    pub fn required<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.invalid(format!("the setting {} is missing", self.spelling(key))))
    }

    pub fn spelling(&self, key: &str) -> String {
        self.spellings.get(key).map_or(key, String::as_str).to_owned()
    }

    pub fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        Error::invalid_model(&self.file, format!("{problem}; download or convert the model again"))
    }
}

macro_rules! from_value {
    ($type:ty, $kind:literal, $($pattern:pat => $result:expr),+) => {
        impl<'a> FromValue<'a> for $type {
            fn kind() -> String {
                $kind.to_owned()
            }

            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $($pattern => $result,)+
                    _ => None,
                }
            }
        }
    };
}

from_value!(usize, "a whole number", Value::Int(int) => (*int).try_into().ok());
from_value!(i64, "an integer", Value::Int(int) => Some(*int));
from_value!(f64, "a finite number", Value::Float(x) => x.is_finite().then_some(*x), Value::Int(int) => Some(*int as f64));
from_value!(bool, "true or false", Value::Bool(flag) => Some(*flag), Value::Int(int @ 0..=1) => Some(*int == 1));
from_value!(&'a str, "text", Value::Text(text) => Some(text));

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn kind() -> String {
        format!("a list, each entry {}", T::kind())
    }

    fn from_value(value: &'a Value) -> Option<Self> {
        match value {
            Value::List(items) => items.iter().map(T::from_value).collect(),
            _ => None,
        }
    }
}
