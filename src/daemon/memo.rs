//! What must outlast a restart even if the history is damaged, in a small file of its own.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{holds::Book, roster::Entry};
use crate::{model::Alert, report::Unsent};

const FORMAT: u32 = 1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Memo {
    pub holds: Book,
    /// The pools of the settings file, and those that left it and are not drained yet.
    pub pools: BTreeMap<String, Entry>,
    /// Those that are on, each with its pool.
    pub alerts: Vec<(Option<String>, Alert)>,
    pub unsent: Unsent,
}

#[derive(Serialize, Deserialize)]
struct Versioned {
    format: u32,
    #[serde(flatten)]
    memo: Memo,
}

#[derive(Clone)]
pub(super) struct MemoFile {
    /// Locked during a write.
    path: Arc<Mutex<PathBuf>>,
    latest: watch::Sender<Memo>,
    problem: watch::Sender<Option<String>>,
}

impl MemoFile {
    /// A file that cannot be read is an error: it may hold a pause, which must not be lost unseen.
    pub fn open(path: PathBuf) -> Result<(Self, Memo)> {
        let memo = read(&path).with_context(|| {
            format!("cannot read {} (without it, pauses and overrides end)", path.display())
        })?;
        let (latest, problem) = (watch::Sender::new(memo.clone()), watch::Sender::new(None));
        Ok((Self { path: Arc::new(path.into()), latest, problem }, memo))
    }

    /// Writes it on another thread, and then calls `done` with the problem, if there was one.
    pub fn save(&self, memo: Memo, done: impl FnOnce(Option<String>) + Send + 'static) {
        self.latest.send_replace(memo);
        let file = self.clone();
        tokio::task::spawn_blocking(move || done(file.write_latest()));
    }

    /// For the end, when another thread may never get to it.
    pub fn save_now(&self, memo: Memo) {
        self.latest.send_replace(memo);
        self.write_latest();
    }

    /// Threads may get here out of turn, so each writes the latest.
    fn write_latest(&self) -> Option<String> {
        let path = self.path.lock().expect("a write does not panic");
        let memo = self.latest.borrow().clone();
        let problem = write(&path, memo).err().map(|error| {
            format!(
                "pauses and overrides will not last through a restart, as {} cannot be \
                 written: {error}",
                path.display()
            )
        });
        self.problem.send_replace(problem.clone());
        problem
    }

    pub fn has(&self, unsent: &Unsent) -> bool {
        self.latest.borrow().unsent == *unsent
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }
}

fn read(path: &Path) -> Result<Memo> {
    let text = match fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Memo::default());
        }
        text => text?,
    };
    let file: Versioned = serde_json::from_slice(&text).context("mend it or move it away")?;
    ensure!(file.format <= FORMAT, "it is from a newer queuepace: upgrade, or move it away");
    Ok(file.memo)
}

fn write(path: &Path, memo: Memo) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension(format!("{}.new", std::process::id()));
    let written = fs::File::create(&draft).and_then(|mut file| {
        file.write_all(&serde_json::to_vec_pretty(&Versioned { format: FORMAT, memo })?)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    });
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}
