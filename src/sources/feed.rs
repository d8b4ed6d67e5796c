use std::time::Duration;

use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep},
};

/// How long a polled value outlasts its interval while the next answer is awaited.
const PATIENCE: Duration = Duration::from_secs(10);

/// `None` until the first answer has come. An error has the cause and the remedy.
pub type Latest<T> = Result<Option<T>, String>;

/// A value that is kept up to date outside the control loop, and that expires.
pub struct Feed<T> {
    /// With the time at which it was set, and for how long.
    entry: watch::Sender<(Latest<T>, Instant, Duration)>,
    /// What it means that the value has expired.
    silence: String,
    task: Option<JoinHandle<()>>,
}

impl<T: Clone + Send + Sync + 'static> Feed<T> {
    pub fn pushed(silence: String) -> Self {
        let entry = watch::Sender::new((Ok(None), Instant::now(), PATIENCE));
        Self { entry, silence, task: None }
    }

    /// Asks again and again, until it is dropped.
    pub fn polled<F>(interval: Duration, ask: impl Fn() -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<T, String>> + Send,
    {
        let mut feed = Self::pushed("its source does not answer in time: check its load".into());
        let entry = feed.entry.clone();
        feed.task = Some(tokio::spawn(async move {
            loop {
                let latest = ask().await.map(Some);
                _ = entry.send_replace((latest, Instant::now(), interval + PATIENCE));
                sleep(interval).await;
            }
        }));
        feed
    }

    pub fn set(&self, value: T, lasts: Duration) {
        _ = self.entry.send_replace((Ok(Some(value)), Instant::now(), lasts));
    }

    pub fn latest(&self) -> Latest<T> {
        let (latest, since, lasts) = &*self.entry.borrow();
        if since.elapsed() < *lasts { latest.clone() } else { Err(self.silence.clone()) }
    }
}

impl<T> Drop for Feed<T> {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}
