//! Remembers the pools of the settings file, and drains each one that leaves it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::JoinHandle, time::sleep};

use super::Shared;
use crate::{
    config::{PoolSettings, ServiceRef},
    model::Count,
    model::{Event, EventKind},
};

const RETRY: Duration = Duration::from_secs(2);
const RECOUNT: Duration = Duration::from_secs(1);

/// All that it takes to drain a pool.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    /// A run with other settings leaves this file's pools alone.
    file: PathBuf,
    service: Option<ServiceRef>,
    drain_seconds: u64,
}

pub(super) struct Roster {
    pub entries: BTreeMap<String, Entry>,
    drains: BTreeMap<String, Drain>,
}

struct Drain {
    task: JoinHandle<()>,
    problem: watch::Receiver<Option<String>>,
    workers: watch::Receiver<Option<u32>>,
}

impl Roster {
    pub fn new(entries: BTreeMap<String, Entry>) -> Self {
        Self { entries, drains: BTreeMap::new() }
    }

    /// `all` has the pools of labels too, which may take over a service that left the file.
    pub fn update(
        &mut self,
        file: &Path,
        given: &[PoolSettings],
        all: &[PoolSettings],
        shared: &Arc<Shared>,
    ) {
        self.entries.retain(|name, entry| {
            let lives_on = |pool: &PoolSettings| match &entry.service {
                Some(_) => pool.target.service_ref() == entry.service,
                None => pool.name == *name,
            };
            !all.iter().any(lives_on)
        });
        self.entries.extend(given.iter().map(|pool| {
            let drain_seconds = pool.drain_timeout.as_secs();
            (
                pool.name.clone(),
                Entry { file: file.into(), service: pool.target.service_ref(), drain_seconds },
            )
        }));
        let left = |name: &String| all.iter().all(|pool| pool.name != *name);
        self.drains.retain(|name, _| left(name) && self.entries.contains_key(name));
        for (name, entry) in self.entries.iter().filter(|(name, it)| it.file == file && left(name))
        {
            let start = || Drain::spawn(name.clone(), entry.clone(), shared.clone());
            self.drains.entry(name.clone()).or_insert_with(start);
        }
    }

    /// Forgets the pools that are drained, and returns their names.
    pub fn reap(&mut self) -> Vec<String> {
        let done = self.drains.extract_if(.., |_, drain| drain.task.is_finished());
        done.map(|(name, _)| name).inspect(|name| drop(self.entries.remove(name))).collect()
    }

    pub fn draining(&self) -> Vec<String> {
        self.drains.keys().cloned().collect()
    }

    /// The workers that each pool still has that left `file`. `None` until they are counted.
    pub fn leaving(
        &self,
        file: &Path,
        is_scaled: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = Option<u32>> {
        let left =
            self.entries.iter().filter(move |(name, it)| !is_scaled(name) && it.file == file);
        left.map(|(name, _)| *self.drains.get(name)?.workers.borrow())
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.drains.values().filter_map(|drain| drain.problem.borrow().clone())
    }
}

impl Drain {
    fn spawn(pool: String, entry: Entry, shared: Arc<Shared>) -> Self {
        let ((tell, problem), (show, workers)) = (watch::channel(None), watch::channel(None));
        let task = tokio::spawn(async move {
            tokio::select! {
                () = entry.drain(&pool, &shared, tell) => {}
                () = entry.count(&pool, &shared, show) => {}
            }
        });
        Self { task, problem, workers }
    }
}

impl Entry {
    async fn drain(&self, pool: &str, shared: &Shared, problem: watch::Sender<Option<String>>) {
        let note = |text| shared.journal.record(Event::new(EventKind::Settings, Some(pool), text));
        if shared.dry_run {
            return note("removed from the settings, so its workers would be drained".into());
        }
        while !shared.election.may_stop().await {
            sleep(RETRY).await;
        }
        note("removed from the settings, so its workers are drained".into());
        let (service, limit) = (self.service.as_ref(), Duration::from_secs(self.drain_seconds));
        loop {
            // First too, so that a start that was under way is seen.
            sleep(RETRY).await;
            match shared.engine.release(pool, service, limit).await {
                Ok(count) => return note(format!("drained {}", Count(count, "worker"))),
                Err(error) => problem.send_replace(Some(format!(
                    "the removed pool `{pool}` cannot be drained yet: {error:#}"
                ))),
            };
        }
    }

    /// Never ends.
    async fn count(&self, pool: &str, shared: &Shared, workers: watch::Sender<Option<u32>>) {
        loop {
            let counted = shared.engine.remaining(pool, self.service.as_ref()).await.ok();
            // An engine that is gone for good must not keep the other pools from growing.
            workers.send_modify(|last| *last = counted.or(*last).or(Some(0)));
            sleep(RECOUNT).await;
        }
    }
}

impl Drop for Drain {
    fn drop(&mut self) {
        self.task.abort();
    }
}
