//! What is wrong with settings, and at which key.

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;

use crate::limits;

/// A known name is suggested only above this Jaro-Winkler similarity, which is 1 for equal names.
const MIN_SUGGESTION_SIMILARITY: f64 = 0.8;

/// Settings that cannot be used. The text names the place, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// An error at a key. The code that built the table turns it into an [`Invalid`], which names the
/// line, the flag or the label that the key came from.
#[derive(Debug)]
pub(super) struct Problem {
    /// The keys and array indexes that lead to the value, outermost first.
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
    /// Prepends a key or an array index to the path of the problem.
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

/// Checks the size limits of `table`, and deserializes it.
pub(super) fn read<T: DeserializeOwned>(table: toml::Table) -> Result<T, Problem> {
    for (key, limit) in limits::TABLES {
        let count = table.get(key).and_then(toml::Value::as_table).map_or(0, toml::Table::len);
        check_count(limit, count).within(key)?;
    }
    check_list_lengths(&table)?;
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

fn check_list_lengths(table: &toml::Table) -> Result<(), Problem> {
    let check_nested = |value: &toml::Value| value.as_table().map_or(Ok(()), check_list_lengths);
    for (key, value) in table {
        let Some(items) = value.as_array() else {
            check_nested(value).within(key)?;
            continue;
        };
        if let Some((_, limit)) = limits::LISTS.iter().find(|(limited, _)| limited == key) {
            check_count(*limit, items.len()).within(key)?;
        }
        for (index, item) in items.iter().enumerate() {
            check_nested(item).within(index).within(key)?;
        }
    }
    Ok(())
}

fn check_count(limit: usize, count: usize) -> Result<(), Problem> {
    if count > limit {
        return Err(Problem::new(format!("{count} are over the limit of {limit}: use fewer")));
    }
    Ok(())
}

/// Rewrites serde's error message in the terms of a settings file.
fn reword(message: &str) -> String {
    // Serde quotes a string of the wrong type, but it may be a password.
    if let Some(rest) = message.strip_prefix("invalid type: string ")
        && let Some((_, expected)) = rest.rsplit_once(", expected ")
    {
        let expected = if expected.starts_with("struct") { "a table" } else { expected };
        return format!("expected {expected}, not a string");
    }
    if message.starts_with("unknown field") {
        let mut names = message.split('`').skip(1).step_by(2);
        if let Some(unknown) = names.next()
            && let Some(known) = closest_match(unknown, names)
        {
            return format!("unknown key `{unknown}`: did you mean `{known}`?");
        }
    }
    message.replacen("unknown field", "unknown key", 1).replacen("missing field", "missing key", 1)
}

/// The known name that `unknown` is most likely a misspelling of.
pub(super) fn closest_match<'a>(
    unknown: &str,
    known: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    known
        .map(|name| (strsim::jaro_winkler(&unknown.to_lowercase(), &name.to_lowercase()), name))
        .filter(|(similarity, _)| *similarity > MIN_SUGGESTION_SIMILARITY)
        .max_by(|(a, _), (b, _)| a.total_cmp(b))
        .map(|(_, name)| name)
}
