//! `state.json`: what must survive a restart even if the history is damaged.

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

use super::removed_pools::KnownPool;
use crate::{
    control::{AlertKey, OverrideTable},
    report::UndeliveredEvents,
};

const FORMAT: u32 = 1;

/// A change of its serialized form is a new format, which needs a migration.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct StoredState {
    #[serde(rename = "holds")]
    pub overrides: OverrideTable,
    #[serde(rename = "pools")]
    pub known_pools: BTreeMap<String, KnownPool>,
    #[serde(rename = "alerts")]
    pub firing_alerts: Vec<AlertKey>,
    #[serde(rename = "unsent")]
    pub undelivered: UndeliveredEvents,
}

#[derive(Serialize, Deserialize)]
struct VersionedState {
    format: u32,
    #[serde(flatten)]
    state: StoredState,
}

#[derive(Clone)]
pub(super) struct StateFile {
    /// Locked during a write.
    path: Arc<Mutex<PathBuf>>,
    /// The state that is in the file, or is about to be written to it.
    latest: watch::Sender<StoredState>,
    /// Why the last write failed, if it did.
    problem: watch::Sender<Option<String>>,
}

impl StateFile {
    /// A file that cannot be read is an error, because a pause in it must not end unnoticed.
    pub fn open(path: PathBuf) -> Result<(Self, StoredState)> {
        let state = read(&path).with_context(|| {
            format!("cannot read {} (without it, pauses and overrides end)", path.display())
        })?;
        let file = Self {
            path: Arc::new(Mutex::new(path)),
            latest: watch::Sender::new(state.clone()),
            problem: watch::Sender::new(None),
        };
        Ok((file, state))
    }

    /// Writes on another thread, and then calls `done` with the problem, if there was one.
    pub fn save(&self, state: StoredState, done: impl FnOnce(Option<String>) + Send + 'static) {
        self.latest.send_replace(state);
        let file = self.clone();
        tokio::task::spawn_blocking(move || done(file.write_latest()));
    }

    /// Writes on this thread. At shutdown, another thread may never get to it.
    pub fn save_blocking(&self, state: StoredState) {
        self.latest.send_replace(state);
        self.write_latest();
    }

    /// Threads may get here out of order, so each writes the latest state and not its own.
    fn write_latest(&self) -> Option<String> {
        let path = self.path.lock().expect("a write does not panic");
        let state = self.latest.borrow().clone();
        let problem = write(&path, state).err().map(|error| {
            format!(
                "pauses and overrides will not last through a restart, as {} cannot be \
                 written: {error}",
                path.display()
            )
        });
        self.problem.send_replace(problem.clone());
        problem
    }

    pub fn has_saved(&self, undelivered: &UndeliveredEvents) -> bool {
        self.latest.borrow().undelivered == *undelivered
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }
}

fn read(path: &Path) -> Result<StoredState> {
    let bytes = match fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(StoredState::default());
        }
        result => result?,
    };
    let file: VersionedState = serde_json::from_slice(&bytes).context("fix it or move it away")?;
    ensure!(file.format <= FORMAT, "it is from a newer queuepace: upgrade, or move it away");
    Ok(file.state)
}

/// Writes a temporary file and renames it, so that a crash leaves the old state or the new.
fn write(path: &Path, state: StoredState) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    let temporary = path.with_extension(format!("{}.new", std::process::id()));
    let result = fs::File::create(&temporary).and_then(|mut file| {
        file.write_all(&serde_json::to_vec_pretty(&VersionedState { format: FORMAT, state })?)?;
        file.sync_all()?;
        fs::rename(&temporary, path)
    });
    if result.is_err() {
        _ = fs::remove_file(&temporary);
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::ServiceRef,
        model::{Alert, Override},
    };

    const WRITTEN_BY_0_1: &str = include_str!("../../tests/fixtures/0.1/state.json");

    fn file_with(text: &str) -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.json");
        fs::write(&path, text).unwrap();
        (folder, path)
    }

    #[test]
    fn the_file_of_0_1_is_read_whole_and_written_the_same() {
        let (_folder, path) = file_with(WRITTEN_BY_0_1);
        let (file, state) = StateFile::open(path.clone()).unwrap();

        let pause = Override { workers: None, until: None, above_max: false };
        assert_eq!(state.overrides["mail"].value, Some(pause));
        assert_eq!(state.overrides["invoices"].value, None);
        let swarm_pool = KnownPool {
            file: "/srv/shop/queuepace.toml".into(),
            service: Some(ServiceRef::Swarm("shop_thumbnails".into())),
            drain_seconds: 1800,
        };
        assert_eq!(state.known_pools["thumbnails"], swarm_pool);
        assert_eq!(
            state.firing_alerts[..2],
            [(None, Alert::MetricsLost), (Some("orders".into()), Alert::SlaMissed)]
        );
        assert_eq!(state.undelivered[0].1.len(), 5);

        fs::remove_file(&path).unwrap();
        file.save_blocking(state);
        assert_eq!(fs::read_to_string(path).unwrap(), WRITTEN_BY_0_1);
    }

    #[test]
    fn a_damaged_file_and_one_of_a_later_format_are_errors() {
        for (text, remedy) in [("{", "fix it"), (r#"{"format": 2}"#, "upgrade")] {
            let (_folder, path) = file_with(text);
            let error = StateFile::open(path).err().unwrap();
            assert!(format!("{error:#}").contains(remedy), "{error:#}");
        }
    }
}
