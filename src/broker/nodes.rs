//! Which nodes of a cluster are running.
//!
//! A node counts only what its own connections deliver and ack, and the management API adds up the
//! running ones. So totals from before and after a node comes or goes cannot be compared.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::time::Instant;

/// Shared by both APIs. Either can tell it.
#[derive(Clone, Default)]
pub(super) struct Nodes(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    running: BTreeSet<String>,
    /// How many there are with those that are down.
    all: usize,
    seen: Option<Instant>,
    changes: u32,
}

impl Nodes {
    pub fn saw(&self, running: BTreeSet<String>, all: Option<usize>) {
        let mut known = self.known();
        known.changes += u32::from(!known.running.is_empty() && known.running != running);
        known.all = all.unwrap_or(known.all.max(running.len()));
        (known.running, known.seen) = (running, Some(Instant::now()));
    }

    /// `None` if they have not been seen within that time.
    pub fn running(&self, within: Duration) -> Option<BTreeSet<String>> {
        let known = self.known();
        known.seen.filter(|seen| seen.elapsed() < within).map(|_| known.running.clone())
    }

    /// Has them looked up again at the next chance.
    pub fn doubt(&self) {
        self.known().seen = None;
    }

    pub fn is_one_down(&self) -> bool {
        let known = self.known();
        known.running.len() < known.all
    }

    /// Call it before totals are read, and what it returns after. That gives their `epoch`, which
    /// for totals that were read during a change is like none before or after.
    pub fn epoch(&self) -> impl FnOnce() -> u32 {
        let before = self.known().changes;
        move || before + self.known().changes
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().expect("no holder of the lock panics")
    }
}
