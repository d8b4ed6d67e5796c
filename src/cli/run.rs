use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{client::StateFlags, project};
use crate::{
    api::{self, Access},
    config::Flags,
    daemon::{self, Connections, DaemonOptions, SettingsSource},
    report::{
        History,
        log::{self, LogFormat},
    },
};

/// How many API requests may wait for the event loop.
const QUEUED_REQUESTS: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Decide and record, but start and stop nothing
    #[arg(long)]
    dry_run: bool,
    /// How to write the log; QUEUEPACE_LOG=debug makes it longer
    #[arg(long, value_name = "FORMAT", default_value = "text", env = "QUEUEPACE_LOG_FORMAT")]
    log_format: LogFormat,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    state: StateFlags,
}

pub async fn run(args: Args) -> Result<()> {
    let hangup = signal(SignalKind::hangup())?;
    let source = SettingsSource { file: args.flags.file()?, flags: args.flags, hangup };
    let settings = source.flags.load_with(source.file.as_ref(), |name| std::env::var(name).ok())?;
    // On a disk that is nearly full, the token comes first: only it is needed to start.
    let access = Access::new(&settings.http, &args.state.dir())?;
    let setup = project::claim(&settings, &args.state.dir(), args.dry_run).await?;
    let project = setup.owner.project().to_owned();
    let address = settings.http.listen();
    let listener = TcpListener::bind(address).await.with_context(|| {
        format!("cannot listen on {address} (if another queuepace does, pass --listen to this one)")
    })?;
    // A log or a history that outgrows `ulimit -f` must fail like one on a full disk. Without a
    // handler, this signal would end the process.
    let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let _log = log::start(args.log_format);
    let api = format!("http://{}", listener.local_addr()?);
    tracing::info!(project, api, dry_run = args.dry_run.then_some(true), "started");
    for warning in &setup.warnings {
        tracing::warn!("{warning}");
    }

    let folder = setup.folder.clone();
    let history = Arc::new(History::open(folder.join("history.db"), settings.history_retention));
    let options = DaemonOptions {
        connections: Connections::new(&settings, &setup.owner)?,
        settings,
        source: Some(source),
        project,
        dry_run: args.dry_run,
        folder,
        history: history.clone(),
    };
    let (request_sender, requests) = mpsc::channel(QUEUED_REQUESTS);
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        outcome = daemon::run(options, requests) => outcome?,
        () = api::serve(listener, access, history.clone(), request_sender) => {}
        outcome = tokio::signal::ctrl_c() => outcome?,
        _ = terminate.recv() => {}
    }
    history.close();
    tracing::info!("stopped; the workers keep running until `queuepace down` drains them");
    Ok(())
}
