//! The daemon's log, on standard error.
//!
//! Only a thread of its own writes there, so a log that fails or blocks costs lines and nothing
//! else. A process has one log, so its state is global.

use std::{
    io::{self, IsTerminal, Write},
    sync::{
        Mutex, PoisonError,
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::Duration,
};

use tracing_subscriber::{EnvFilter, fmt::MakeWriter};

/// Further lines are dropped while this many are waiting to be written.
const MAX_QUEUED_LINES: usize = 8192;
/// How long the exit of the process waits for the queued lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Why lines are being lost, if they are.
static PROBLEM: Mutex<Option<String>> = Mutex::new(None);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Waits a limited time for the queued lines when it is dropped.
pub struct LogGuard(LineQueue);

#[derive(Clone)]
struct LineQueue(SyncSender<LogCommand>);

enum LogCommand {
    Write(Vec<u8>),
    /// The thread drops `on_flushed` when it has written all earlier lines.
    Flush {
        on_flushed: mpsc::Sender<()>,
    },
}

/// Sends the events of `tracing`, and the messages of panics, to standard error.
pub fn start(format: LogFormat) -> LogGuard {
    let (sender, commands) = mpsc::sync_channel(MAX_QUEUED_LINES);
    thread::spawn(move || write_lines(&commands));
    let queue = LineQueue(sender);

    // Only our own lines: the libraries' would show requests, with workers' environments in them.
    let level = std::env::var("QUEUEPACE_LOG").unwrap_or("info".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("queuepace={level}")))
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(queue.clone());
    match format {
        LogFormat::Text => log.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    // The default hook writes to standard error directly, which may block.
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    LogGuard(queue)
}

/// Why lines of the log are being lost, if they are.
pub fn problem() -> Option<String> {
    PROBLEM.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

fn set_problem(cause: Option<String>) {
    *PROBLEM.lock().unwrap_or_else(PoisonError::into_inner) = cause.map(|cause| {
        format!("lines of the log are lost ({cause}): check where standard error is written to")
    });
}

fn write_lines(commands: &Receiver<LogCommand>) {
    while let Ok(first) = commands.recv() {
        let mut last_error = None;
        for command in std::iter::once(first).chain(commands.try_iter()) {
            match command {
                LogCommand::Write(line) => last_error = io::stderr().write_all(&line).err(),
                LogCommand::Flush { on_flushed } => drop(on_flushed),
            }
        }
        // The queue is empty, so it no longer drops lines either.
        set_problem(last_error.map(|error| error.to_string()));
    }
}

impl MakeWriter<'_> for LineQueue {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        self.clone()
    }
}

/// `tracing` writes each line with a single call.
impl Write for LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(LogCommand::Write(line.into())).is_err() {
            set_problem(Some("they are not read fast enough".into()));
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        let (on_flushed, flushed) = mpsc::channel();
        let LineQueue(commands) = &self.0;
        if commands.try_send(LogCommand::Flush { on_flushed }).is_ok() {
            flushed.recv_timeout(FLUSH_TIMEOUT).ok();
        }
    }
}
