//! What is wrong with settings, and at which key.

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;

use crate::limits;

/// Settings that cannot be used. The text names the place, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// A fault at a key. Whoever made the table knows the line, flag or label that the key came from.
#[derive(Debug)]
pub(super) struct Problem {
    /// Keys from the outside in; an array's index is its number.
    pub path: Vec<String>,
    pub message: String,
}

impl Problem {
    pub fn new(message: impl Into<String>) -> Self {
        Self { path: Vec::new(), message: message.into() }
    }

    pub fn at(key: &str, message: impl Into<String>) -> Self {
        Self { path: vec![key.into()], message: message.into() }
    }
}

pub(super) trait Within {
    /// Says which table or array element the problem lies in.
    fn within(self, key: impl ToString) -> Self;
}

impl<T> Within for Result<T, Problem> {
    fn within(self, key: impl ToString) -> Self {
        self.map_err(|mut problem| {
            problem.path.insert(0, key.to_string());
            problem
        })
    }
}

pub(super) fn read<T: DeserializeOwned>(table: toml::Table) -> Result<T, Problem> {
    for (key, most) in limits::TABLES {
        let count = table.get(key).and_then(toml::Value::as_table).map_or(0, toml::Table::len);
        at_most(most, count).within(key)?;
    }
    check_lists(&table)?;
    serde_path_to_error::deserialize(table).map_err(|error| Problem {
        path: (error.path().iter())
            .filter_map(|segment| match segment {
                Segment::Seq { index } => Some(index.to_string()),
                Segment::Map { key } => Some(key.clone()),
                Segment::Enum { .. } | Segment::Unknown => None,
            })
            .collect(),
        message: reword(error.inner().message()),
    })
}

fn check_lists(table: &toml::Table) -> Result<(), Problem> {
    let inner = |value: &toml::Value| value.as_table().map_or(Ok(()), check_lists);
    table.iter().try_for_each(|(key, value)| {
        let Some(items) = value.as_array() else { return inner(value).within(key) };
        if let Some((_, most)) = limits::LISTS.iter().find(|(limited, _)| limited == key) {
            at_most(*most, items.len()).within(key)?;
        }
        items.iter().enumerate().try_for_each(|(index, it)| inner(it).within(index)).within(key)
    })
}

fn at_most(most: usize, count: usize) -> Result<(), Problem> {
    let remedy = || Problem::new(format!("{count} are over the limit of {most}: use fewer"));
    (count <= most).then_some(()).ok_or_else(remedy)
}

/// Serde's messages, in the words of a settings file.
fn reword(message: &str) -> String {
    // A string in the wrong place may be a password.
    if let Some(rest) = message.strip_prefix("invalid type: string ")
        && let Some((_, expected)) = rest.rsplit_once(", expected ")
    {
        let expected = if expected.starts_with("struct") { "a table" } else { expected };
        return format!("expected {expected}, not a string");
    }
    if message.starts_with("unknown field") {
        let mut names = message.split('`').skip(1).step_by(2);
        if let Some(unknown) = names.next()
            && let Some(known) = nearest(unknown, names)
        {
            return format!("unknown key `{unknown}`: did you mean `{known}`?");
        }
    }
    message.replacen("unknown field", "unknown key", 1).replacen("missing field", "missing key", 1)
}

/// The known name that `unknown` is most likely a slip for.
pub(super) fn nearest<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    known
        .map(|name| (strsim::jaro_winkler(&unknown.to_lowercase(), &name.to_lowercase()), name))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}
