//! Events and series in SQLite. One thread writes; each query has a connection of its own.

mod arrivals;
mod format;
mod read;
mod store;

use std::{
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, TrySendError},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use chrono::Utc;
use rusqlite::ErrorCode;
use tokio::sync::{Semaphore, watch};

pub use arrivals::Arrivals;
pub use read::{Filter, Reader, Series};
pub use store::Store;

use crate::model::HistoryRecord;

const WAITING: usize = 8192;
/// The records of one round of all pools go into one transaction.
const GATHERING: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(5);
const TIDYING: Duration = Duration::from_secs(60);
const LAST_WRITE: Duration = Duration::from_secs(3);
const READERS: usize = 4;

enum Job {
    Write(HistoryRecord),
    Close(mpsc::Sender<()>),
}

pub struct History {
    path: PathBuf,
    jobs: mpsc::SyncSender<Job>,
    keep: watch::Sender<Duration>,
    problem: watch::Sender<Option<String>>,
    readers: Arc<Semaphore>,
}

impl History {
    /// Never fails: what goes wrong becomes its [`problem`](Self::problem).
    pub fn open(path: PathBuf, keep: Duration) -> Self {
        let (jobs, waiting) = mpsc::sync_channel(WAITING);
        let (keep, problem) = (watch::Sender::new(keep), watch::Sender::new(None));
        let mut writer = Writer {
            path: path.clone(),
            keep: keep.subscribe(),
            problem: problem.clone(),
            store: None,
            failed: None,
            damaged: false,
            tidied: None,
        };
        writer.write(&[]);
        thread::spawn(move || writer.run(&waiting));
        Self { path, jobs, keep, problem, readers: Semaphore::new(READERS).into() }
    }

    /// One that keeps nothing.
    #[cfg(test)]
    pub fn none() -> Self {
        let ((jobs, _), (path, keep, problem)) = (mpsc::sync_channel(0), Default::default());
        Self { path, jobs, keep, problem, readers: Semaphore::new(READERS).into() }
    }

    pub fn write(&self, record: HistoryRecord) {
        if let Err(TrySendError::Full(_)) = self.jobs.try_send(Job::Write(record)) {
            let problem = "the history has gaps, as its disk is too slow: move --state-dir";
            self.problem.send_replace(Some(problem.into()));
        }
    }

    pub fn keep(&self, keep: Duration) {
        self.keep.send_replace(keep);
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }

    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (turn, path) = (self.readers.clone().acquire_owned().await?, self.path.clone());
        let read = move || {
            let _turn = turn;
            query(&Reader::open(&path)?)
        };
        tokio::task::spawn_blocking(read).await?
    }

    /// Waits a little for what is still to be written.
    pub fn close(&self) {
        let (done, closed) = mpsc::channel();
        if self.jobs.try_send(Job::Close(done)).is_ok() {
            closed.recv_timeout(LAST_WRITE).ok();
        }
    }
}

struct Writer {
    path: PathBuf,
    keep: watch::Receiver<Duration>,
    problem: watch::Sender<Option<String>>,
    store: Option<Store>,
    failed: Option<Instant>,
    /// A damaged file is left as it is, for whoever wants to recover it.
    damaged: bool,
    tidied: Option<Instant>,
}

impl Writer {
    fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        loop {
            let first = match jobs.recv_timeout(RETRY) {
                Err(RecvTimeoutError::Disconnected) => return,
                job => job.ok(),
            };
            thread::sleep(GATHERING);
            let mut records = Vec::new();
            for job in first.into_iter().chain(jobs.try_iter()) {
                match job {
                    Job::Write(record) => records.push(record),
                    Job::Close(_done) => {
                        self.write(&records);
                        return drop(self);
                    }
                }
            }
            if records.is_empty() {
                // We stand by, and the leader may want the same file.
                self.store = None;
            } else {
                self.write(&records);
            }
        }
    }

    fn write(&mut self, records: &[HistoryRecord]) {
        if self.failed.is_some_and(|failed| failed.elapsed() < RETRY)
            || self.damaged && self.path.exists()
        {
            return;
        }
        let Err(error) = self.try_write(records) else {
            // Only a write shows that a full disk has room again.
            if !records.is_empty() {
                self.problem.send_replace(None);
            }
            return self.damaged = false;
        };
        let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
        self.damaged = matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase));
        (self.store, self.failed) = (None, Some(Instant::now()));
        let cause = match code {
            _ if self.damaged => "it is damaged: move it away, and a new one is begun".into(),
            Some(ErrorCode::DiskFull) => "the disk is full: free some space".into(),
            Some(_) => format!("{error}: check the disk and the folder's permissions"),
            None => error.to_string(),
        };
        let path = self.path.display();
        self.problem.send_replace(Some(format!("no history is written to {path}, as {cause}")));
    }

    fn try_write(&mut self, records: &[HistoryRecord]) -> Result<()> {
        // Whoever removes the file means to begin anew.
        self.store.take_if(|_| !self.path.exists());
        let store = match &mut self.store {
            Some(store) => store,
            None => self.store.insert(Store::open(&self.path)?),
        };
        if !records.is_empty() && self.tidied.is_none_or(|tidied| tidied.elapsed() >= TIDYING) {
            let keep = *self.keep.borrow();
            store.tidy(Utc::now().timestamp(), keep)?;
            self.tidied = Some(Instant::now());
        }
        store.write(records)
    }
}
