//! The thread that writes the history in batches, and recovers from disk errors.

use std::{
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use chrono::Utc;
use rusqlite::ErrorCode;
use tokio::sync::watch;

use super::store::Store;
use crate::model::HistoryRecord;

/// Records are collected for this long, so that those of one tick share a transaction.
const BATCH_DELAY: Duration = Duration::from_millis(50);
/// The file is closed after this long without a record.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// After an error, records are dropped for this long.
const RETRY_DELAY: Duration = Duration::from_secs(5);
const COMPACTION_INTERVAL: Duration = Duration::from_secs(60);

pub enum WriterCommand {
    Write(HistoryRecord),
    /// The writer drops `on_closed` when it has closed the file.
    Close {
        on_closed: mpsc::Sender<()>,
    },
}

pub struct HistoryWriter {
    path: PathBuf,
    retention: watch::Receiver<Duration>,
    problem: watch::Sender<Option<String>>,
    store: Option<Store>,
    failed_at: Option<Instant>,
    /// A corrupt file is left untouched, so that the operator can recover it.
    is_corrupt: bool,
    compacted_at: Option<Instant>,
}

impl HistoryWriter {
    /// Opens the file at once, so that it can be read, or `problem` is set, before any write.
    pub fn open(
        path: PathBuf,
        retention: watch::Receiver<Duration>,
        problem: watch::Sender<Option<String>>,
    ) -> Self {
        let mut writer = Self {
            path,
            retention,
            problem,
            store: None,
            failed_at: None,
            is_corrupt: false,
            compacted_at: None,
        };
        writer.write(&[]);
        writer
    }

    pub fn run(mut self, commands: &mpsc::Receiver<WriterCommand>) {
        loop {
            let first = match commands.recv_timeout(IDLE_TIMEOUT) {
                Ok(command) => Some(command),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            thread::sleep(BATCH_DELAY);
            let mut records = Vec::new();
            for command in first.into_iter().chain(commands.try_iter()) {
                match command {
                    WriterCommand::Write(record) => records.push(record),
                    WriterCommand::Close { on_closed } => {
                        self.write(&records);
                        drop(self);
                        drop(on_closed);
                        return;
                    }
                }
            }
            if records.is_empty() {
                // This instance is a standby, and the leader may need to lock the same file.
                self.store = None;
            } else {
                self.write(&records);
            }
        }
    }

    fn write(&mut self, records: &[HistoryRecord]) {
        let failed_recently = self.failed_at.is_some_and(|at| at.elapsed() < RETRY_DELAY);
        if failed_recently || (self.is_corrupt && self.path.exists()) {
            return;
        }
        match self.try_write(records) {
            Ok(()) => {
                self.is_corrupt = false;
                // Only writing a record proves that a full disk has free space again.
                if !records.is_empty() {
                    self.problem.send_replace(None);
                }
            }
            Err(error) => self.handle_error(&error),
        }
    }

    fn try_write(&mut self, records: &[HistoryRecord]) -> Result<()> {
        // If the operator has deleted the file, a new one is created.
        self.store.take_if(|_| !self.path.exists());
        let store = match &mut self.store {
            Some(store) => store,
            None => self.store.insert(Store::open(&self.path)?),
        };
        let compaction_is_due =
            self.compacted_at.is_none_or(|at| at.elapsed() >= COMPACTION_INTERVAL);
        if !records.is_empty() && compaction_is_due {
            let retention = *self.retention.borrow();
            store.compact(Utc::now().timestamp(), retention)?;
            self.compacted_at = Some(Instant::now());
        }
        store.write(records)
    }

    fn handle_error(&mut self, error: &anyhow::Error) {
        let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
        self.is_corrupt =
            matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase));
        self.store = None;
        self.failed_at = Some(Instant::now());
        let cause = match code {
            _ if self.is_corrupt => "it is damaged: move it away, and a new one is begun".into(),
            Some(ErrorCode::DiskFull) => "the disk is full: free some space".into(),
            Some(_) => format!("{error}: check the disk and the folder's permissions"),
            None => error.to_string(),
        };
        let path = self.path.display();
        self.problem.send_replace(Some(format!("no history is written to {path}, as {cause}")));
    }
}
