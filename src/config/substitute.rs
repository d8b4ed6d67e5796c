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

const ESCAPED_IN_URL: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const FILE_PREFIX: &str = "file:";

type VariableLookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The files that `${file:PATH}` has read, with their contents.
#[derive(Default)]
pub(super) struct SecretFiles(HashMap<PathBuf, Secret>);

impl SecretFiles {
    /// Expands every string of a settings file. Relative paths are resolved against `folder`.
    pub fn substitute_in_file(
        &mut self,
        table: &mut toml::Table,
        folder: &Path,
        variables: VariableLookup,
    ) -> Result<(), Problem> {
        rewrite_strings(table, &mut |text| self.expand(text, folder, Some(variables)))
    }

    /// Expands only `${file:PATH}`. In flags, expanding `${NAME}` is up to the shell.
    pub fn substitute_in_flags(&mut self, table: &mut toml::Table) -> Result<(), Problem> {
        rewrite_strings(table, &mut |text| self.expand(text, Path::new(""), None))
    }

    /// If the secret equals the contents of one of the files, makes it track that file.
    pub fn link_to_file(&self, secret: &mut Secret) {
        let same = self.0.iter().filter(|(_, read)| *read == secret);
        if let Some(path) = same.map(|(path, _)| path).min() {
            secret.track_file(path);
        }
    }

    fn expand(
        &mut self,
        mut text: &str,
        folder: &Path,
        variables: Option<VariableLookup>,
    ) -> Result<String, Problem> {
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once("${") {
            expanded += before;
            let is_supported = variables.is_some() || after.starts_with(FILE_PREFIX);
            // `$${` is the escape for a literal `${`.
            if before.ends_with('$') || !is_supported {
                expanded += if is_supported { "{" } else { "${" };
                text = after;
                continue;
            }
            let (reference, rest) = (after.split_once('}'))
                .ok_or_else(|| Problem::new("a `${` is not closed: add `}`, or write `$${`"))?;
            // `${file:-default}` refers to a variable that is named `file`.
            let value =
                match reference.strip_prefix(FILE_PREFIX).filter(|path| !path.starts_with('-')) {
                    Some(path) => self.read(folder.join(path))?,
                    None => expand_variable(reference, variables.unwrap_or(&|_| None))?,
                };
            if is_password(&expanded, rest) {
                expanded.extend(utf8_percent_encode(&value, ESCAPED_IN_URL));
            } else {
                expanded += &value;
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

/// Expands `${file:PATH}` in a flag that is not part of the settings.
pub fn secret_from_flag(text: &str) -> Result<Secret, String> {
    let expanded = SecretFiles::default().expand(text, Path::new(""), None);
    expanded.map(Secret::from).map_err(|problem| problem.message)
}

fn expand_variable(reference: &str, lookup: VariableLookup) -> Result<String, Problem> {
    match reference.split_once(":-") {
        Some((name, default)) => {
            Ok(lookup(name).filter(|value| !value.is_empty()).unwrap_or(default.into()))
        }
        None => lookup(reference).ok_or_else(|| {
            // Text that is not a valid name may be part of a password, so it is not quoted.
            if !reference.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Problem::new("a `${` is followed by no variable's name: write `$${`");
            }
            Problem::new(format!(
                "the environment variable {reference} is not set: \
                 set it, or write ${{{reference}:-default}}"
            ))
        }),
    }
}

/// Whether a value stands between `SCHEME://USER:` and `@`, where it has to be escaped.
fn is_password(before: &str, after: &str) -> bool {
    let user = || before.strip_suffix(':')?.rsplit_once("://").map(|(_, user)| user);
    after.starts_with('@') && user().is_some_and(|user| !user.contains(['/', ':']))
}

type StringRewrite<'a> = &'a mut dyn FnMut(&str) -> Result<String, Problem>;

fn rewrite_strings(table: &mut toml::Table, rewrite: StringRewrite) -> Result<(), Problem> {
    table.iter_mut().try_for_each(|(key, value)| rewrite_strings_in(value, rewrite).within(key))
}

fn rewrite_strings_in(value: &mut toml::Value, rewrite: StringRewrite) -> Result<(), Problem> {
    match value {
        toml::Value::String(text) => rewrite(text).map(|rewritten| *text = rewritten),
        toml::Value::Table(table) => rewrite_strings(table, rewrite),
        toml::Value::Array(values) => (values.iter_mut().enumerate())
            .try_for_each(|(index, value)| rewrite_strings_in(value, rewrite).within(index)),
        _ => Ok(()),
    }
}
