//! Shows a person what a command waits for.

use std::{
    sync::mpsc::{self, RecvTimeoutError::Timeout},
    thread::{self, JoinHandle},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};

/// What ends sooner shows no progress.
pub const PATIENCE: Duration = Duration::from_millis(80);

/// A spinner on standard error, if that is a terminal. Drop it before anything is printed.
pub struct Wait(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Wait {
    pub fn show(what: impl Into<String>) -> Self {
        let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})");
        let spinner = ProgressBar::new_spinner().with_style(style.expect("a valid template"));
        let (what, (open, closed)) = (what.into(), mpsc::channel());
        // On a thread, as the command may be calculating.
        let thread = thread::spawn(move || {
            while closed.recv_timeout(PATIENCE) == Err(Timeout) {
                spinner.set_message(what.clone());
                spinner.tick();
            }
            spinner.finish_and_clear();
        });
        Self(Some((open, thread)))
    }

    pub async fn during<T>(what: impl Into<String>, work: impl Future<Output = T>) -> T {
        let _wait = Self::show(what);
        work.await
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        if let Some((open, thread)) = self.0.take() {
            drop(open);
            drop(thread.join());
        }
    }
}
