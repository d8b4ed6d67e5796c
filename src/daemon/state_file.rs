//! `state.json`: what must survive a restart even if the history is damaged.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use super::removed_pools::KnownPool;
use crate::{
    control::{AlertKey, OverrideTable},
    report::UndeliveredEvents,
};

const FORMAT: u32 = 1;
/// A save writes `state.NUMBER.new` first.
const TEMPORARY_EXTENSION: &str = "new";
/// How long the warning about an unreadable file is shown. The log and the history keep it.
const LOAD_WARNING_TIME: Duration = Duration::from_hours(1);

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

/// All that can be read of a file of any format.
#[derive(Deserialize)]
struct FormatOnly {
    format: u32,
}

enum ReadError {
    NewerFormat,
    Unreadable { cause: String },
}

#[derive(Clone)]
pub(super) struct StateFile {
    /// Locked during a write.
    path: Arc<Mutex<PathBuf>>,
    /// The state that is in the file, or is about to be written to it.
    latest: watch::Sender<StoredState>,
    /// Why the last write failed, if it did.
    problem: watch::Sender<Option<String>>,
    /// Why this run began without its state, if it did.
    load_warning: Option<String>,
    opened_at: Instant,
}

impl StateFile {
    /// A file that cannot be read is moved aside, and the state begins empty. Only a file of a
    /// later format is an error, because that release can still use it.
    pub fn open(path: PathBuf) -> Result<(Self, StoredState)> {
        remove_temporary_files(&path);
        let (state, load_warning) = match read(&path) {
            Ok(state) => (state, None),
            Err(ReadError::Unreadable { cause }) => {
                (StoredState::default(), Some(set_aside(&path, &cause)))
            }
            Err(ReadError::NewerFormat) => bail!(
                "{} is from a newer queuepace: upgrade, or move it away, which ends its pauses and \
                 overrides",
                path.display()
            ),
        };
        let file = Self {
            path: Arc::new(Mutex::new(path)),
            latest: watch::Sender::new(state.clone()),
            problem: watch::Sender::new(None),
            load_warning,
            opened_at: Instant::now(),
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
        let path = self.path.lock().unwrap_or_else(PoisonError::into_inner);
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

    pub fn load_warning(&self) -> Option<String> {
        self.load_warning.clone().filter(|_| self.opened_at.elapsed() < LOAD_WARNING_TIME)
    }
}

fn read(path: &Path) -> Result<StoredState, ReadError> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(StoredState::default());
        }
        Err(error) => return Err(ReadError::Unreadable { cause: error.to_string() }),
    };
    if serde_json::from_slice(&bytes).is_ok_and(|FormatOnly { format }| format > FORMAT) {
        return Err(ReadError::NewerFormat);
    }
    match serde_json::from_slice::<VersionedState>(&bytes) {
        Ok(file) => Ok(file.state),
        Err(_) if bytes.is_empty() => Err(ReadError::Unreadable { cause: "it is empty".into() }),
        Err(error) => Err(ReadError::Unreadable { cause: error.to_string() }),
    }
}

/// Renames an unreadable file, so that the next save does not replace it. Returns the warning.
fn set_aside(path: &Path, cause: &str) -> String {
    let mut kept = path.with_added_extension("damaged");
    for number in 2.. {
        if !kept.exists() {
            break;
        }
        kept = path.with_added_extension(format!("damaged-{number}"));
    }
    let whereabouts = match fs::rename(path, &kept) {
        Ok(()) => format!("The file is kept as {}", kept.display()),
        Err(error) => format!("The file cannot be moved aside either ({error})"),
    };
    format!(
        "{} could not be read ({cause}), so its pauses and overrides have ended: set them again. \
         {whereabouts}",
        path.display()
    )
}

/// Removes what a process that was killed during a save has left behind.
fn remove_temporary_files(path: &Path) {
    let Some(Ok(entries)) = path.parent().map(fs::read_dir) else { return };
    for file in entries.flatten().map(|entry| entry.path()) {
        let is_temporary = file.file_prefix() == path.file_prefix()
            && file.extension().is_some_and(|extension| extension == TEMPORARY_EXTENSION);
        if is_temporary {
            _ = fs::remove_file(file);
        }
    }
}

fn write(path: &Path, state: StoredState) -> io::Result<()> {
    let json = serde_json::to_vec_pretty(&VersionedState { format: FORMAT, state })?;
    match replace(path, &json) {
        // An instance that shares the folder has just started, and removed the temporary file.
        Err(error) if error.kind() == ErrorKind::NotFound => replace(path, &json),
        outcome => outcome,
    }
}

/// Writes a temporary file and renames it, so that a crash leaves the old content or the new.
fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    // Instances in different containers may share both the folder and their process id.
    let temporary = path.with_extension(format!("{}.{TEMPORARY_EXTENSION}", rand::random::<u32>()));
    let result = fs::File::create(&temporary).and_then(|mut file| {
        file.write_all(content)?;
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
    use itertools::Itertools;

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

    fn names_in(folder: &Path) -> Vec<String> {
        let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
        names.map(|name| name.into_string().unwrap()).sorted().collect()
    }

    #[test]
    fn each_damaged_file_is_kept_and_the_state_begins_empty_with_a_warning() {
        let (folder, path) = file_with("");
        for (text, kept) in [
            ("", "state.json.damaged"),
            (&WRITTEN_BY_0_1[..500], "state.json.damaged-2"),
            ("\0\0\0\0", "state.json.damaged-3"),
            (r#"{"format": 1, "holds": []}"#, "state.json.damaged-4"),
        ] {
            fs::write(&path, text).unwrap();
            let (file, state) = StateFile::open(path.clone()).unwrap();
            assert!(state == StoredState::default());
            assert!(file.load_warning().unwrap().ends_with(kept));

            file.save_blocking(state);
            assert_eq!(fs::read_to_string(folder.path().join(kept)).unwrap(), text);
            assert_eq!(StateFile::open(path.clone()).unwrap().0.load_warning(), None);
        }
    }

    #[test]
    fn a_file_of_a_later_format_is_an_error_and_stays() {
        let (folder, path) = file_with(r#"{"format": 2, "holds": []}"#);
        let error = StateFile::open(path).err().unwrap();
        assert!(error.to_string().contains("upgrade"), "{error}");
        assert_eq!(names_in(folder.path()), ["state.json"]);
    }

    #[test]
    fn what_a_kill_during_a_save_left_is_removed_at_the_next_start() {
        let (folder, path) = file_with(WRITTEN_BY_0_1);
        for name in ["state.4711.new", "state.1.new", "notes.new", "state.json.bak"] {
            fs::write(folder.path().join(name), "{").unwrap();
        }
        let (file, state) = StateFile::open(path).unwrap();
        assert!(state.overrides.contains_key("mail"));
        file.save_blocking(state);
        assert_eq!(names_in(folder.path()), ["notes.new", "state.json", "state.json.bak"]);
    }
}
