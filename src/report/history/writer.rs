//! The thread that writes the history in batches, and recovers from disk errors.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use chrono::Utc;
use rusqlite::ErrorCode;
use tokio::sync::watch;

use super::store::Store;
use crate::model::HistoryRecord;

/// Further records are dropped while this many are waiting to be written.
pub const MAX_QUEUED_RECORDS: usize = 8192;
/// Records are collected for this long, so that those of one tick share a transaction.
const BATCH_DELAY: Duration = Duration::from_millis(50);
/// The file is closed after this long without a record.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// After an error, nothing is written for this long.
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
    /// The records that have not been written yet.
    pending: Vec<HistoryRecord>,
    failed_at: Option<Instant>,
    /// A corrupt file is left untouched, so that the operator can recover it.
    is_corrupt: bool,
    compacted_at: Option<Instant>,
}

impl HistoryWriter {
    pub fn new(
        path: PathBuf,
        retention: watch::Receiver<Duration>,
        problem: watch::Sender<Option<String>>,
    ) -> Self {
        Self {
            path,
            retention,
            problem,
            store: None,
            pending: Vec::new(),
            failed_at: None,
            is_corrupt: false,
            compacted_at: None,
        }
    }

    /// Opens the file, so that it can be read, or `problem` is set, before any write.
    pub fn open(&mut self) {
        self.write_pending();
    }

    pub fn run(mut self, commands: &mpsc::Receiver<WriterCommand>) {
        loop {
            let first = match commands.recv_timeout(IDLE_TIMEOUT) {
                Ok(command) => Some(command),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            thread::sleep(BATCH_DELAY);
            for command in first.into_iter().chain(commands.try_iter()) {
                match command {
                    WriterCommand::Write(record) => self.pending.push(record),
                    WriterCommand::Close { on_closed } => {
                        self.failed_at = None;
                        self.write_pending();
                        drop(self);
                        drop(on_closed);
                        return;
                    }
                }
            }
            if self.pending.is_empty() {
                // This instance is a standby, and the leader may need to lock the same file.
                self.store = None;
            } else {
                self.write_pending();
                self.pending.truncate(MAX_QUEUED_RECORDS);
            }
        }
    }

    fn write_pending(&mut self) {
        let failed_recently = self.failed_at.is_some_and(|at| at.elapsed() < RETRY_DELAY);
        if failed_recently || (self.is_corrupt && has_content(&self.path)) {
            return;
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| self.try_write()));
        match outcome.unwrap_or_else(|_| Err(anyhow!("its writer has crashed: see the log"))) {
            Ok(()) => {
                self.is_corrupt = false;
                // Only writing a record proves that a full disk has free space again.
                if !self.pending.is_empty() {
                    self.problem.send_replace(None);
                }
                self.pending = Vec::new();
            }
            Err(error) => self.handle_error(&error),
        }
    }

    fn try_write(&mut self) -> Result<()> {
        // If the operator has deleted or emptied the file, a new history begins.
        self.store.take_if(|_| !has_content(&self.path));
        let store = match &mut self.store {
            Some(store) => store,
            None => self.store.insert(Store::open(&self.path)?),
        };
        let compaction_is_due =
            self.compacted_at.is_none_or(|at| at.elapsed() >= COMPACTION_INTERVAL);
        if !self.pending.is_empty() && compaction_is_due {
            let retention = *self.retention.borrow();
            store.compact(Utc::now().timestamp(), retention)?;
            self.compacted_at = Some(Instant::now());
        }
        store.write(&self.pending)
    }

    fn handle_error(&mut self, error: &anyhow::Error) {
        let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
        self.is_corrupt =
            matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase));
        self.store = None;
        self.failed_at = Some(Instant::now());
        // Records wait for another program's lock. Any other error may be caused by one of them.
        if code != Some(ErrorCode::DatabaseBusy) {
            self.pending.clear();
        }
        let cause = match code {
            _ if self.is_corrupt => "it is damaged: move it away, and a new one is begun".into(),
            Some(ErrorCode::DiskFull) => "the disk is full: free some space".into(),
            Some(ErrorCode::DatabaseBusy) => {
                "another program keeps it locked: end its transaction".into()
            }
            Some(_) => format!("{error}: check the disk and the folder's permissions"),
            None => error.to_string(),
        };
        let path = self.path.display();
        self.problem.send_replace(Some(format!("no history is written to {path}, as {cause}")));
    }
}

fn has_content(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() > 0)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::{super::HistoryReader, *};

    fn writer_in(folder: &Path) -> HistoryWriter {
        let retention = watch::Sender::new(Duration::from_hours(1)).subscribe();
        HistoryWriter::new(folder.join("history.db"), retention, watch::Sender::new(None))
    }

    /// Writes a record of this pool, without the delay that follows an error.
    fn write(writer: &mut HistoryWriter, pool: &str) {
        let at = Utc::now().timestamp();
        writer.pending.push(HistoryRecord::Learned { pool: pool.into(), at, json: "0".into() });
        writer.failed_at = None;
        writer.write_pending();
    }

    fn pools_in(path: &Path) -> Vec<String> {
        HistoryReader::open(path).unwrap().learned::<u8>(0).unwrap().into_keys().collect()
    }

    #[test]
    fn a_history_of_0_1_that_is_truncated_while_it_is_open_begins_anew() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = writer_in(folder.path());
        fs::write(&writer.path, include_bytes!("../../../tests/fixtures/0.1/history.db")).unwrap();
        write(&mut writer, "before");
        let open_reader = HistoryReader::open(&writer.path).unwrap();
        assert!(open_reader.learned::<u8>(0).unwrap().contains_key("before"));

        for file in fs::read_dir(folder.path()).unwrap() {
            fs::write(file.unwrap().path(), "").unwrap();
        }

        assert!(open_reader.learned::<u8>(0).is_err());
        write(&mut writer, "after");
        assert_eq!(*writer.problem.borrow(), None);
        assert_eq!(pools_in(&writer.path), ["after"]);
    }

    #[test]
    fn records_wait_while_another_program_reads() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = writer_in(folder.path());
        write(&mut writer, "a");
        let other_program = rusqlite::Connection::open(&writer.path).unwrap();
        other_program
            .execute_batch("BEGIN; CREATE TEMP TABLE copy AS SELECT * FROM pools")
            .unwrap();

        write(&mut writer, "b");
        assert!(writer.problem.borrow().as_ref().unwrap().contains("keeps it locked"));
        drop(other_program);
        write(&mut writer, "c");

        assert_eq!(*writer.problem.borrow(), None);
        assert_eq!(pools_in(&writer.path), ["a", "b", "c"]);
    }
}
