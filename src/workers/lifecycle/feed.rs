//! Fetches the broker's list of consumers in the background, so that no start waits for it.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::{model::Consumer, workers::ConsumerLookup};

pub struct ConsumerFeed {
    lookup: Arc<dyn ConsumerLookup>,
    request: Option<AbortOnDropHandle<Option<Vec<Consumer>>>>,
    requested_at: Option<Instant>,
}

impl ConsumerFeed {
    pub fn new(lookup: Arc<dyn ConsumerLookup>) -> Self {
        Self { lookup, request: None, requested_at: None }
    }

    /// Begins a request, unless one is under way or the last one is newer than `interval`.
    pub fn request_every(&mut self, interval: Duration) {
        if self.request.is_none() && self.requested_at.is_none_or(|at| at.elapsed() >= interval) {
            let lookup = self.lookup.clone();
            let task = tokio::spawn(async move { lookup.consumers().await });
            self.request = Some(AbortOnDropHandle::new(task));
            self.requested_at = Some(Instant::now());
        }
    }

    /// Returns each list once.
    pub fn take_list(&mut self) -> Option<Vec<Consumer>> {
        let finished = self.request.take_if(|request| request.is_finished())?;
        finished.now_or_never()?.ok()?
    }
}
