//! The kinds of value that a key can hold.

use std::{borrow::Cow, fmt, path::Path, str::FromStr, sync::Arc, time::Duration};

use itertools::Itertools;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer, de::Error};

use crate::{
    limits::{SMALL_FILE, read_text},
    model::{Sla, parse_duration},
};

/// A value that is parsed from its text. Labels and `${NAME}` substitution only produce strings, so
/// `20` and `"20"` are equivalent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Text<T>(pub T);

/// A type that users write as text. Its errors are shown to the user.
pub(super) trait Parse: Sized {
    fn parse(text: &str) -> Result<Self, String>;
}

impl<'de, T: Parse> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::parse(&scalar_as_string(deserializer)?).map(Text).map_err(D::Error::custom)
    }
}

impl<T> JsonSchema for Text<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Text".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "number", "boolean"] })
    }
}

fn scalar_as_string<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => Ok(text),
        other @ (toml::Value::Array(_) | toml::Value::Table(_)) => {
            Err(D::Error::custom(format!("expected a single value, found {}", other.type_str())))
        }
        other => Ok(other.to_string()),
    }
}

fn parse_as<T: FromStr>(text: &str, expected: &str) -> Result<T, String> {
    text.trim().to_lowercase().parse().map_err(|_| format!("`{text}` is not {expected}"))
}

impl Parse for u32 {
    fn parse(text: &str) -> Result<Self, String> {
        parse_as(text, "a whole number of 0 or more")
    }
}

/// An amount: finite, and not negative.
impl Parse for f64 {
    fn parse(text: &str) -> Result<Self, String> {
        let amount = parse_as::<f64>(text, "a number such as 2 or 0.5")?;
        if !amount.is_finite() || amount < 0.0 {
            return Err(format!("`{text}` is not a number of 0 or more"));
        }
        Ok(amount)
    }
}

impl Parse for bool {
    fn parse(text: &str) -> Result<Self, String> {
        parse_as(text, "true or false")
    }
}

impl Parse for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        parse_duration(text)
    }
}

impl Parse for Option<Sla> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("off") {
            return Ok(None);
        }
        text.parse().map(Some)
    }
}

impl Parse for i32 {
    fn parse(text: &str) -> Result<Self, String> {
        parse_as(text, "a whole number")
    }
}

/// For a value whose meaning depends on another key.
impl Parse for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }
}

const MAX_PERIOD_SECONDS: u64 = 31 * 86_400;

/// A duration in whole seconds, from one second to a month.
#[derive(Clone, Copy)]
pub(super) struct Period(Duration);

impl Period {
    pub fn given_or(given: Option<Text<Self>>, default: Duration) -> Duration {
        given.map_or(default, |Text(period)| period.0)
    }
}

impl Parse for Period {
    fn parse(text: &str) -> Result<Self, String> {
        let time = parse_duration(text)?;
        if time.subsec_nanos() != 0 || !(1..=MAX_PERIOD_SECONDS).contains(&time.as_secs()) {
            return Err(format!("`{text}` does not fit here: use whole seconds, from 1s to 31d"));
        }
        Ok(Self(time))
    }
}

/// Parses one of the given keywords, ignoring case.
pub(super) fn one_of<T: Copy>(text: &str, words: &[(&str, T)]) -> Result<T, String> {
    let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    let known = || words.iter().map(|(word, _)| word).join(", ");
    found.map(|(_, value)| *value).ok_or_else(|| format!("`{text}` is not one of {}", known()))
}

/// One string, or a list of them.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub(super) enum Strings {
    One(String),
    Many(Vec<String>),
}

impl Strings {
    pub fn list(strings: Option<Self>) -> Vec<String> {
        match strings {
            None => Vec::new(),
            Some(Self::One(one)) => vec![one],
            Some(Self::Many(many)) => many,
        }
    }
}

/// Text that must appear in no output.
#[derive(Clone, JsonSchema)]
#[schemars(inline, with = "Text<()>")]
pub struct Secret {
    text: SecretString,
    /// The file that the secret came from, if it is to be read again on each use.
    file: Option<Arc<Path>>,
}

impl Secret {
    pub fn expose(&self) -> &str {
        self.text.expose_secret()
    }

    pub(super) fn track_file(&mut self, file: &Path) {
        self.file = Some(file.into());
    }

    /// Reads the secret's file again, if it has one. While a file is being replaced it may be
    /// missing or empty, and the original value is then used.
    pub fn current(&self) -> Self {
        let read = self.file.as_deref().and_then(|file| read_secret(file).ok());
        read.unwrap_or_else(|| self.expose().into()).into()
    }
}

/// Editors and `echo` end a file with a line break, which is not part of the secret.
pub(super) fn read_secret(path: &Path) -> Result<String, String> {
    match read_text(path, SMALL_FILE)?.trim_end_matches(['\r', '\n']) {
        "" => Err(format!("{} is empty: put the secret in it", path.display())),
        secret => Ok(secret.into()),
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self { text: text.into().into(), file: None }
    }
}

/// Two secrets that track the same file are equal, even if they were read at different times.
impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|secret| secret.expose().as_bytes());
        let same_file = self.file.is_some() && self.file == other.file;
        same_file || subtle::ConstantTimeEq::ct_eq(ours, theirs).into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("***")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        scalar_as_string(deserializer).map(Self::from)
    }
}
