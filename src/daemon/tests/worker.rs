//! A simulated worker process, of any of the kinds that people really run.

use std::{net::IpAddr, time::Duration};

use tokio::time::Instant;

use crate::workers::docker::simulated::ProcessTree;

const QUICK_BOOT: Duration = Duration::from_millis(500);
const SLOW_BOOT: Duration = Duration::from_secs(9);

/// How a worker differs from one that starts quickly, acks late and drains on its stop signal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkerTrait {
    /// Acks each message before it does the work.
    AcksEarly,
    /// Loads for some time before it installs its signal handler and subscribes.
    BootsSlowly,
    /// Has a signal handler that does nothing.
    IgnoresSignal,
    /// Runs as the child of a shell.
    BehindShell,
    /// Exits 0 after this many messages.
    ExitsAfter(u32),
    /// Loses its consumer when it takes this message, and lives on.
    LosesConsumerAt(u32),
}

pub struct WorkerProcess {
    pub container_id: String,
    pub pool: usize,
    pub address: IpAddr,
    pub started_at: Instant,
    pub has_booted: bool,
    pub signalled_at: Option<Instant>,
    pub traits: Vec<WorkerTrait>,
    pub job: Option<HeldJob>,
    pub messages_taken: u32,
}

pub struct HeldJob {
    pub duration: Duration,
    pub ends_at: Instant,
    /// The broker has no record of the job any more, so it is lost if the worker ends.
    pub acked: bool,
}

impl WorkerProcess {
    pub fn has(&self, worker_trait: WorkerTrait) -> bool {
        self.traits.contains(&worker_trait)
    }

    pub fn boot(&mut self) {
        let boot_time = if self.has(WorkerTrait::BootsSlowly) { SLOW_BOOT } else { QUICK_BOOT };
        self.has_booted = self.started_at.elapsed() >= boot_time;
    }

    pub fn has_handler(&self) -> bool {
        self.has_booted || !self.has(WorkerTrait::BootsSlowly)
    }

    pub fn process_tree(&self) -> ProcessTree {
        let behind_shell = self.has(WorkerTrait::BehindShell);
        ProcessTree { behind_shell, lacks_handler: !self.has_handler() }
    }

    pub fn holds_unacked(&self) -> bool {
        self.job.as_ref().is_some_and(|job| !job.acked)
    }

    /// Whether the worker exits once it has no job.
    pub fn is_ending(&self) -> bool {
        self.has(WorkerTrait::ExitsAfter(self.messages_taken))
            || (self.signalled_at.is_some() && !self.has(WorkerTrait::IgnoresSignal))
    }

    pub fn is_subscribed(&self) -> bool {
        let has_lost_consumer = self.has(WorkerTrait::LosesConsumerAt(self.messages_taken));
        self.has_booted && !self.is_ending() && !has_lost_consumer
    }
}
