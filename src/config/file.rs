//! The settings file: its TOML, its `${NAME}`s, and the line of each key.

use std::{
    fs,
    path::{Path, PathBuf},
};

use toml::de::{DeTable, DeValue};

use super::problem::{Invalid, Problem, Within};

#[derive(Clone, PartialEq)]
pub struct File {
    path: PathBuf,
    text: String,
}

impl File {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let text = fs::read_to_string(path).map_err(|error| {
            Invalid(format!("cannot read {} as UTF-8 text: {error}", path.display()))
        })?;
        Ok(Self::new(path, text))
    }

    pub fn new(path: &Path, text: String) -> Self {
        Self { path: path.into(), text }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }

    pub(super) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub(super) fn table(&self) -> Result<toml::Table, Invalid> {
        // The parser's own display quotes the line, which may hold a password.
        self.text.parse().map_err(|error: toml::de::Error| {
            let place = self.place(error.span().map(|span| span.start));
            Invalid(format!("{place}: this is not valid TOML: {}", error.message()))
        })
    }

    pub(super) fn explain(&self, problem: &Problem) -> Invalid {
        let place = self.place(self.offset_of(&problem.path));
        Invalid(format!("{place}: {}: {}", problem.path.join("."), problem.message))
    }

    fn place(&self, offset: Option<usize>) -> String {
        let Some(offset) = offset else { return self.path.display().to_string() };
        let line = 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        format!("{}:{line}", self.path.display())
    }

    /// Where the key is written or, if it is not, the table that lacks it.
    fn offset_of(&self, path: &[String]) -> Option<usize> {
        let root = DeValue::Table(DeTable::parse(&self.text).ok()?.into_inner());
        let (mut value, mut offset) = (&root, None);
        for key in path {
            let element = || value.get(key.parse::<usize>().ok()?);
            let Some(inner) = value.get(key.as_str()).or_else(element) else { break };
            (value, offset) = (inner.get_ref(), Some(inner.span().start));
        }
        offset
    }
}

/// Replaces `${NAME}` and `${NAME:-default}` in every string; `$${` is a plain `${`. This comes
/// after parsing, so a value with quotes in it cannot break the file.
pub(super) fn substitute(
    table: &mut toml::Table,
    lookup: &impl Fn(&str) -> Option<String>,
) -> Result<(), Problem> {
    table.iter_mut().try_for_each(|(key, value)| substitute_in(value, lookup).within(key))
}

fn substitute_in(
    value: &mut toml::Value,
    lookup: &impl Fn(&str) -> Option<String>,
) -> Result<(), Problem> {
    match value {
        toml::Value::String(text) => expand(text, lookup).map(|expanded| *text = expanded),
        toml::Value::Table(table) => substitute(table, lookup),
        toml::Value::Array(values) => (values.iter_mut().enumerate())
            .try_for_each(|(index, value)| substitute_in(value, lookup).within(index)),
        _ => Ok(()),
    }
}

fn expand(mut text: &str, lookup: &impl Fn(&str) -> Option<String>) -> Result<String, Problem> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded += before;
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let (inside, rest) = (after.split_once('}'))
            .ok_or_else(|| Problem::new("a `${` is not closed: add `}`, or write `$${`"))?;
        expanded += &match inside.split_once(":-") {
            Some((name, default)) => {
                lookup(name).filter(|value| !value.is_empty()).unwrap_or(default.into())
            }
            None => lookup(inside).ok_or_else(|| {
                Problem::new(format!(
                    "the environment variable {inside} is not set: \
                     set it, or write ${{{inside}:-default}}"
                ))
            })?,
        };
        text = rest;
    }
    Ok(expanded + text)
}
