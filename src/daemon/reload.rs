//! Reads the settings file again when it changes, and on SIGHUP.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    signal::unix::Signal,
    sync::{mpsc, watch},
    task::spawn_blocking,
    time::timeout,
};

use crate::config::{File, Flags, Invalid, Settings};

/// Polling also sees a file that is replaced, or mounted into a container.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const CRASHED: &str =
    "reading the settings file has crashed. This is a bug in queuepace: see the log";

/// Where the settings came from, and the signal to read them again.
pub struct SettingsSource {
    pub flags: Flags,
    pub file: Option<File>,
    pub hangup: Signal,
}

impl SettingsSource {
    pub(super) fn path(&self) -> Option<PathBuf> {
        std::path::absolute(self.file.as_ref()?.path()).ok()
    }

    /// Sends the new settings after each change, or why they are rejected.
    pub(super) async fn watch(
        &mut self,
        current: &watch::Receiver<Arc<Settings>>,
        reloads: &mpsc::Sender<Result<Settings, String>>,
    ) {
        let Some(file) = self.file.clone() else {
            while self.hangup.recv().await.is_some() {
                tracing::info!("there is no settings file to read again");
            }
            return;
        };
        let path = file.path().to_owned();
        let mut last_loaded = Ok(file.clone());
        let mut last_read = Ok(file);
        loop {
            let signalled = timeout(POLL_INTERVAL, self.hangup.recv()).await.is_ok();
            let path = path.clone();
            let read = move || File::read(&path).map_err(|Invalid(problem)| problem);
            let read = spawn_blocking(read).await.unwrap_or_else(|_| Err(CRASHED.into()));
            // A half-written file may be valid and lack pools, so it must read the same twice.
            let is_stable = read == last_read;
            last_read = read.clone();
            if !signalled && (!is_stable || read == last_loaded) {
                continue;
            }
            last_loaded = read.clone();
            let flags = self.flags.clone();
            let old = current.borrow().clone();
            let outcome = spawn_blocking(move || load(&flags, &read?, &old)).await;
            let outcome = outcome.unwrap_or_else(|_| Err(CRASHED.into()));
            if reloads.send(outcome).await.is_err() {
                return;
            }
        }
    }
}

/// The new settings, if a running instance can switch to them from `old`.
fn load(flags: &Flags, file: &File, old: &Settings) -> Result<Settings, String> {
    let path = file.path().display();
    if file.is_blank() {
        return Err(format!("{path} is empty: to drain every pool, use `queuepace down`"));
    }
    let loaded = flags.load_with(Some(file), |name| std::env::var(name).ok());
    let new = loaded.map_err(|Invalid(problem)| problem)?;

    let project = |settings: &Settings| settings.project.clone().or(settings.namespace.clone());
    let needs_restart = [
        ("project", project(&new) != project(old)),
        ("[broker]", new.broker != old.broker),
        ("[brokers]", new.brokers != old.brokers),
        ("[http]", new.http != old.http),
    ];
    if let Some((key, _)) = needs_restart.iter().find(|(_, changed)| *changed) {
        return Err(format!(
            "{path}: {key} cannot change while queuepace runs: restart it, or undo that change"
        ));
    }
    for pool in &new.pools {
        // Nothing would manage the workers that the pool has now.
        if old.pool(&pool.name).is_ok_and(|before| !before.target.may_change_to(&pool.target)) {
            return Err(format!(
                "{path}: pool `{}` gets other workers: give it a new name too, \
                 so that the old ones are drained",
                pool.name
            ));
        }
    }
    Ok(new)
}
