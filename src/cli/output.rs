//! Results on standard output, for a person or as JSON.

use std::io::{ErrorKind, IsTerminal, Write};

use anyhow::Result;
use serde::Serialize;

const COLUMN_GAP: u16 = 2;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Print JSON, with times in seconds and null for unknown
    #[arg(long)]
    pub json: bool,
}

impl Output {
    pub fn print<T: Serialize>(&self, result: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(result)? } else { text(result) };
        print(&text)
    }
}

pub fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Replaces control characters, so that a name cannot move the cursor or start a new line.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// The values are ANSI colour codes.
#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Yellow = 33,
}

/// Colours a line, if standard output is a terminal and `NO_COLOR` is not set.
pub fn paint(line: &str, colour: Option<Colour>) -> String {
    let colour_allowed = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    match colour.filter(|_| colour_allowed && std::io::stdout().is_terminal()) {
        Some(colour) => format!("\x1b[{}m{line}\x1b[0m", colour as u8),
        None => line.into(),
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = rows.map(|row| row.map(|cell| plain(&cell)));
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, COLUMN_GAP));
    }
    table.trim_fmt()
}

/// A value, or a dash for an unknown one.
pub fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
