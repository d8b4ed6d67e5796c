//! Remembers the pools of the settings file, and drains each one that is removed from it.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use super::context::TaskContext;
use crate::{
    config::{PoolSettings, ServiceRef},
    model::Count,
    supervisor::Supervisor,
};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const COUNT_INTERVAL: Duration = Duration::from_secs(1);

/// All that is needed to drain a pool once its settings are gone. The state file stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct KnownPool {
    /// The settings file that had the pool. A run with another file leaves the pool alone.
    pub file: PathBuf,
    pub service: Option<ServiceRef>,
    pub drain_seconds: u64,
}

/// The text of an event about the drain of a removed pool.
pub(super) struct DrainEvent {
    pub pool: String,
    pub text: String,
}

pub(super) struct RemovedPools {
    context: Arc<TaskContext>,
    /// The settings file of this run, if it has one.
    file: Option<PathBuf>,
    /// The pools that are in a settings file, and those that were and are not drained yet.
    known: BTreeMap<String, KnownPool>,
    drains: BTreeMap<String, DrainHandle>,
    events: mpsc::UnboundedSender<DrainEvent>,
}

struct DrainHandle {
    task: AbortOnDropHandle<()>,
    supervisor: Supervisor,
    progress: watch::Receiver<DrainProgress>,
}

#[derive(Default)]
struct DrainProgress {
    /// `None` until the workers have been counted.
    workers: Option<u32>,
    error: Option<String>,
}

impl RemovedPools {
    pub fn new(
        context: Arc<TaskContext>,
        file: Option<PathBuf>,
        known: BTreeMap<String, KnownPool>,
        events: mpsc::UnboundedSender<DrainEvent>,
    ) -> Self {
        Self { context, file, known, drains: BTreeMap::new(), events }
    }

    pub fn known(&self) -> &BTreeMap<String, KnownPool> {
        &self.known
    }

    pub fn has_settings_file(&self) -> bool {
        self.file.is_some()
    }

    /// `all` includes the pools from labels, which may take over a service that has left the file.
    pub fn update(&mut self, in_file: &[PoolSettings], all: &[PoolSettings]) {
        let Some(file) = &self.file else { return };
        self.known.retain(|name, known| {
            let has_its_workers = |pool: &PoolSettings| match &known.service {
                Some(_) => pool.target.service_ref() == known.service,
                None => pool.name == *name,
            };
            !all.iter().any(has_its_workers)
        });
        for pool in in_file {
            let known = KnownPool {
                file: file.clone(),
                service: pool.target.service_ref(),
                drain_seconds: pool.drain_timeout.as_secs(),
            };
            self.known.insert(pool.name.clone(), known);
        }

        let is_removed = |name: &String| all.iter().all(|pool| pool.name != *name);
        self.drains.retain(|name, _| is_removed(name) && self.known.contains_key(name));
        for (name, known) in &self.known {
            if known.file == *file && is_removed(name) && !self.drains.contains_key(name) {
                let (progress_sender, progress) = watch::channel(DrainProgress::default());
                let task = DrainTask {
                    context: self.context.clone(),
                    name: name.clone(),
                    pool: known.clone(),
                    progress: progress_sender,
                    events: self.events.clone(),
                };
                let supervisor = Supervisor::new(format!("the drain of the removed pool `{name}`"));
                let task = AbortOnDropHandle::new(tokio::spawn(task.run(supervisor.clone())));
                self.drains.insert(name.clone(), DrainHandle { task, supervisor, progress });
            }
        }
    }

    /// Forgets the pools that have been drained, and returns their names.
    pub fn take_drained(&mut self) -> Vec<String> {
        let finished = self.drains.extract_if(.., |_, drain| drain.task.is_finished());
        let names: Vec<_> = finished.map(|(name, _)| name).collect();
        for name in &names {
            self.known.remove(name);
        }
        names
    }

    pub fn draining(&self) -> Vec<String> {
        self.drains.keys().cloned().collect()
    }

    /// How many workers each removed pool still has. `None` until they have been counted.
    pub fn remaining_workers(&self, is_scaled: impl Fn(&str) -> bool) -> Vec<Option<u32>> {
        let removed = self
            .known
            .iter()
            .filter(|(name, known)| !is_scaled(name) && Some(&known.file) == self.file.as_ref());
        removed.map(|(name, _)| self.drains.get(name)?.progress.borrow().workers).collect()
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        let problem = |drain: &DrainHandle| {
            drain.supervisor.problem().or(drain.progress.borrow().error.clone())
        };
        self.drains.values().filter_map(problem)
    }
}

struct DrainTask {
    context: Arc<TaskContext>,
    name: String,
    pool: KnownPool,
    progress: watch::Sender<DrainProgress>,
    events: mpsc::UnboundedSender<DrainEvent>,
}

impl DrainTask {
    async fn run(self, supervisor: Supervisor) {
        tokio::select! {
            () = supervisor.run(|| self.drain()) => {}
            () = supervisor.run(|| self.keep_counting()) => {}
        }
    }

    async fn drain(&self) {
        if self.context.dry_run {
            return self
                .report("removed from the settings, so its workers would be drained".into());
        }
        while !self.context.election.may_stop_or_rename().await {
            sleep(RETRY_INTERVAL).await;
        }
        self.report("removed from the settings, so its workers are drained".into());
        let engines = &self.context.connections.engines;
        let drain_timeout = Duration::from_secs(self.pool.drain_seconds);
        loop {
            // The first attempt waits too, so that it sees a start that was under way.
            sleep(RETRY_INTERVAL).await;
            match engines.release(&self.name, self.pool.service.as_ref(), drain_timeout).await {
                Ok(count) => return self.report(format!("drained {}", Count(count, "worker"))),
                Err(error) => {
                    let name = &self.name;
                    let text =
                        format!("the removed pool `{name}` cannot be drained yet: {error:#}");
                    self.progress.send_modify(|progress| progress.error = Some(text));
                }
            }
        }
    }

    async fn keep_counting(&self) {
        let engines = &self.context.connections.engines;
        loop {
            let counted = engines.remaining(&self.name, self.pool.service.as_ref()).await;
            self.progress.send_modify(|progress| {
                // An engine that is gone for good must not keep the other pools from growing.
                progress.workers = Some(counted.unwrap_or(progress.workers.unwrap_or(0)));
            });
            sleep(COUNT_INTERVAL).await;
        }
    }

    fn report(&self, text: String) {
        _ = self.events.send(DrainEvent { pool: self.name.clone(), text });
    }
}
