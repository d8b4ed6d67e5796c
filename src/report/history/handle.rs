//! The daemon's handle to the history. Writing through it never blocks and never fails.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, TrySendError},
    },
    thread,
    time::Duration,
};

use anyhow::Result;
use tokio::sync::{Semaphore, watch};

use super::{
    read::HistoryReader,
    writer::{HistoryWriter, MAX_QUEUED_RECORDS, WriterCommand},
};
use crate::model::HistoryRecord;

/// A disk that hangs delays the start and the exit of queuepace by no more than these.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_CONCURRENT_READERS: usize = 4;

pub struct History {
    path: PathBuf,
    commands: mpsc::SyncSender<WriterCommand>,
    retention: watch::Sender<Duration>,
    problem: watch::Sender<Option<String>>,
    reader_permits: Arc<Semaphore>,
}

impl History {
    /// Starts the writer thread. An error is not returned, but shown by [`Self::problem`].
    pub fn open(path: PathBuf, retention: Duration) -> Self {
        let (commands, command_receiver) = mpsc::sync_channel(MAX_QUEUED_RECORDS);
        let history = Self::new(path, retention, commands);
        let mut writer = HistoryWriter::new(
            history.path.clone(),
            history.retention.subscribe(),
            history.problem.clone(),
        );
        let (on_opened, opened) = mpsc::channel::<()>();
        thread::spawn(move || {
            writer.open();
            drop(on_opened);
            writer.run(&command_receiver);
        });
        opened.recv_timeout(OPEN_TIMEOUT).ok();
        history
    }

    /// A history that discards every record.
    #[cfg(test)]
    pub fn none() -> Self {
        let (commands, _) = mpsc::sync_channel(0);
        Self::new(PathBuf::new(), Duration::ZERO, commands)
    }

    fn new(path: PathBuf, retention: Duration, commands: mpsc::SyncSender<WriterCommand>) -> Self {
        Self {
            path,
            commands,
            retention: watch::Sender::new(retention),
            problem: watch::Sender::new(None),
            reader_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_READERS)),
        }
    }

    pub fn write(&self, record: HistoryRecord) {
        if let Err(TrySendError::Full(_)) = self.commands.try_send(WriterCommand::Write(record)) {
            let problem = "the history has gaps, as its disk is too slow: move --state-dir";
            self.problem.send_replace(Some(problem.into()));
        }
    }

    /// Sets how long records are kept.
    pub fn set_retention(&self, retention: Duration) {
        self.retention.send_replace(retention);
    }

    /// Why records are being lost, if they are.
    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }

    /// Runs `query` on a blocking thread, with a connection of its own.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&HistoryReader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.reader_permits.clone().acquire_owned().await?;
        let path = self.path.clone();
        let read = move || {
            // The thread holds the permit, because it keeps running if the caller is cancelled.
            let _permit = permit;
            query(&HistoryReader::open(&path)?)
        };
        tokio::task::spawn_blocking(read).await?
    }

    /// Stops the writer, and waits a limited time for it to write the queued records.
    pub fn close(&self) {
        let (on_closed, closed) = mpsc::channel();
        if self.commands.try_send(WriterCommand::Close { on_closed }).is_ok() {
            closed.recv_timeout(CLOSE_TIMEOUT).ok();
        }
    }
}
