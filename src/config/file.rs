//! The settings file: its TOML, and the line of each key.

use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use super::problem::{Invalid, Problem};
use crate::limits::{SETTINGS_FILE, read_text};

pub(super) const CURLY_QUOTES: [char; 6] = ['“', '”', '„', '‘', '’', '‚'];

#[derive(Clone, PartialEq)]
pub struct File {
    path: PathBuf,
    text: String,
}

impl File {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        Ok(Self::new(path, read_text(path, SETTINGS_FILE).map_err(Invalid)?))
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
            let offset = error.span().map(|span| span.start);
            let cause = offset
                .and_then(|offset| self.pasted_character_hint(offset))
                .unwrap_or(error.message());
            Invalid(format!("{}: this is not valid TOML: {cause}", self.location(offset)))
        })
    }

    /// Looks in the line at `offset` for characters that look right but are not valid TOML, as text
    /// that is pasted from a word processor or a web page often has.
    fn pasted_character_hint(&self, offset: usize) -> Option<&'static str> {
        let start = self.text.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
        // Such characters are harmless within straight quotes and in comments.
        let line = self.text[start..].lines().next()?;
        let unquoted = line.split(['"', '\'']).step_by(2).flat_map(str::chars);
        unquoted.take_while(|character| *character != '#').find_map(|character| match character {
            _ if CURLY_QUOTES.contains(&character) => {
                Some("it has curly quotes: use straight ones")
            }
            '\u{a0}' | '\u{202f}' => Some("it has a no-break space: type its spaces again"),
            '\u{200b}' | '\u{feff}' => Some("it has an invisible character: type the line again"),
            _ => None,
        })
    }

    pub(super) fn explain(&self, problem: &Problem) -> Invalid {
        let location = self.location(self.offset_of(&problem.path));
        Invalid(format!("{location}: {}: {}", problem.path.join("."), problem.message))
    }

    fn location(&self, offset: Option<usize>) -> String {
        let Some(offset) = offset else { return self.path.display().to_string() };
        let line = 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        format!("{}:{line}", self.path.display())
    }

    /// The offset of the key's value or, if the key is missing, of the table that lacks it.
    fn offset_of(&self, path: &[String]) -> Option<usize> {
        let root = DeValue::Table(DeTable::parse(&self.text).ok()?.into_inner());
        let mut value = &root;
        let mut offset = None;
        for key in path {
            let element = || value.get(key.parse::<usize>().ok()?);
            let Some(inner) = value.get(key.as_str()).or_else(element) else { break };
            value = inner.get_ref();
            offset = Some(inner.span().start);
        }
        offset
    }
}
