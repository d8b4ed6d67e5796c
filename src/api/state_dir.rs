//! The folder in which queuepace keeps its API token and the state of each project.

use std::{
    fs,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{config::Secret, model::sha256_hex};

/// A longer project name is hashed, because file systems limit the length of a name.
const MAX_FOLDER_NAME_BYTES: usize = 200;
const ESCAPED_IN_FOLDER_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
const OWNER_ONLY_MODE: u32 = 0o600;

pub struct StateDir(pub PathBuf);

impl StateDir {
    /// The project's folder. A dry run gets a separate one, so that it leaves the real state alone.
    pub fn of_project(&self, project: &str, dry_run: bool) -> PathBuf {
        let mut name = utf8_percent_encode(project, ESCAPED_IN_FOLDER_NAME).to_string();
        if name.len() > MAX_FOLDER_NAME_BYTES {
            name = sha256_hex(project);
        }
        self.0.join(if dry_run { "dry-runs" } else { "projects" }).join(name)
    }

    fn token_file(&self) -> PathBuf {
        self.0.join("token")
    }

    pub fn token(&self) -> Option<Secret> {
        let token = fs::read_to_string(self.token_file()).ok()?;
        (!token.trim().is_empty()).then(|| token.trim().into())
    }

    pub(super) fn create_token(&self) -> Result<Secret> {
        let token = format!("{:032x}", rand::random::<u128>());
        write_private(&self.token_file(), &token).with_context(|| {
            format!("cannot write to {}: choose another folder with --state-dir", self.0.display())
        })?;
        Ok(token.into())
    }
}

fn write_private(path: &Path, text: &str) -> std::io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    let mut options = fs::OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(OWNER_ONLY_MODE);
    options.open(path)?.write_all(text.as_bytes())
}
