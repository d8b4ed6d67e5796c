//! A spinner that shows what a command is waiting for.

use std::{
    sync::mpsc::{self, RecvTimeoutError::Timeout},
    thread::{self, JoinHandle},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};

/// Progress is shown only after this delay. It is also the spinner's refresh interval.
pub const PROGRESS_DELAY: Duration = Duration::from_millis(80);

/// A spinner on standard error, if that is a terminal. Drop it before anything is printed.
pub struct Spinner(Option<SpinnerThread>);

struct SpinnerThread {
    /// The thread stops when this sender is dropped.
    stop: mpsc::Sender<()>,
    handle: JoinHandle<()>,
}

impl Spinner {
    pub fn show(message: impl Into<String>) -> Self {
        let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})");
        let spinner = ProgressBar::new_spinner().with_style(style.expect("a valid template"));
        let message = message.into();
        let (stop, stopped) = mpsc::channel();
        // The spinner has its own thread, because the command may block the runtime with a
        // calculation.
        let handle = thread::spawn(move || {
            while stopped.recv_timeout(PROGRESS_DELAY) == Err(Timeout) {
                spinner.set_message(message.clone());
                spinner.tick();
            }
            spinner.finish_and_clear();
        });
        Self(Some(SpinnerThread { stop, handle }))
    }

    pub async fn during<T>(message: impl Into<String>, work: impl Future<Output = T>) -> T {
        let _wait = Self::show(message);
        work.await
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        if let Some(SpinnerThread { stop, handle }) = self.0.take() {
            drop(stop);
            drop(handle.join());
        }
    }
}
