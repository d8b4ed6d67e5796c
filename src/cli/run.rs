use std::{io::IsTerminal, sync::Arc};

use anyhow::{Context, Result};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tracing_subscriber::EnvFilter;

use super::{client::StateFlags, project};
use crate::{
    api::{self, Access},
    config::Flags,
    daemon::{self, Connections, DaemonOptions, SettingsSource},
    report::History,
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

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub async fn run(args: Args) -> Result<()> {
    let hangup = signal(SignalKind::hangup())?;
    let source = SettingsSource { file: args.flags.file()?, flags: args.flags, hangup };
    let settings = source.flags.load_with(source.file.as_ref(), |name| std::env::var(name).ok())?;
    let setup = project::claim(&settings, &args.state.dir(), args.dry_run).await?;
    let project = setup.owner.project.clone();
    let access = Access::new(&settings.http, &args.state.dir())?;
    let address = settings.http.listen();
    let listener = TcpListener::bind(address).await.with_context(|| {
        format!("cannot listen on {address} (if another queuepace does, pass --listen to this one)")
    })?;
    start_log(args.log_format);
    let api = format!("http://{}", listener.local_addr()?);
    tracing::info!(project, api, dry_run = args.dry_run.then_some(true), "started");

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
        outcome = api::serve(listener, access, history.clone(), request_sender) => outcome?,
        outcome = tokio::signal::ctrl_c() => outcome?,
        _ = terminate.recv() => {}
    }
    history.close();
    tracing::info!("stopped; the workers keep running until `queuepace down` drains them");
    Ok(())
}

fn start_log(format: LogFormat) {
    // Only our own lines: the libraries' would show requests, with workers' environments in them.
    let level = std::env::var("QUEUEPACE_LOG").unwrap_or("info".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("queuepace={level}")))
        .with_target(false)
        .with_writer(std::io::stderr);
    match format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}
