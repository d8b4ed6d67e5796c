//! Reads the settings file again when it changes, and on SIGHUP.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    signal::unix::Signal,
    sync::{mpsc, watch},
    task::spawn_blocking,
    time::timeout,
};

use crate::config::{File, Flags, Invalid, PoolSettings, Settings, Target};

/// Polling also sees a file that is replaced, or mounted into a container.
const POLL: Duration = Duration::from_secs(1);

/// Where the settings came from.
#[derive(Clone)]
pub struct SettingsSource {
    pub flags: Flags,
    pub file: Option<File>,
}

impl SettingsSource {
    pub(super) fn path(&self) -> Option<PathBuf> {
        std::path::absolute(self.file.as_ref()?.path()).ok()
    }

    fn load(&self, file: &File, old: &Settings) -> Result<Settings, String> {
        let path = file.path().display();
        if file.is_blank() {
            return Err(format!("{path} is empty: to drain every pool, use `queuepace down`"));
        }
        let loaded = self.flags.load_with(Some(file), |name| std::env::var(name).ok());
        let new = loaded.map_err(|Invalid(problem)| problem)?;
        let project = |it: &Settings| it.project.clone().or(it.namespace.clone());
        let fixed = [
            ("project", project(&new) == project(old)),
            ("[broker]", new.broker == old.broker),
            ("[brokers]", new.brokers == old.brokers),
            ("[http]", new.http == old.http),
        ];
        if let Some((key, _)) = fixed.iter().find(|(_, same)| !same) {
            return Err(format!(
                "{path}: {key} cannot change while queuepace runs: restart it, or undo that change"
            ));
        }
        // Nobody would look after the workers that it has now. Between an image and a Compose
        // service they are replaced, as after a restart.
        let replaced = |from: &Target, to: &Target| {
            matches!((from, to), (Target::Image(_), Target::Compose { .. }))
        };
        let moved = |pool: &&PoolSettings| {
            old.pool(&pool.name).is_ok_and(|was| {
                let (was, is) = (&was.target, &pool.target);
                was.service_ref() != is.service_ref() && !replaced(was, is) && !replaced(is, was)
            })
        };
        match new.pools.iter().find(moved) {
            Some(PoolSettings { name, .. }) => Err(format!(
                "{path}: pool `{name}` gets other workers: give it a new name too, \
                 so that the old ones are drained"
            )),
            None => Ok(new),
        }
    }
}

/// Sends the new settings, or why they are refused.
pub(super) async fn follow(
    origin: SettingsSource,
    settings: watch::Receiver<Arc<Settings>>,
    mut hangup: Signal,
    changes: mpsc::Sender<Result<Settings, String>>,
) -> Option<()> {
    let Some(file) = origin.file.clone() else {
        while hangup.recv().await.is_some() {
            tracing::info!("there is no settings file to read again");
        }
        return None;
    };
    let path = file.path().to_owned();
    let (mut taken, mut seen) = (Ok(file.clone()), Ok(file));
    loop {
        let asked = timeout(POLL, hangup.recv()).await.is_ok();
        let path = path.clone();
        let read = spawn_blocking(move || File::read(&path).map_err(|Invalid(problem)| problem));
        let read = read.await.ok()?;
        // A file that is half written may be valid and lack pools, so it must first hold still.
        let still = std::mem::replace(&mut seen, read) == seen;
        if asked || still && seen != taken {
            taken = seen.clone();
            let (origin, old, file) = (origin.clone(), settings.borrow().clone(), seen.clone());
            let loaded = spawn_blocking(move || origin.load(&file?, &old)).await.ok()?;
            changes.send(loaded).await.ok()?;
        }
    }
}
