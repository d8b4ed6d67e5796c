//! A value that is kept up to date outside the control loop, and that expires.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{model::Latest, supervisor::Supervisor};

/// How long the first value may take, and how late a polled one may be, before it is an error.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

pub struct Feed<T> {
    entry: watch::Sender<FeedEntry<T>>,
    /// The error that takes the place of an expired value.
    expired_error: String,
    _poller: Option<AbortOnDropHandle<()>>,
}

struct FeedEntry<T> {
    value: Latest<T>,
    set_at: Instant,
    lifetime: Duration,
}

impl<T> FeedEntry<T> {
    fn new(value: Latest<T>, lifetime: Duration) -> Self {
        Self { value, set_at: Instant::now(), lifetime }
    }
}

impl<T: Clone + Send + Sync + 'static> Feed<T> {
    /// A feed whose values come from [`set`](Self::set).
    pub fn pushed(expired_error: String) -> Self {
        let entry = watch::Sender::new(FeedEntry::new(Ok(None), GRACE_PERIOD));
        Self { entry, expired_error, _poller: None }
    }

    /// A feed that calls `fetch` at every `interval`, until it is dropped.
    pub fn polled<F>(interval: Duration, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<T, String>> + Send,
    {
        let feed = Self::pushed("its source does not answer in time: check its load".into());
        let entry = feed.entry.clone();
        let poller = tokio::spawn(async move {
            let supervisor = Supervisor::new("the task that reads a metric");
            loop {
                let value = match supervisor.attempt(async { fetch().await }).await {
                    Some(outcome) => outcome.map(Some),
                    None => Err(supervisor.problem().unwrap_or_default()),
                };
                entry.send_replace(FeedEntry::new(value, interval + GRACE_PERIOD));
                sleep(interval).await;
            }
        });
        Self { _poller: Some(AbortOnDropHandle::new(poller)), ..feed }
    }

    pub fn set(&self, value: T, lifetime: Duration) {
        self.entry.send_replace(FeedEntry::new(Ok(Some(value)), lifetime));
    }

    pub fn latest(&self) -> Latest<T> {
        let entry = self.entry.borrow();
        let has_expired = entry.set_at.elapsed() >= entry.lifetime;
        if has_expired { Err(self.expired_error.clone()) } else { entry.value.clone() }
    }

    /// How long ago the latest value was set.
    pub fn age(&self) -> Duration {
        self.entry.borrow().set_at.elapsed()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        panic::panic_any,
        sync::atomic::{AtomicBool, Ordering::SeqCst},
    };

    use super::*;
    use crate::supervisor::InjectedPanic;

    #[tokio::test(start_paused = true)]
    async fn a_source_that_panics_is_reported_and_polled_again() {
        let has_panicked = AtomicBool::new(false);
        let feed = Feed::polled(Duration::from_secs(5), move || {
            let has_panicked = has_panicked.swap(true, SeqCst);
            async move { if has_panicked { Ok(7) } else { panic_any(InjectedPanic) } }
        });
        sleep(Duration::from_secs(2)).await;
        assert!(feed.latest().unwrap_err().contains("has crashed"));
        sleep(Duration::from_secs(5)).await;
        assert_eq!(feed.latest(), Ok(Some(7)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_pushed_value_is_awaited_then_known_and_then_expired() {
        let feed = Feed::pushed("expired".into());
        assert_eq!(feed.latest(), Ok(None));
        feed.set(7, Duration::from_secs(60));
        sleep(Duration::from_secs(59)).await;
        assert_eq!(feed.latest(), Ok(Some(7)));
        sleep(Duration::from_secs(1)).await;
        assert_eq!(feed.latest(), Err("expired".into()));
    }
}
