//! The setups that have run with a state folder. Each has a folder with a `setup.json`.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    api::StateDir,
    workers::{FormerNames, Identity},
};

const RECORD_FILE: &str = "setup.json";
const STATE_FILE: &str = "state.json";
/// A process that holds a lock for longer is frozen, and is not waited for.
const LOCK_TIMEOUT: Duration = Duration::from_secs(15);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Serialize, Deserialize)]
pub struct SetupRecord {
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(default)]
    pub former_names: FormerNames,
    /// The name of the pool, if it is given by flags.
    pub flag_pool: Option<String>,
}

impl SetupRecord {
    pub fn file_is_gone(&self) -> bool {
        self.identity.fingerprint.files.first().is_some_and(|file| is_gone(file))
    }
}

pub struct SetupFolder {
    pub path: PathBuf,
    /// `None` if queuepace 0.1 made the folder.
    pub record: Option<SetupRecord>,
}

impl SetupFolder {
    /// The folders in `parent`, the most recently used first.
    pub fn list(parent: &Path) -> Vec<Self> {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|it| it.path()).filter(|path| path.is_dir()).collect();
        paths.sort_by_cached_key(|path| fs::metadata(path).and_then(|it| it.modified()).ok());
        let read = |path: PathBuf| Self { record: read_json(&path.join(RECORD_FILE)), path };
        paths.into_iter().rev().map(read).collect()
    }

    /// The settings file of each pool that the folder's state lists.
    pub fn files_of_pools(&self) -> BTreeMap<String, String> {
        let state: Value = read_json(&self.path.join(STATE_FILE)).unwrap_or_default();
        let pools = state["pools"].as_object().into_iter().flatten();
        pools
            .filter_map(|(name, pool)| Some((name.clone(), pool["file"].as_str()?.into())))
            .collect()
    }
}

/// Whether a file is known not to exist. One in a folder that may not be read is not.
pub fn is_gone(file: &str) -> bool {
    matches!(Path::new(file).try_exists(), Ok(false))
}

/// The folder that holds the folders of all setups.
pub fn projects_folder(state: &StateDir) -> PathBuf {
    state.0.join("projects")
}

pub fn save(folder: &Path, record: &SetupRecord) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    write_json(&folder.join(RECORD_FILE), record)
}

/// A pool that has left the settings is drained only by a run with the file that had it. This makes
/// the state follow a file that has moved.
pub fn follow_moved_file(folder: &Path, from: &str, to: &str) -> io::Result<()> {
    let path = folder.join(STATE_FILE);
    let Some(mut state) = read_json::<Value>(&path) else { return Ok(()) };
    let Some(pools) = state.get_mut("pools").and_then(Value::as_object_mut) else { return Ok(()) };
    for pool in pools.values_mut().filter(|pool| pool["file"] == from) {
        pool["file"] = to.into();
    }
    write_json(&path, &state)
}

/// Locks a folder until the result is dropped, as far as the file system allows.
pub async fn lock(folder: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Option<File> {
    fs::create_dir_all(folder).ok()?;
    let folder = File::open(folder).ok()?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    while matches!(try_lock(&folder), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
        sleep(LOCK_RETRY_INTERVAL).await;
    }
    Some(folder)
}

pub fn is_locked(folder: &Path) -> bool {
    File::open(folder)
        .is_ok_and(|folder| matches!(folder.try_lock(), Err(TryLockError::WouldBlock)))
}

fn read_json<T: for<'de> Deserialize<'de>>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// Writes a temporary file and renames it, so that a crash leaves the old content or the new.
fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let temporary = path.with_file_name("setup.new");
    let mut file = File::create(&temporary)?;
    file.write_all(&serde_json::to_vec_pretty(value)?)?;
    file.sync_all()?;
    fs::rename(temporary, path)
}
