//! `${NAME}` and `${file:PATH}` in settings. They are replaced after the TOML is parsed, so a value
//! with quotes in it cannot break the file.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    problem::{Problem, Within},
    values::{Secret, read_secret},
};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const FILE: &str = "file:";

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The files that have been read for settings, and what each held.
#[derive(Default)]
pub(super) struct Secrets(HashMap<PathBuf, Secret>);

impl Secrets {
    /// Fills in every string of a settings file, whose relative paths start from `folder`.
    pub fn fill(
        &mut self,
        table: &mut toml::Table,
        folder: &Path,
        variables: Variables,
    ) -> Result<(), Problem> {
        each_string(table, &mut |text| self.expand(text, folder, Some(variables)))
    }

    /// Fills in flags and variables. Their `${NAME}`s are a shell's, and are left alone.
    pub fn fill_flags(&mut self, table: &mut toml::Table) -> Result<(), Problem> {
        each_string(table, &mut |text| self.expand(text, Path::new(""), None))
    }

    /// Has a secret that is the whole of a file follow that file from now on.
    pub fn tie(&self, secret: &mut Secret) {
        let same = self.0.iter().filter(|(_, read)| *read == secret);
        if let Some(path) = same.map(|(path, _)| path).min() {
            secret.follow(path);
        }
    }

    fn expand(
        &mut self,
        mut text: &str,
        folder: &Path,
        variables: Option<Variables>,
    ) -> Result<String, Problem> {
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once("${") {
            expanded += before;
            let is_ours = variables.is_some() || after.starts_with(FILE);
            if before.ends_with('$') || !is_ours {
                expanded += if is_ours { "{" } else { "${" };
                text = after;
                continue;
            }
            let (inside, rest) = (after.split_once('}'))
                .ok_or_else(|| Problem::new("a `${` is not closed: add `}`, or write `$${`"))?;
            let value = match inside.strip_prefix(FILE).filter(|path| !path.starts_with('-')) {
                Some(path) => self.read(folder.join(path))?,
                None => variable(inside, variables.unwrap_or(&|_| None))?,
            };
            match is_password(&expanded, rest) {
                true => expanded.extend(utf8_percent_encode(&value, RESERVED)),
                false => expanded += &value,
            }
            if expanded.len() as u64 > crate::limits::SMALL_FILE {
                return Err(Problem::new("this is over the limit of 1 MiB: shorten it"));
            }
            text = rest;
        }
        Ok(expanded + text)
    }

    fn read(&mut self, path: PathBuf) -> Result<String, Problem> {
        if !self.0.contains_key(&path) {
            self.0.insert(path.clone(), read_secret(&path).map_err(Problem::new)?.into());
        }
        Ok(self.0[&path].expose().into())
    }
}

/// The value of a flag that is no key of the settings.
pub fn secret_from_flag(text: &str) -> Result<Secret, String> {
    let expanded = Secrets::default().expand(text, Path::new(""), None);
    expanded.map(Secret::from).map_err(|problem| problem.message)
}

fn variable(inside: &str, lookup: Variables) -> Result<String, Problem> {
    match inside.split_once(":-") {
        Some((name, default)) => {
            Ok(lookup(name).filter(|value| !value.is_empty()).unwrap_or(default.into()))
        }
        None => lookup(inside).ok_or_else(|| {
            // What is no name may be a part of a password.
            if !inside.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Problem::new("a `${` is followed by no variable's name: write `$${`");
            }
            Problem::new(format!(
                "the environment variable {inside} is not set: \
                 set it, or write ${{{inside}:-default}}"
            ))
        }),
    }
}

/// Whether a value stands between `SCHEME://USER:` and `@`, where it has to be escaped.
fn is_password(before: &str, after: &str) -> bool {
    let user = || before.strip_suffix(':')?.rsplit_once("://").map(|(_, user)| user);
    after.starts_with('@') && user().is_some_and(|user| !user.contains(['/', ':']))
}

type Change<'a> = &'a mut dyn FnMut(&str) -> Result<String, Problem>;

fn each_string(table: &mut toml::Table, change: Change) -> Result<(), Problem> {
    table.iter_mut().try_for_each(|(key, value)| each_string_in(value, change).within(key))
}

fn each_string_in(value: &mut toml::Value, change: Change) -> Result<(), Problem> {
    match value {
        toml::Value::String(text) => change(text).map(|changed| *text = changed),
        toml::Value::Table(table) => each_string(table, change),
        toml::Value::Array(values) => (values.iter_mut().enumerate())
            .try_for_each(|(index, value)| each_string_in(value, change).within(index)),
        _ => Ok(()),
    }
}
