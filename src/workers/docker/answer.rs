//! Answers of the engine that all pools share, so that a thousand ask no more than one.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow};
use tokio::time::Instant;

/// A failure is shared for this long at most.
const RETRY: Duration = Duration::from_secs(1);

/// When something last changed, as far as we know.
#[derive(Clone, Default)]
pub struct Changed(Arc<Mutex<Option<Instant>>>);

impl Changed {
    pub fn now(&self) {
        *self.0.lock().unwrap() = Some(Instant::now());
    }

    pub fn at(&self) -> Option<Instant> {
        *self.0.lock().unwrap()
    }
}

/// The last answer to one question, and the time as of which it holds.
pub struct Answer<T>(tokio::sync::Mutex<Option<(Instant, Result<T, String>)>>);

impl<T> Default for Answer<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T: Clone> Answer<T> {
    /// The last answer if it was asked for after `changed` and within `max_age`, or else a new one.
    pub async fn get<F: Future<Output = Result<T>>>(
        &self,
        changed: Option<Instant>,
        max_age: Duration,
        ask: impl FnOnce() -> F,
    ) -> Result<T> {
        let called = Instant::now();
        let mut last = self.0.lock().await;
        let answer = match &*last {
            Some((at, answer))
                if Some(*at) > changed
                    && called < *at + if answer.is_ok() { max_age } else { RETRY } =>
            {
                answer
            }
            _ => {
                let asked = Instant::now();
                let answer = Box::pin(ask()).await.map_err(|error| format!("{error:#}"));
                // All who have waited share a failure, or each would wait out a deadline in turn.
                let at = if answer.is_ok() { asked } else { Instant::now() };
                &last.insert((at, answer)).1
            }
        };
        answer.clone().map_err(|problem| anyhow!(problem))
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

    /// Each question takes a second, and its answer is how many there have been.
    #[derive(Default)]
    struct Engine {
        answer: Answer<u32>,
        changed: Changed,
        asked: Cell<u32>,
        fails: Cell<bool>,
    }

    impl Engine {
        async fn ask(&self) -> Option<u32> {
            let ask = async || {
                self.asked.update(|count| count + 1);
                sleep(SECOND).await;
                ensure!(!self.fails.get());
                Ok(self.asked.get())
            };
            self.answer.get(self.changed.at(), 5 * SECOND, ask).await.ok()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_is_shared_until_it_is_old_and_so_is_a_failure() {
        let engine = Engine::default();
        assert_eq!(join_all((0..100).map(|_| engine.ask())).await, [Some(1); 100]);
        sleep(5 * SECOND).await;
        engine.fails.set(true);
        assert_eq!(join_all((0..100).map(|_| engine.ask())).await, [None; 100]);
        sleep(SECOND).await;
        engine.fails.set(false);
        assert_eq!(engine.ask().await, Some(3));
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_that_was_asked_for_before_a_change_is_not_good_after_it() {
        let engine = Engine::default();
        let after_a_change = async {
            sleep(SECOND / 2).await;
            engine.changed.now();
            engine.ask().await
        };
        assert_eq!(tokio::join!(engine.ask(), after_a_change), (Some(1), Some(2)));
    }
}
