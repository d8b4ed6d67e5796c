//! A cache for an engine's responses, so that a thousand pools make no more requests than one.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow};
use tokio::time::Instant;

/// How long a failure is cached before the request is tried again.
const FAILURE_MAX_AGE: Duration = Duration::from_secs(1);

/// When some state of the engine was last known to change. Clones share the time.
#[derive(Clone, Default)]
pub struct LastChange(Arc<Mutex<Option<Instant>>>);

impl LastChange {
    /// Records that the state has just changed.
    pub fn record(&self) {
        *self.0.lock().unwrap() = Some(Instant::now());
    }

    pub fn at(&self) -> Option<Instant> {
        *self.0.lock().unwrap()
    }
}

/// Caches the response to one request. Concurrent callers wait for the same request.
pub struct SingleFlightCache<T>(tokio::sync::Mutex<Option<CachedResponse<T>>>);

struct CachedResponse<T> {
    /// The response reflects every change before this time.
    as_of: Instant,
    result: Result<T, String>,
}

impl<T> Default for SingleFlightCache<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T: Clone> SingleFlightCache<T> {
    /// Returns the cached response if it was requested after `changed_at` and less than `max_age`
    /// ago. Otherwise calls `fetch`, and caches its result.
    pub async fn get<F: Future<Output = Result<T>>>(
        &self,
        changed_at: Option<Instant>,
        max_age: Duration,
        fetch: impl FnOnce() -> F,
    ) -> Result<T> {
        let called_at = Instant::now();
        let mut cached = self.0.lock().await;
        let response = match &*cached {
            Some(response) if response.is_fresh(called_at, changed_at, max_age) => response,
            _ => {
                let requested_at = Instant::now();
                let result = Box::pin(fetch()).await.map_err(|error| format!("{error:#}"));
                // A failure is dated by its end, so that every waiting caller shares it. Otherwise
                // each caller would wait out the request's deadline in turn.
                let as_of = if result.is_ok() { requested_at } else { Instant::now() };
                cached.insert(CachedResponse { as_of, result })
            }
        };
        response.result.clone().map_err(|problem| anyhow!(problem))
    }
}

impl<T> CachedResponse<T> {
    fn is_fresh(&self, now: Instant, changed_at: Option<Instant>, max_age: Duration) -> bool {
        let max_age = if self.result.is_ok() { max_age } else { FAILURE_MAX_AGE };
        let outdated = changed_at.is_some_and(|changed_at| changed_at >= self.as_of);
        !outdated && now < self.as_of + max_age
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use anyhow::ensure;
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Each request takes a second, and returns how many requests there have been.
    #[derive(Default)]
    struct Server {
        cache: SingleFlightCache<u32>,
        changed: LastChange,
        asked: Cell<u32>,
        fails: Cell<bool>,
    }

    impl Server {
        async fn ask(&self) -> Option<u32> {
            let ask = async || {
                self.asked.update(|count| count + 1);
                sleep(SECOND).await;
                ensure!(!self.fails.get());
                Ok(self.asked.get())
            };
            self.cache.get(self.changed.at(), 5 * SECOND, ask).await.ok()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_response_is_shared_until_it_is_old_and_so_is_a_failure() {
        let server = Server::default();
        assert_eq!(join_all((0..100).map(|_| server.ask())).await, [Some(1); 100]);
        sleep(5 * SECOND).await;
        server.fails.set(true);
        assert_eq!(join_all((0..100).map(|_| server.ask())).await, [None; 100]);
        sleep(SECOND).await;
        server.fails.set(false);
        assert_eq!(server.ask().await, Some(3));
    }

    #[tokio::test(start_paused = true)]
    async fn a_response_that_was_requested_before_a_change_is_not_used_after_it() {
        let server = Server::default();
        let after_a_change = async {
            sleep(SECOND / 2).await;
            server.changed.record();
            server.ask().await
        };
        assert_eq!(tokio::join!(server.ask(), after_a_change), (Some(1), Some(2)));
    }
}
